"""Memory that is given by its address, as the tensor that an agent registers."""

import torch

from mori._arguments import INT64_MAX, integer
from mori._compat.io.descriptors import MemoryLocationType
from mori._errors import InvalidArgumentError


def tensor_at(ptr: int, size: int, device_id: int, mem_loc: MemoryLocationType) -> torch.Tensor:
    """Makes a tensor for the memory at `ptr`. It owns nothing, and no byte is read or copied."""
    size = integer("size", size, 0, INT64_MAX)
    ptr = integer("ptr", ptr, 1 if size else 0, INT64_MAX)
    device = _device(device_id, mem_loc)
    storage = torch._C._construct_storage_from_data_pointer(ptr, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _device(device_id: int, mem_loc: MemoryLocationType) -> torch.device:
    if mem_loc is MemoryLocationType.CPU:
        return torch.device("cpu")
    if mem_loc is not MemoryLocationType.GPU:
        raise InvalidArgumentError(f"mem_loc is {mem_loc!r}, but must be a MemoryLocationType")
    if (ordinal := integer("device_id", device_id)) >= (count := torch.cuda.device_count()):
        raise InvalidArgumentError(f"device_id is {ordinal}, but PyTorch finds {count} GPUs")
    return torch.device("cuda", ordinal)
