"""Process groups: how many collectives each has had, and ending and replacing broken ones.

A group has one backend, or one for each type of device. PyTorch cannot replace a group's backend,
so a new group takes the old one's name and its place in `torch.distributed`'s private registry.
"""

import atexit
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error

# No program's message has this tag, or one of the next few.
_UNUSED_TAG = 0x7E11_6400
# A process that is ending waits this long for an abort.
_ABORT_SECONDS = 10

# Each replaced group and its successor. The key is its identity, since the two are equal.
_successors: dict[int, tuple[Any, Any]] = {}
_aborting: list[threading.Thread] = []


def backends() -> dict[str, Any]:
    """This rank's backends, by names that are the same on all ranks."""
    return {name: backend for group in _groups() for name, _, backend in _backends_of(group)}


def counts() -> dict[str, int]:
    """How many collectives this rank has issued on each backend that says so."""
    known = ((name, it) for name, it in backends().items() if it.name() in ("nccl", "gloo"))
    return {name: backend._get_sequence_number_for_group() for name, backend in known}


def abort(names: Collection[str]) -> None:
    """Ends these backends' collectives, even those that another thread or the GPU waits in."""
    for name, backend in backends().items():
        if name in names and backend.name() == "gloo":
            _abort_gloo(backend)
        elif name in names:
            # NCCL stops its kernels at once, and then takes long to free the communicator.
            thread = threading.Thread(target=_abort, args=(backend,), name="relight-abort")
            thread.daemon = True
            thread.start()
            _aborting[:] = [thread, *(it for it in _aborting if it.is_alive())]


@atexit.register
def _await_aborts() -> None:
    for thread in _aborting:
        thread.join(_ABORT_SECONDS)


def drain(names: Collection[str]) -> None:
    """Waits until gloo's threads have let go of the tensors of these backends' collectives."""
    for name, backend in backends().items():
        if name in names and backend.name() == "gloo":
            # A barrier first waits for all earlier work. On an aborted backend it then fails.
            with suppress(RuntimeError):
                backend.barrier().wait()


def rebuild(names: Collection[str], store: Any, gpu: torch.device | None) -> None:
    """Replaces the groups of these aborted backends. `store` must have no keys yet."""
    for old in _groups():
        if any(name in names for name, _, _ in _backends_of(old)):
            _replace(old, _successor(old, names, store, gpu))


def current(group: Any) -> Any:
    """The group that now has the place of `group`."""
    while id(group) in _successors:
        group = _successors[id(group)][1]
    return group


def _groups() -> list[Any]:
    """In one order on all ranks, since making a group waits for its other members."""
    names = dist.distributed_c10d._world.pg_names
    return sorted(names, key=names.get)


def _backends_of(group: Any) -> Iterator[tuple[str, torch.device, Any]]:
    for device in sorted(group._device_types, key=str):
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
        backend = getattr(backend, "wrapped_pg", backend)
        yield f"{group.group_name}/{backend.name()}", device, backend


def _abort(backend: Any) -> None:
    # If the GPU faults meanwhile, NCCL stops but cannot free all that it has.
    with suppress(RuntimeError):
        backend.abort()


def _abort_gloo(backend: Any) -> None:
    # Gloo's `abort` does nothing, but a receive that times out closes all connections of its
    # network device, which the tag chooses. One from a peer that has closed its end just fails.
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + len(backend.options._devices)):
        for peer in set(range(backend.size())) - {backend.rank()}:
            with suppress(RuntimeError):
                nothing = torch.zeros(1, device="cpu")
                backend.recv([nothing], peer, tag).wait(timedelta(milliseconds=1))


def _successor(old: Any, names: Collection[str], store: Any, gpu: torch.device | None) -> Any:
    new = dist.ProcessGroup(old.get_group_store(), old.rank(), old.size())
    new.bound_device_id = old.bound_device_id
    types = {"nccl": new.BackendType.NCCL, "gloo": new.BackendType.GLOO}
    made: dict[str, Any] = {}
    for name, device, backend in _backends_of(old):
        if backend.name() not in types:
            raise Error(f"a process group on {backend.name()} cannot be rebuilt; use NCCL or gloo")
        if name not in made:
            made[name] = (
                _remake(backend, dist.PrefixStore(name, store)) if name in names else backend
            )
        new._register_backend(device, types[backend.name()], made[name])
    new._set_default_backend(types["nccl" if f"{old.group_name}/nccl" in made else "gloo"])
    new._set_group_name(old.group_name)
    new._set_group_desc(old.group_desc)
    for name, backend in made.items():
        # Nothing could end a rank's wait for the others, if it connected within a step.
        if name in names and backend.name() == "nccl":
            backend.eager_connect_single_device(old.bound_device_id or gpu)
    return new


def _remake(backend: Any, store: Any) -> Any:
    options = backend.options
    if backend.name() == "gloo":
        return dist.ProcessGroupGloo(store, backend.rank(), backend.size(), options)
    options.split_from = None
    return dist.ProcessGroupNCCL(store, backend.rank(), backend.size(), options)


def _replace(old: Any, new: Any) -> None:
    c10d = dist.distributed_c10d
    world = c10d._world
    tables = world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config
    for table in (*tables, world.pg_to_tag):
        if old in table:
            table[new] = table.pop(old)
    world.pg_coalesce_state.pop(old, None)
    for groups in world.tags_to_pg.values():
        groups[:] = [new if group is old else group for group in groups]
    c10d._unregister_process_group(new.group_name)
    c10d._register_process_group(new.group_name, new)
    if world.default_pg is old:
        c10d._update_default_pg(new)
    if not _successors:
        _forward_replaced_groups()
    _successors[id(old)] = old, new


def _forward_replaced_groups() -> None:
    """Makes an old group stand for its successor, since meshes and programs still hold it."""
    methods = {
        "__getattribute__": lambda group, name: object.__getattribute__(current(group), name),
        "__eq__": lambda group, other: current(group) is current(other),
        "__hash__": lambda group: object.__hash__(current(group)),
    }
    for name, method in methods.items():
        setattr(dist.ProcessGroup, name, method)
