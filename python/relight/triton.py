"""Triton's autotuner, for configurations that may fault or hang."""

import inspect
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from . import _torch_compile
from ._dropin import enable
from ._errors import Error, KernelFault, KernelTimeout, RecoveryError
from ._guard import checked_timeout, guard
from ._report import Report

__all__ = ["Skipped", "autotune"]

# These only choose Triton's benchmark, and would make it ignore `do_bench`.
_OLD_BENCHMARK_OPTIONS = "warmup", "rep", "use_cuda_graph"


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """A configuration that faulted or hung."""

    config: dict[str, Any]
    """Its meta-parameters and its options, such as `num_warps`."""
    report: Report
    """The recovery from it. After a hang, the code is 702."""


def autotune(
    configs: list[Any], key: list[str], *more: Any, timeout: float | None = 2, **options: Any
) -> Callable[[Any], Any]:
    """`triton.autotune`, with all of its arguments, but safe from bad configurations.

    One that faults, or whose first launch runs for over `timeout` seconds, is skipped with a
    `RuntimeWarning` and added to the list `skipped` of the decorated kernel. If all are bad, the
    call raises `relight.Error` and launches nothing more.

    `torch.compile` runs the kernel outside its graph. Where it may not, as with `fullgraph=True`,
    PyTorch tunes the kernel itself and skips nothing.
    """
    timeout = checked_timeout(timeout)
    enable()
    import triton

    # Earlier versions do not pass `do_bench` on to their tuner.
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 3):
        raise Error(f"Triton {triton.__version__} is too old for this; install 3.3 or later")
    given = inspect.signature(triton.autotune).bind(configs, key, *more, **options).arguments

    def decorate(kernel: Any) -> Any:
        # Triton's own tuner turns the user's options into the hooks that ours are put around.
        plain = triton.autotune(**given)(kernel)
        hooks = _Hooks(plain, given, timeout)
        kept = {name: it for name, it in given.items() if name not in _OLD_BENCHMARK_OPTIONS}
        kept |= {"pre_hook": hooks.before, "post_hook": hooks.after, "do_bench": hooks.benchmark}
        tuner = hooks.attach(triton.autotune(**kept)(kernel))
        _torch_compile.admit(tuner, plain)
        return tuner

    return decorate


@dataclass
class _Tuning:
    """The state of one choice among the configurations."""

    # The arguments of the latest launch, by name.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Those of `restore_value` as they came, kept on the host where no wild store reaches.
    originals: dict[str, Any] | None = None
    # Takes the guard of a configuration's first launch, while that is under way.
    first_launch: ExitStack | None = None
    owes_post_hook: bool = False
    bad: list[dict[str, Any]] = field(default_factory=list)
    has_good: bool = False


class _Call(threading.local):
    """The state of a thread's call of the kernel."""

    # Takes the guard of a launch that Triton has not tried out. It is None between calls.
    untried: ExitStack | None = None
    # The keys for which Triton had made a choice, if it may now make one without trying it out.
    known_keys: set[object] | None = None


