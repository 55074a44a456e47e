"""All that relight assumes about the private parts of transformers' continuous batching."""

from collections.abc import Callable
from typing import Any

import torch

from ._errors import Error

TESTED_VERSION = "5.17"

_MANAGER_NEEDS = "_generation_loop_body", "_generation_step", "output_router", "distributed_helper"


def check(manager: Any) -> None:
    """Raises unless the manager is one that `Engine` can work with."""
    if not hasattr(manager, "add_request"):
        raise TypeError(
            f"isolate was given a {type(manager).__name__}; give it the manager that "
            "model.init_continuous_batching() returns"
        )
    if missing := [name for name in _MANAGER_NEEDS if not hasattr(manager, name)]:
        raise Error(
            f"this version of transformers has no {missing[0]} in its continuous batching; install "
            f"transformers {TESTED_VERSION}"
        )
    if manager.distributed_helper.tp_size > 1:
        raise Error("a tensor-parallel model cannot be isolated; serve a whole model on each GPU")


class Engine:
    """A manager's batch processor. `check_results` is called before any token is sent."""

    def __init__(self, manager: Any, processor: Any, check_results: Callable[[], None]) -> None:
        self._manager, self.processor = manager, processor
        self._scheduler, self._cache = processor.scheduler, processor.cache
        self._io = processor.inputs_and_outputs
        # Asynchronous batching has two sets of inputs and outputs, on the host and on the device.
        self._pairs = getattr(self._io, "io_pairs", ())
        fetch_results = type(self._io).prepare_batch_update

        def fetch_checked_results() -> Any:
            results = fetch_results(self._io)
            check_results()
            return results

        self._io.prepare_batch_update = fetch_checked_results

    def running(self) -> list[str]:
        """The requests that may have had work on the GPU, those with the fewest tokens first."""
        states = reversed(self._scheduler.active_requests.values())
        return [state.request_id for state in sorted(states, key=_tokens_sent)]

    def tokens_sent(self, request: str) -> int | None:
        """None if the request has ended."""
        state = self._state(request)
        return _tokens_sent(state) if state else None

    def has_room_for(self, request: str, more_tokens: int) -> bool:
        blocks = (len(self._state(request).initial_tokens) + more_tokens) // self._cache.block_size
        return bool(self._cache.will_allocation_be_successful(blocks + 2, 0))

    def _state(self, request: str) -> Any:
        scheduler = self._scheduler
        return scheduler.active_requests.get(request) or scheduler.waiting_requests.get(request)

    def requeue(self) -> None:
        """Forgets the cache, and queues each request again with its tokens so far as its prompt."""
        scheduler = self._scheduler
        waiting = (scheduler.waiting_requests.get(it) for it in scheduler.waiting_requests_order)
        states = {it.request_id: it for it in (*scheduler.active_requests.values(), *waiting) if it}
        self.processor.offloading_manager.reset()
        scheduler.reset()
        for state in states.values():
            successor = state.create_equivalent_initial_request()
            successor.created_time, successor._timestamps = state.created_time, state._timestamps
            scheduler.add_waiting_request(successor)
        for group in self._cache.group_cache_managers:
            group.block_table.clear()
        # The old block manager would go on offering finished requests' blocks as shared prefixes.
        blocks = self._cache._block_manager
        self._cache._block_manager = type(blocks)(
            blocks.num_blocks, blocks.block_size, blocks.tp_on
        )

    def reset_tensors(self) -> None:
        """Writes again all that the engine reads from the GPU without writing it in each step."""
        for io in [pair.device_io for pair in self._pairs] or [self._io]:
            self.processor.logit_processor.fill_defaults(io.logits_processors_defaults)
            io.output_ids.zero_()
        # Padding reads this block, and a NaN there would pass through the attention mask.
        start = self._cache.read_trash_index
        for layer in *self._cache.key_cache, *self._cache.value_cache:
            layer[start : start + self._cache.block_size].zero_()
        self._io.reset()
        # The engine's streams do not wait for the one that this has used.
        if self.processor.model_device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def step_alone(self, request: str) -> bool:
        """Runs a batch of this one request to its end. Returns false if there was none to run."""
        schedule = self._scheduler._process_candidates

        def schedule_alone(_: object, *budgets: object) -> Any:
            return schedule([state] if (state := self._state(request)) else [], *budgets)

        self._scheduler._process_candidates = schedule_alone
        try:
            if not self.processor.prepare_next_batch():
                return False
        finally:
            del self._scheduler._process_candidates
        self._manager._generation_step()
        if self._pairs:
            self._io.swap_io_pairs()
        self.processor.update_batch()
        # The next step must not take this batch for one that is still under way.
        for pair in self._pairs:
            pair.host_io.requests_in_batch, pair.host_io.req_id_to_new_token_position = [], {}
        return True

    def fail(self, request: str, error: Exception) -> None:
        """Ends a request that `requeue` has just queued."""
        if state := self._scheduler.waiting_requests.pop(request, None):
            self._scheduler.waiting_requests_order.remove(request)
            self._manager.output_router.fail_and_deliver(state, error)


def _tokens_sent(state: Any) -> int:
    earlier = state._true_initial_tokens and len(state.initial_tokens) - state._true_initial_tokens
    return int(earlier + len(state.generated_tokens))
