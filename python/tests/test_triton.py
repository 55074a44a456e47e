"""Triton's real tuner, around a stand-in for a compiled kernel."""

import os
import signal
import threading

import gpu
import pytest

import relight

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:.*which is skipped")

TIMES = {"good": 2.0, "best": 1.0}


def add_one():
    pass


class Kernel:
    """Adds one in place, and then does what its configuration says."""

    fn, arg_names = staticmethod(add_one), ["data", "total", "HOW"]

    def __init__(self):
        self.launches = []

    def run(self, data, total, HOW, **options):
        if HOW == "too large":
            raise triton.OutOfResources(1, 0, "shared memory")
        self.launches.append(HOW)
        for array in data, total:
            array.put(0, array.read()[0] + 1)
        if HOW == "hang":
            gpu.hang()
        elif HOW == "fault" or HOW == "late" and self.launches.count(HOW) > 1:
            gpu.fault()

    def benchmark(self, launch, quantiles):
        launch()
        gpu.synchronize()
        return [TIMES.get(self.launches[-1], 0.1)] * len(quantiles)


def tuned(*kinds, **options):
    kernel, configs = Kernel(), [triton.Config({"HOW": kind}) for kind in kinds]
    options = {"restore_value": ["data"], "reset_to_zero": ["total"], "timeout": 0.3} | options
    tuner = relight.triton.autotune(configs, [], do_bench=kernel.benchmark, **options)(kernel)
    return tuner, gpu.Array([10]), gpu.Array([5])


def test_bad_configurations_are_skipped_and_arguments_restored():
    tuner, data, total = tuned("fault", "good", "hang", "too large", "late", "best")
    with pytest.warns(RuntimeWarning, match="add_one (faulted|hung) with {'HOW'") as warned:
        tuner[(1,)](data, total)
    assert (tuner.best_config.kwargs, data.read(), total.read()) == ({"HOW": "best"}, [11], [1])
    skipped = [(it.config["HOW"], it.report.code) for it in tuner.skipped]
    assert (skipped, len(warned)) == ([("fault", 700), ("hang", 702), ("late", 700)], 3)
    tuner.fn.launches.clear()
    tuner[(1,)](data, total)
    assert (tuner.fn.launches, data.read()) == (["best"], [12])


def test_if_all_are_bad_nothing_more_is_launched_now_or_later():
    tuner, data, total = tuned("too large", "fault", "hang")
    for calls in 1, 2:
        pytest.raises(relight.Error, tuner[(1,)], data, total).match("no configuration of add_one")
        assert (tuner.fn.launches, data.read()) == (["fault", "hang"] * calls, [10])


def test_the_users_hooks_run_in_pairs_on_a_healthy_gpu():
    saved, failures = [], []

    def save(arguments, reset_only=False):
        saved.extend([] if reset_only else [arguments["data"].read()])

    def restore(arguments, exception):
        arguments["data"].copy_(saved.pop())
        failures.append(type(exception).__name__)

    tuner, data, total = tuned("fault", "too large", "good", pre_hook=save, post_hook=restore)
    tuner[(1,)](data, total)
    assert failures == ["KernelFault", "OutOfResources", "NoneType", "NoneType"]
    assert (saved, data.read()) == ([], [11])


def test_faults_that_skipping_would_hide_are_raised():
    tuner, data, total = tuned("good", "best", restore_value=None, reset_to_zero=None)
    gpu.fault()
    assert pytest.raises(relight.KernelFault, tuner[(1,)], data, total).value.earlier
    assert tuner.skipped == tuner.fn.launches == []

    tuner, data, total = tuned("late", "good", post_hook=lambda arguments, exception: None)
    pytest.raises(relight.KernelFault, tuner[(1,)], data, total)

    tuner, data, total = tuned("fault", "good")
    relight.protect(total=total)
    assert pytest.raises(relight.KernelFault, tuner[(1,)], data, total).value.report.changed


def test_ctrl_c_during_a_hung_launch_is_not_hidden_by_the_restoring():
    tuner, data, total = tuned("hang", "good", timeout=None)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    pytest.raises(KeyboardInterrupt, tuner[(1,)], data, total)
    assert "Ctrl-C" in str(relight.recover())


def test_an_only_configuration_runs_once_and_is_guarded():
    tuner, data, total = tuned("good")
    tuner[(1,)](data, total)
    assert (data.read(), total.read()) == ([11], [6])
    pytest.raises(relight.KernelTimeout, tuned("hang")[0][(1,)], data, total)


ONLY_THE_FIRST = {"early_config_prune": lambda configs, *_, **__: configs[:1]}


@pytest.mark.parametrize("kind", ["fault", "hang"])
def test_a_bad_configuration_that_pruning_leaves_alone_is_never_launched_unguarded(kind):
    tuner, data, total = tuned(kind, "good", prune_configs_by=ONLY_THE_FIRST)
    for calls in 1, 2:
        pytest.raises(relight.Error, tuner[(1,)], data, total)
        assert (tuner.fn.launches, tuner.cache) == ([kind] * calls, {})


def test_a_good_one_is_kept_and_its_later_launches_do_not_wait():
    tuner, data, total = tuned("good", "best", prune_configs_by=ONLY_THE_FIRST)
    tuner[(1,)](data, total)
    assert data.read() == [11]
    tuner.configs[0].kwargs["HOW"] = "fault"
    tuner[(1,)](data, total)
    assert relight.recover().outcome == "recovered"


def test_a_choice_from_the_disk_is_guarded_until_it_has_worked():
    tuner, data, total = tuned("hang", "good")
    if not hasattr(tuner, "check_disk_cache"):
        pytest.skip("this Triton keeps no choices on disk")

    def find_on_disk(key, configs, benchmark):
        tuner.cache[key] = configs[0]
        return True

    tuner.cache_results, tuner.check_disk_cache = True, find_on_disk
    for _ in range(2):
        pytest.raises(relight.KernelTimeout, tuner[(1,)], data, total)


def test_a_triton_that_would_ignore_the_hooks_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.2.0+git1234")
    pytest.raises(relight.Error, tuned, "good").match("install 3.3 or later")


def test_pruning_is_tritons_and_so_are_unknown_arguments():
    prune = {"early_config_prune": lambda configs, *_, **__: configs[1:]}
    tuner, data, total = tuned("fault", "good", "best", prune_configs_by=prune)
    tuner[(1,)](data, total)
    assert (tuner.skipped, tuner.best_config.kwargs) == ([], {"HOW": "best"})
    pytest.raises(TypeError, tuned, "good", colour=1).match("colour")
