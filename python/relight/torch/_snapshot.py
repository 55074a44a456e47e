"""The state of training as a step begins, and the way back to it."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._errors import Error
from . import _parallel
from ._copy import Copy, seal
from ._inventory import Inventory, Sections, are_same

_ORDINARY = {torch.Tensor, torch.nn.Parameter}


class _Values:
    """Some tensors, the memory that they had, and a copy of what was in it."""

    def __init__(self, on_host: bool) -> None:
        self.copy = Copy(on_host)
        self.forget()

    def forget(self) -> None:
        # What `take` was given, if all of those are dense and hold their own values.
        self._given: list[torch.Tensor] | None = None
        self._tensors: list[torch.Tensor] = []
        self._parts: list[torch.Tensor] = []
        self._addresses: list[int] = []
        # These keep the memory, even if the step gives a tensor other `data`.
        self.memory: list[torch.Tensor] = []
        self._sparse: list[tuple[torch.Tensor, torch.Tensor]] = []

    def start(self) -> None:
        """Copies the last step's tensors, so that the GPU works while this step's are found."""
        if [*map(torch.Tensor.data_ptr, self.memory)] != self._addresses:
            # A program that offloads its state gives the same storage other memory.
            self.forget()
        elif self.memory:
            self.copy.take_same(self.memory)

    def take(self, tensors: list[torch.Tensor]) -> None:
        """`tensors` may have one several times, as a model and its optimizer both have a parameter."""
        if self._is_as_started(tensors):
            return
        given, tensors = tensors, _distinct(tensors)
        sparse = [it for it in tensors if it.layout is not torch.strided]
        tensors = [it for it in tensors if it.layout is torch.strided] if sparse else tensors
        parts = _parts(tensors)
        addresses = [it.data_ptr() for it in parts]
        if addresses != self._addresses:
            self.forget()
            memory = [it.data for it in parts]
            self.copy.take(memory)
            self.memory, self._addresses = memory, addresses
        self._tensors, self._parts = tensors, parts
        self._sparse = [(it, it.clone()) for it in sparse]
        self._given = given if not sparse and are_same(parts, tensors) else None

    def _is_as_started(self, tensors: list[torch.Tensor]) -> bool:
        """Whether `start` has done all. The GPU is idle during this check, so it is kept short."""
        if self._given is None or not are_same(tensors, self._given):
            return False
        return [*map(torch.Tensor.data_ptr, self._parts)] == self._addresses

    def is_in_use(self) -> bool:
        return bool(self.memory)

    def give_back(self) -> bool:
        is_whole = not self.memory or self.copy.give_back(self.memory)
        for was, now, memory in zip(self._parts, _parts(self._tensors), self.memory, strict=True):
            if now is not was:
                # FSDP2 pads its shards in the first forward pass.
                now.data.copy_(memory)
            elif now.data_ptr() != memory.data_ptr() or now.shape != memory.shape:
                now.data = memory
        for tensor, clone in self._sparse:
            tensor.copy_(clone)
        return is_whole


class _Gradients:
    """They are not kept alive, since a step that frees them needs their memory."""

    def __init__(self, on_host: bool) -> None:
        self.copy = Copy(on_host)
        self._tensors: list[torch.Tensor] = []
        self._flags: list[bool] = []
        self._dense: list[tuple[torch.Tensor, weakref.ref[torch.Tensor]]] = []
        self._others: list[tuple[torch.Tensor, torch.Tensor]] = []

    def take(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the gradients that could not be made again, which the caller must keep."""
        self._tensors = [it for it in tensors if it.is_leaf]
        self._flags = [it.requires_grad for it in self._tensors]
        self._dense, self._others, dense = [], [], []
        for tensor in [it for it in self._tensors if it.grad is not None]:
            gradient = tensor.grad
            if (
                type(gradient) is torch.Tensor
                and gradient.layout is torch.strided
                and gradient.dtype is tensor.dtype
            ):
                self._dense.append((tensor, weakref.ref(gradient)))
                dense.append(gradient)
            else:
                self._others.append((tensor, gradient))
        if dense:
            self.copy.take(dense)
        return [gradient for _, gradient in self._others]

    def is_in_use(self) -> bool:
        return bool(self._dense)

    def give_back(self) -> bool:
        dense = [(tensor, reference()) for tensor, reference in self._dense]
        for tensor, flag in zip(self._tensors, self._flags, strict=True):
            tensor.grad = None
            if tensor.requires_grad != flag:
                tensor.requires_grad = flag
        for tensor, gradient in self._others:
            tensor.grad = gradient
        for tensor, gradient in dense:
            tensor.grad = torch.empty_like(tensor) if gradient is None else gradient
        return not self._dense or self.copy.give_back([it.grad for it, _ in self._dense])

    def forget(self) -> None:
        self._tensors, self._flags, self._dense, self._others = [], [], [], []


