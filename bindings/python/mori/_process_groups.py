"""What mori reads of a process group of PyTorch, which need not have come from `new_group()`."""

import contextlib
import importlib
from datetime import timedelta
from typing import Any

from mori._errors import InvalidArgumentError


def _distributed() -> Any:
    return importlib.import_module("torch.distributed")


def is_group(value: object) -> bool:
    """Whether `value` can serve as a group. A proxy or a bare backend is no `ProcessGroup`."""
    return all(callable(getattr(value, name, None)) for name in ("rank", "size"))


def checked(group: Any) -> Any:
    """Gives `group`, or the default group for None, and refuses anything else."""
    if group is None:
        if not _distributed().is_initialized():
            raise InvalidArgumentError(
                "there is no default group: call torch.distributed.init_process_group() first"
            )
        return _distributed().group.WORLD
    if not is_group(group):
        raise InvalidArgumentError(
            f"group is {group!r}, but must be a ProcessGroup that has this process"
        )
    return group


def _layers(group: Any) -> list[Any]:
    """Lists the group, and the groups that it wraps if it is a proxy."""
    layers = [group]
    for layer in layers:
        for held in list(getattr(layer, "__dict__", {}).values()):
            if (
                isinstance(held, _distributed().ProcessGroup)
                and (held.rank(), held.size()) == (group.rank(), group.size())
                and not any(held is known for known in layers)
            ):
                layers.append(held)
    return layers


def store_of(group: Any) -> Any:
    """Gives the group's store, or None if the group shows none."""
    for layer in _layers(group):
        with contextlib.suppress(KeyError, TypeError):
            return _distributed().distributed_c10d._get_process_group_store(layer)
        with contextlib.suppress(AttributeError, RuntimeError):
            if (store := layer.get_group_store()) is not None:
                return store
    return None


def global_ranks_of(group: Any) -> list[int] | None:
    """Gives the group's global ranks, or None if PyTorch has no record of the group."""
    for layer in _layers(group):
        with contextlib.suppress(KeyError, TypeError):
            return list(_distributed().get_process_group_ranks(layer))
    return None


def timeout_of(group: Any, device_type: str) -> timedelta | None:
    """Gives the timeout of the group's backend for `device_type`, or else of any, or None."""
    for layer in _layers(group):
        devices = sorted(getattr(layer, "_device_types", ()), key=lambda d: d.type != device_type)
        for backend in [layer._get_backend(device) for device in devices] or [layer]:
            timeout = getattr(getattr(backend, "options", None), "_timeout", None)
            if isinstance(timeout, timedelta) and timeout > timedelta():
                return timeout
    return None
