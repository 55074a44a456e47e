"""DDP and FSDP2, which keep track of where they are in a step and expect each one to end.

PyTorch has no public way to abandon a step, so this uses their private state.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._errors import Error
from . import _groups


def prepare(modules: list[torch.nn.Module]) -> bool:
    """Brings the wrappers to a state that can be restored. Returns whether parameters changed."""
    has_changed = False
    for module in _of_kind(modules, "DDP"):
        if _groups.current(module.process_group) is not module.process_group:
            module._update_process_group(_groups.current(module.process_group))
        # DDP would do this in its next forward pass, where a fault could stop only some ranks.
        if hasattr(module, "reducer") and module.reducer._rebuild_buckets():
            module._has_rebuilt_buckets = True
    for group in _sharded_groups(modules):
        if not group.is_sharded:
            group._to_sharded()
            has_changed = True
    if _of_kind(modules, "FSDP1"):
        raise Error("a transaction cannot restore FullyShardedDataParallel; use fully_shard")
    return has_changed


def gradient_attributes(modules: list[torch.nn.Module]) -> Iterator[tuple[object, str]]:
    """Where FSDP2 accumulates the gradients that it has yet to reduce."""
    for group in _sharded_groups(modules):
        yield group, "_partial_reduce_output"
        for parameter in group.fsdp_params:
            yield parameter, "unsharded_accumulated_grad"
            if getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None:
                yield parameter._unsharded_param, "grad"


def bucket_layouts(modules: list[torch.nn.Module]) -> list[bool]:
    """Ranks on which this differs may not have the same gradients in the same buckets."""
    return [module._has_rebuilt_buckets for module in _of_kind(modules, "DDP")]


def abandon_step(modules: list[torch.nn.Module]) -> None:
    """Drops what FSDP2 holds of a step. This comes before the gradients are restored."""
    for module in _of_kind(modules, "FSDP2"):
        state = module._get_fsdp_state()
        state._training_state = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        state._state_ctx.post_optim_event = None
        state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
        state._comm_ctx.post_forward_order = []
    for group in _sharded_groups(modules):
        group._training_state = type(group._training_state).IDLE
        group._all_gather_result = group._all_reduce_state = None
        group._post_reduce_event = group._reshard_after_forward_event = None
        group._post_forward_indices.clear()
        for parameter in group.fsdp_params:
            parameter.grad_offload_event = None
            parameter.to_sharded()
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
        group._sharded_state = type(group._sharded_state).SHARDED


def resume(modules: list[torch.nn.Module], have_same_buckets: bool) -> None:
    """Makes DDP ready for a step, on its process group as that now is. All ranks call it."""
    for module in _of_kind(modules, "DDP"):
        if hasattr(module, "reducer"):
            module._update_process_group(_groups.current(module.process_group))
            if module.static_graph and not module._static_graph_delay_allreduce_enqueued:
                _renew_reducer(module)
            elif not have_same_buckets:
                module.reducer._push_all_rebuilt_params()
                module.reducer._rebuild_buckets()


def _renew_reducer(module: Any) -> None:
    """A reducer learns a static graph in its first step, and cannot be made to forget it."""
    module.reducer._remove_autograd_hooks()
    parameters, are_sparse = module._build_params_for_reducer()
    names = module._build_debug_param_to_name_mapping(parameters)
    module._ddp_init_helper(parameters, are_sparse, names, True)
    module.reducer._set_static_graph()
    module.logger._set_static_graph()
    for hook, state in module._comm_hooks:
        torch.distributed._register_comm_hook(module.reducer, state, hook)


def _sharded_groups(modules: list[torch.nn.Module]) -> list[Any]:
    groups = (module._get_fsdp_state()._fsdp_param_group for module in _of_kind(modules, "FSDP2"))
    return [group for group in groups if group]


def _of_kind(modules: list[torch.nn.Module], kind: str) -> list[Any]:
    types = {it for it in set(map(type, modules)) if _kind(it) == kind}
    return [module for module in modules if type(module) in types] if types else []


@functools.lru_cache(maxsize=1024)
def _kind(module: type) -> str | None:
    # Importing FSDP takes a second, and no module can be sharded before that.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and issubclass(module, fsdp.FSDPModule):
        return "FSDP2"
    if fsdp and issubclass(module, fsdp.FullyShardedDataParallel):
        return "FSDP1"
    return "DDP" if issubclass(module, DistributedDataParallel) else None
