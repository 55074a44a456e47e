"""Moving a module's tensors into memory that kernels cannot write."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from .. import _leaves, _regions
from .._guard import guard
from .._regions import NoRoom, Region

_Module = TypeVar("_Module")

# PyTorch's allocator gives this alignment, on which kernels may rely.
_ALIGNMENT = 512
# The tensors move a part at a time, so only one part is ever there twice. Each part is a mapping
# that a recovery must restore, so they are few.
_PARTS, _SMALLEST_PART = 32, 32 << 20

# All the tensors that are views of one storage.
_Views = list[torch.Tensor]


def read_only(module: _Module, name: str | None = None) -> _Module:
    """Moves a module's parameters and buffers, or one tensor, to memory that kernels cannot write.

    A store to them is then a fault, which leaves them whole. Each report lists `name` in `whole`;
    by default it is the module's class. The tensors stay the same objects, with their ties and
    views, but get new addresses, so call this before capturing a CUDA graph. It returns `module`.

    Raises:
        TypeError: the module has no tensor on a GPU.
        ValueError: a tensor is sparse.
        Error: the GPU has no room. Some of the tensors may be read-only, and all have their values.
    """
    if not isinstance(module, torch.nn.Module | torch.Tensor):
        kind = type(module).__name__
        raise TypeError(f"read_only was given a {kind}; give it a module or a tensor")
    name = name or _regions.name_of(module) or type(module).__name__
    tensors = _tensors(module, name)
    if not tensors:
        raise TypeError(f"{name} has no tensor on a GPU; move it there first")
    # Other streams may still be writing the tensors.
    with guard():
        storages = _with_all_views([it for it in tensors if not _regions.find(_address(it))])
    for part in _parts(storages):
        with _on(part[0][0].device.index):
            _move(part)
            torch.cuda.empty_cache()
    _regions.vouch_for(module, name, lambda it: map(_address, _tensors(it, "")))
    return module


@contextmanager
def writable(module: _Module) -> Iterator[_Module]:
    """Lifts `read_only` for a block, to load new weights. The tensors keep their addresses.

    The block is a guard. Tensors that it puts in the place of others become read-only too.
    """
    with ExitStack() as sealing, guard():
        was_read_only = _unseal(module, sealing)
        yield module
    if was_read_only and not all(_regions.find(_address(it)) for it in _tensors(module, "")):
        read_only(module)


def _unseal(module: object, sealing: ExitStack) -> bool:
    """Returns whether any of the module's tensors is in a region."""
    regions = {_regions.find(_address(it)) for it in _tensors(module, type(module).__name__)}
    for region in filter(None, regions):
        with _on(region.device):
            region.unseal()
        sealing.callback(_seal, region)
    return any(regions)


def _seal(region: Region) -> None:
    with _on(region.device):
        region.seal()


@contextmanager
def _on(device: int) -> Iterator[None]:
    with torch.cuda.device(device):
        # This makes the device's context current, which it is not yet in a new thread.
        torch.cuda.set_device(device)
        yield


def _tensors(module: object, name: str) -> list[torch.Tensor]:
    """The module's tensors that have memory on a GPU."""
    found: dict[str, Any] = _leaves.find(name, module)[0]
    for label, tensor in found.items():
        if tensor.layout is not torch.strided:
            raise ValueError(f"{label} is sparse; make it dense, or keep it in another module")
    return [tensor for tensor in found.values() if tensor.untyped_storage().nbytes()]


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _length(views: _Views) -> int:
    return -(-int(views[0].untyped_storage().nbytes()) // _ALIGNMENT) * _ALIGNMENT


def _with_all_views(tensors: list[torch.Tensor]) -> list[_Views]:
    """A view that stayed behind would keep the old memory alive, and miss new weights.

    PyTorch cannot list a storage's views, but the garbage collector knows every Python object.
    """
    storages: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in tensors:
        storages[tensor.untyped_storage()._cdata][id(tensor)] = tensor
    for it in gc.get_objects() if tensors else ():
        is_plain = type(it) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and it.is_cuda and torch._C._has_storage(it):
            storages.get(it.untyped_storage()._cdata, {})[id(it)] = it
    return [list(views.values()) for views in storages.values()]


def _parts(storages: list[_Views]) -> Iterator[list[_Views]]:
    """Neighbours move together, so that PyTorch can give back the blocks that they shared."""
    limit = max(_SMALLEST_PART, sum(map(_length, storages)) // _PARTS)
    part: list[_Views] = []
    room = limit
    for views in sorted(storages, key=lambda it: (it[0].device.index, _address(it[0]))):
        if part and (_length(views) > room or views[0].device != part[0][0].device):
            yield part
            part, room = [], limit
        part.append(views)
        room -= _length(views)
    if part:
        yield part


def _move(part: list[_Views]) -> None:
    device, length = part[0][0].device, sum(map(_length, part))
    try:
        region = Region(device.index, length)
    except NoRoom:
        torch.cuda.empty_cache()
        region = Region(device.index, length)
    copies, address = [], region.address
    # The tensors keep their old memory until the copies are known to be whole.
    with guard():
        for views in part:
            old = views[0].untyped_storage()
            new = torch.as_tensor(_Bytes(region, address, old.nbytes()), device=device)
            copies.append(new.untyped_storage().copy_(old))
            address += _length(views)
    region.seal()
    for views, storage in zip(part, copies, strict=True):
        for tensor in views:
            _point_at(tensor, storage)


def _point_at(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        tensor.data = view.conj() if tensor.is_conj() else view


class _Bytes:
    """A piece of a region. PyTorch keeps this object, and so the region, alive with its storage."""

    def __init__(self, region: Region, address: int, length: int) -> None:
        self._region = region
        # PyTorch refuses an array that calls itself read-only.
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (length,),
            "typestr": "|u1",
            "version": 2,
        }