class Snapshot:
    """It is taken again for each step, into the same memory."""

    def __init__(self, on_host: bool) -> None:
        self._lasting, self._passing = _Values(on_host), _Values(on_host)
        self._gradients = _Gradients(on_host)
        self._gpus: set[int] = set()
        self._sections: Sections = {}
        self.inventory = Inventory()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def take(
        self, subjects: Sequence[Any], attributes: Iterable[tuple[object, str]], arguments: object
    ) -> None:
        """Returns once the GPU has made the copy."""
        self._lasting.start()
        inventory = self.find(subjects)
        if _parallel.prepare(inventory.modules):
            inventory = self.find(subjects)
        for owner, name in (*attributes, *_parallel.gradient_attributes(inventory.modules)):
            inventory.add_attribute(owner, name)
        inventory.add_argument(arguments)
        inventory.passing += self._gradients.take(_distinct(inventory.lasting + inventory.passing))
        before = self._lasting.memory
        self._lasting.take(inventory.lasting + inventory.moments)
        self._passing.take(inventory.passing)
        if self._lasting.memory is not before:
            self._gpus = {it.device.index for it in self._lasting.memory if it.is_cuda}
        current = {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
        inventory.add_random_numbers(self._gpus | current)
        seal([it.copy for it in (self._lasting, self._passing, self._gradients) if it.is_in_use()])

    def find(self, subjects: Sequence[Any]) -> Inventory:
        """Takes the inventory alone."""
        self.inventory = Inventory(self._sections)
        self.inventory.add_subject(subjects)
        self._sections = self.inventory.sections
        return self.inventory

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def restore(self) -> bool:
        """Returns false if a stray store has left no right copy of some tensor."""
        is_whole = [it.give_back() for it in (self._lasting, self._passing, self._gradients)]
        self.inventory.put_back()
        # An autocast around the transaction keeps the casts of weights, which may be lost work.
        torch.clear_autocast_cache()
        return all(is_whole)

    def release(self) -> None:
        """Lets go of the step's batch, and of all else that the next step may not have."""
        self.inventory = Inventory()
        self._passing.forget()
        self._gradients.forget()

    def is_on_gpu(self) -> bool:
        return any(it.copy.is_on_gpu() for it in (self._lasting, self._passing, self._gradients))


def _distinct(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [*dict(zip(map(id, tensors), tensors, strict=True)).values()]


def _parts(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The ordinary tensors that hold the values, such as the local shard of a `DTensor`."""
    if {*map(type, tensors)} <= _ORDINARY:
        return [it for it in tensors if not it.is_meta]
    parts = []
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            raise Error("a lazy module has no weights to restore yet; call it once before training")
        elif is_traceable_wrapper_subclass(tensor):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            parts += _parts([it for it in inner if isinstance(it, torch.Tensor)])
        else:
            parts.append(tensor)
    return [it for it in parts if not it.is_meta]