class _Hooks:
    def __init__(self, plain: Any, given: dict[str, Any], timeout: float | None) -> None:
        self._plain, self._timeout = plain, timeout
        self._has_users_post_hook = bool(given.get("post_hook"))
        self._restored = () if self._has_users_post_hook else given.get("restore_value") or ()
        self._tuning = _Tuning()
        self._call = _Call()
        self._has_launched = False

    def attach(self, tuner: Any) -> Any:
        self._tuner, self._run, self._prune = tuner, tuner.run, tuner.prune_configs
        tuner.skipped, tuner.run, tuner.prune_configs = [], self.run, self.prune
        return tuner

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        call, has_launched = self._call, False
        try:
            with ExitStack() as call.untried:
                # Triton does not try out an only configuration, so its first launch is the real one.
                if not self._has_launched and len(self._tuner.configs) == 1:
                    call.untried.enter_context(guard(self._timeout))
                result = self._run(*arguments, **keywords)
            has_launched = not keywords.get("warmup")
            self._has_launched |= has_launched
            return result
        finally:
            if call.known_keys is not None and not has_launched:
                # Triton has stored a choice that has yet to work, and would launch it unguarded.
                for key in self._tuner.cache.keys() - call.known_keys:
                    del self._tuner.cache[key]
            call.untried = call.known_keys = None
            if self._tuning.arguments:
                self._tuning = _Tuning()

    def prune(self, keywords: dict[str, Any]) -> Any:
        """Begins each choice, with a guard that lasts unless Triton goes on to benchmark.

        It does not if it finds a choice on disk or, from version 3.9, if pruning leaves only one.
        """
        configs, call = self._prune(keywords), self._call
        if call.untried:
            call.known_keys = set(self._tuner.cache)
            call.untried.enter_context(guard(self._timeout))
        return configs

    def before(self, arguments: dict[str, Any], reset_only: bool = False) -> None:
        tuning = self._tuning
        tuning.arguments = arguments
        if reset_only:
            self._plain.pre_hook(arguments, reset_only=True)
            self._refuse_bad_winner()
            return
        if tuning.originals is None:
            present = (name for name in self._restored if arguments.get(name) is not None)
            tuning.originals = {name: arguments[name].clone().cpu() for name in present}
        self._plain.pre_hook(arguments)
        if tuning.first_launch:
            # The guard begins with a wait, so what the hook has saved is safe from a fault.
            tuning.first_launch.enter_context(guard(self._timeout))
            tuning.owes_post_hook = True

    def after(self, arguments: dict[str, Any], exception: BaseException | None) -> None:
        if not self._tuning.first_launch:
            self._plain.post_hook(arguments, exception=exception)

    def benchmark(self, launch: Callable[[], object], quantiles: Any) -> Any:
        if self._call.untried:
            self._call.known_keys = None
            self._call.untried.close()
        try:
            self._launch_first(launch)
        except (KernelFault, KernelTimeout) as failure:
            return self._skip(failure, quantiles)
        try:
            # Triton's benchmark launches a slow kernel eight times.
            with guard(None if self._timeout is None else 10 * self._timeout + 10):
                times = self._plain.do_bench(launch, quantiles=quantiles)
        except (KernelFault, KernelTimeout) as failure:
            # What the user's hook queued in order to restore the arguments is lost.
            if self._has_users_post_hook:
                raise
            return self._skip(failure, quantiles)
        self._tuning.has_good = True
        return times

    def _launch_first(self, launch: Callable[[], object]) -> None:
        """One launch in a guard. The hook that restores arguments runs after any recovery."""
        tuning, failure = self._tuning, None
        tuning.owes_post_hook = False
        try:
            with ExitStack() as tuning.first_launch:
                launch()
        except RecoveryError:
            raise
        except Exception as error:  # noqa: BLE001 - it is raised again below.
            failure = error
        finally:
            tuning.first_launch = None
        if tuning.owes_post_hook:
            self._plain.post_hook(tuning.arguments, exception=failure)
        if failure:
            raise failure

    def _skip(self, failure: KernelFault | KernelTimeout, quantiles: Any) -> list[float]:
        tuning = self._tuning
        for name, original in (tuning.originals or {}).items():
            tuning.arguments[name].copy_(original)
        if failure.earlier or failure.report.changed:
            raise failure
        config = self._config()
        tuning.bad.append(config)
        self._tuner.skipped.append(Skipped(config=config, report=failure.report))
        trouble = "hung" if isinstance(failure, KernelTimeout) else "faulted"
        headline = str(failure).partition("\n")[0]
        message = f"{self._name()} {trouble} with {config}, which is skipped; {headline}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return [float("inf")] * len(quantiles)

    def _refuse_bad_winner(self) -> None:
        tuning = self._tuning
        if tuning.bad and (not tuning.has_good or self._config() in tuning.bad):
            # Triton has just stored its choice, which the next call would launch.
            self._tuner.cache.popitem()
            raise Error(
                f"no configuration of {self._name()} works: {len(tuning.bad)} faulted or hung, "
                "as its list `skipped` shows; correct the kernel, or raise autotune's timeout"
            )

    def _config(self) -> dict[str, Any]:
        """The configuration of the latest launch."""
        names = (name for config in self._tuner.configs for name in config.all_kwargs())
        arguments = self._tuning.arguments
        return {name: arguments[name] for name in names if name in arguments}

    def _name(self) -> str:
        return str(self._tuner.base_fn.__name__)
