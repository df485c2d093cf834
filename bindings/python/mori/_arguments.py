"""Checks and converts the arguments that are not arrays. An error names the argument."""

import math
import operator
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np

from mori import _core
from mori._errors import InvalidArgumentError
from mori._tensors import plain_values

T = TypeVar("T")

# A name such as "bfloat16", or a dtype of NumPy, ml_dtypes or PyTorch.
DType = object
Seconds = float | timedelta

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    try:
        number = value if type(value) is int else operator.index(plain_values(name, value))
    except TypeError:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be an integer") from None
    if not low <= number <= high:
        raise InvalidArgumentError(f"{name} is {number}, but must be from {low} to {high}")
    return number


def positive_or_default(name: str, value: Any, high: int = INT32_MAX) -> int:
    """Gives zero for None, which the C interface takes as "use the default"."""
    return 0 if value is None else integer(name, value, 1, high)


def listed(name: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):
        values = plain_values(name, values).tolist()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise InvalidArgumentError(f"{name} is {values!r}, but must be a list")
    return list(values)


def instance(name: str, value: object, kind: type[T]) -> T:
    if isinstance(value, kind):
        return value
    module = kind.__module__.split("._")[0]
    raise InvalidArgumentError(
        f"{name} is a {type(value).__name__}, but must be a {module}.{kind.__name__}"
    )


def keyword(name: str, value: Any, choices: Mapping[str, T]) -> T:
    """Looks `value` up in `choices`, ignoring case and outer spaces. An enum is its name."""
    if type(value) is str and value in choices:
        return choices[value]
    word = str(getattr(value, "name", value)).strip().lower().replace("_", "-")
    if word not in choices:
        raise InvalidArgumentError(f"{name} is {value!r}, but takes: {', '.join(choices)}")
    return choices[word]


def text(name: str, value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{name} is a {type(value).__name__}, but must be a string")
    return value.encode(errors="replace").decode().replace("\0", "\\0")


def milliseconds(timeout: Any) -> int:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not hasattr(seconds, "__float__") or not 0 < float(seconds) < 1e15:
        raise InvalidArgumentError(
            f"timeout is {timeout!r}, but must be a finite number of seconds above zero"
        )
    return math.ceil(float(seconds) * 1000)


def wait_milliseconds(timeout: Any) -> int:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not hasattr(seconds, "__float__") or not 0 <= float(seconds) < 1e15:
        raise InvalidArgumentError(
            f"timeout is {timeout!r}, but must be a finite number of seconds from zero"
        )
    return math.ceil(float(seconds) * 1000)


def binary(name: str, value: object) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise InvalidArgumentError(f"{name} is a {type(value).__name__}, but must be bytes")


def encoded(name: str, value: object) -> bytes:
    """Gives bytes as they are, and text as UTF-8. It is the inverse of `decoded()`."""
    if not isinstance(value, str):
        return binary(name, value)
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{name} is no valid text: {error}") from None


def decoded(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def dtype_name(name: str, dtype: Any) -> str:
    """Gives NumPy's and PyTorch's name for `dtype`, even if the library cannot compute with it."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        word = text(name, str(dtype)).strip().lower().removeprefix("torch.")
        try:
            return _core.dtype_name(_core.parse_dtype(word))
        except InvalidArgumentError:
            return word
    if isinstance(dtype, np.dtype | type) and np.dtype(dtype).isnative:
        return str(np.dtype(dtype).name)
    raise InvalidArgumentError(f"{name} is {dtype!r}, but must be a dtype or its name")


def dtype_code(name: str, dtype: DType) -> int:
    word = dtype_name(name, dtype)
    try:
        return _core.parse_dtype(word)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
