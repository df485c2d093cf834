"""What all objects that can be closed have in common."""

import abc
from typing import NoReturn, TypeVar

Self = TypeVar("Self", bound="Closing")


class Closing(abc.ABC):
    """A context manager that closes itself. A copy is the same object, and pickling is refused."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def __deepcopy__(self: Self, memo: object) -> Self:
        """Returns this object, so that a copy of a model shares its communicator and plans."""
        return self

    def __copy__(self: Self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a mori.{type(self).__name__} belongs to its process, and has no pickle")
