"""Finds all that a step can change, and notes how the part of it that is on the host stands."""

import dataclasses
import itertools
import operator
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

# These keep their whole state in their attributes, of which `state_dict` gives only a part.
_TRANSPARENT = torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler
_PLAIN = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, defaultdict, list, set, deque}
# An argument on the host that is larger than this is not copied, which would slow every step.
_SMALL_BYTES = 1 << 20


def check(subject: object) -> None:
    """Refuses what a transaction could not restore."""
    has_state = hasattr(subject, "state_dict") and hasattr(subject, "load_state_dict")
    if isinstance(subject, list | tuple):
        for each in subject:
            check(each)
    elif not has_state and not isinstance(subject, torch.Tensor | torch.Generator | None):
        raise TypeError(
            f"a transaction cannot restore a {type(subject).__name__}; give it tensors, "
            "generators, or objects that have state_dict and load_state_dict"
        )


class Inventory:
    """Containers are put back in place, so all that refers to them or their tensors stays right."""

    def __init__(self, earlier: "Sections | None" = None) -> None:
        self._earlier = earlier or {}
        self.sections: Sections = {}
        self.modules: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        # The tensors that are the same from step to step, and those that may not be.
        self.lasting: list[torch.Tensor] = []
        self.passing: list[torch.Tensor] = []
        # Optimizers' own tensors, such as Adam's moments. They last too, and have no gradients.
        self.moments: list[torch.Tensor] = []
        # What has been met, by its identity. It is kept alive, so that nothing else gets that.
        self._seen: dict[int, object] = {}
        self._contents: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._has_iterator = False

    def add_subject(self, subject: Any) -> None:
        if isinstance(subject, list | tuple):
            for each in subject:
                self.add_subject(each)
        elif isinstance(subject, (torch.nn.Module, torch.Tensor, dict, *_TRANSPARENT)):
            self._add(subject, self.lasting)
        elif isinstance(subject, torch.Generator):
            self._undo.append(partial(subject.set_state, subject.get_state()))
        elif subject is not None:
            state = subject.state_dict()
            self._add(state, self.passing)
            self._undo.append(partial(subject.load_state_dict, state))

    def add_attribute(self, owner: object, name: str) -> None:
        value = getattr(owner, name)
        self._add(value, self.passing)
        self._undo.append(partial(setattr, owner, name, value))

    def add_argument(self, value: Any) -> None:
        """A step may change its batch in place, and a second try needs it as it was."""
        if isinstance(value, torch.Tensor):
            if _is_cheap(value):
                self._add(value, self.passing)
            elif not value.is_inference():
                self._versions.append((value, value._version))
        elif isinstance(value, Iterator):
            self._has_iterator = True
        elif type(value) not in _PLAIN and self._is_new(value):
            if isinstance(value, dict | list):
                self._note(value)
            if isinstance(value, dict | list | tuple):
                for each in value.values() if isinstance(value, dict) else value:
                    self.add_argument(each)
            elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
                self.add_argument(getattr(value, "__dict__", None))

    def add_random_numbers(self, gpus: Iterable[int]) -> None:
        self._undo.append(partial(random.setstate, random.getstate()))
        self._undo.append(partial(torch.set_rng_state, torch.get_rng_state()))
        if numpy := sys.modules.get("numpy.random"):
            self._undo.append(partial(numpy.set_state, numpy.get_state(legacy=False)))
        for gpu in gpus:
            self.add_subject(torch.cuda.default_generators[gpu])

    def has_same_arguments(self) -> bool:
        """Whether the step would get the same batch again, once all has been put back."""
        return not self._has_iterator and all(it._version == was for it, was in self._versions)

    def put_back(self) -> None:
        """The tensors must have their values again by now."""
        for container in self._empty:
            if container:
                container.clear()
        for container, contents in self._contents:
            _refill(container, contents)
        for undo in self._undo:
            undo()

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _note(self, container: Any) -> None:
        contents = dict(container) if isinstance(container, dict) else list(container)
        self._contents.append((container, contents))

    def _add(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if type(value) in _PLAIN or not self._is_new(value):
            return
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, dict | list | tuple | set | deque):
            if not isinstance(value, tuple):
                self._note(value)
            if type(value) is list and {*map(type, value)} == {torch.nn.Parameter}:
                tensors += value
                return
            for each in value.values() if isinstance(value, dict) else value:
                self._add(each, tensors)
        elif isinstance(value, torch.nn.Module):
            self._add_section(value)
        elif isinstance(value, _TRANSPARENT):
            if isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(value)
                if self._is_new(value.state):
                    self._add_section(value.state)
            self._add(vars(value), tensors)
        elif type(value).__name__ == "ndarray":
            self._undo.append(partial(_refill_array, value, value.copy()))

    def _add_section(self, root: object) -> None:
        section = self._earlier.get(id(root))
        section = section if section and section.is_current() else _Section(root)
        self.sections[id(root)], found = section, section.inventory
        self.modules += found.modules
        self.lasting += found.lasting
        self.passing += found.passing
        self.moments += found.moments
        self._undo.append(found.put_back)

    def _add_module(self, module: torch.nn.Module) -> None:
        """Other attributes count too: a cache that lost work was to fill must not stay."""
        self.modules.append(module)
        attributes = vars(module)
        self._note(attributes)
        for value in attributes.values():
            kind = type(value)
            if kind in _CONTAINERS:
                if value:
                    self._note(value)
                else:
                    self._empty.append(value)
            elif kind is torch.Tensor and _is_cheap(value):
                self._add(value, self.passing)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            self._add(tensor, self.lasting)
        for child in module._modules.values():
            if child is not None and self._is_new(child):
                self._add_module(child)


class _Section:
    """The inventory of a model, or of an optimizer's state, which most steps leave as it is.

    Checking that takes a tenth of the time of making it again, for which the GPU would wait.
    """

    def __init__(self, root: object) -> None:
        self.inventory = found = Inventory()
        if isinstance(root, torch.nn.Module):
            found._add_module(root)
        else:
            tensors: list[torch.Tensor] = []
            found._add(root, tensors)
            for it in tensors:
                is_trained = it.requires_grad or isinstance(it, torch.nn.Parameter)
                (found.lasting if is_trained else found.moments).append(it)
        self._root = root
        self._containers = [container for container, _ in found._contents]
        self._values = [it.values() for it in self._containers if isinstance(it, dict)]
        self._lengths, self._members = [*map(len, self._containers)], [*self._all_members()]

    def is_current(self) -> bool:
        found = self.inventory
        if found._undo or any(found._empty) or [*map(len, self._containers)] != self._lengths:
            return False
        return all(map(operator.is_, self._all_members(), self._members))

    def _all_members(self) -> Iterator[object]:
        return itertools.chain(*self._containers, *self._values)


# By the identity of their roots.
Sections = dict[int, _Section]


def are_same(one: Collection[object], other: Collection[object]) -> bool:
    """Whether they have the very same objects, in the same order."""
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _is_cheap(tensor: torch.Tensor) -> bool:
    return bool(not tensor.is_cpu or tensor.numel() * tensor.element_size() <= _SMALL_BYTES)


def _refill(container: Any, contents: Any) -> None:
    """One that has not changed is left alone, since another thread may be reading it."""
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif not are_same(container, contents):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _refill_array(array: Any, values: Any) -> None:
    if array.flags.writeable:
        array[...] = values
