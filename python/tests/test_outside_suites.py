"""Suites that others wrote have the same outcomes without relight, under it and after recoveries.

The suites need a GPU, and cause no fault. They force about 150 recoveries. The other tests here
show that the comparison catches a difference, and run anywhere.
"""

import importlib.util
import os
import textwrap

import gpu
import pytest
from outside_suites import comparison, workers
from outside_suites.comparison import Comparison
from outside_suites.journal import (
    EXIT,
    PASSED,
    PLAIN,
    PLAIN_AGAIN,
    RECOVERED,
    UNDER_RELIGHT,
    Journal,
    Result,
)
from outside_suites.workers import Suite

THREE = PLAIN, UNDER_RELIGHT, RECOVERED
# A second plain run shows which results vary by themselves.
FOUR = *THREE, PLAIN_AGAIN

SUITES = [
    Suite("operators", "outside_suites.operator_worker", 2, FOUR, fewest=1000),
    Suite("numba-driver", "outside_suites.numba_driver_worker", 2, THREE, fewest=180),
    Suite("numba-kernels", "outside_suites.numba_kernel_worker", 3, THREE, fewest=200),
]
PACKAGES = "torch", "expecttest", "numba_cuda", "filecheck", "cffi"


@pytest.fixture(scope="module")
def outside(request, tmp_path_factory):
    """Runs all of the chosen suites at once, and gives their folder and their journals."""
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        pytest.skip(f"it needs {', '.join(missing)}")
    tests = [it for it in request.session.items if "outside" in it.fixturenames]
    folder = tmp_path_factory.mktemp("outside-suites", numbered=False)
    seconds = float(os.environ.get("RELIGHT_SUITES_SECONDS", "110"))
    return folder, workers.run([it.callspec.params["suite"] for it in tests], folder, seconds)


@pytest.mark.parametrize("suite", SUITES, ids=lambda it: it.name)
def test_a_suite_cannot_tell_that_relight_is_there(outside, suite):
    folder, journals = outside
    found = Comparison(journals[suite], suite.fewest)
    print(f"\n{suite.name}:\n{found}")
    if found.problems:
        pytest.fail("\n".join([*found.problems, f"The workers' output is in {folder}"]), False)


def computed(*digests, magnitude=1.0, **more):
    return Result(PASSED, digests=[*digests], magnitudes=[magnitude], tolerance=1e-3, **more)


def shard(usual, **results):
    """The journals of one case, whose result is the usual one in the variants that are not named."""
    journals = {
        variant: Journal(["add"], EXIT, ended_steps={"add": 5}, results={"add": result})
        for variant in FOUR
        for result in [results.get(variant.replace("-", "_"), usual)]
    }
    journals[RECOVERED].recoveries.append(("add", "recovered", []))
    return journals


def problems(journals, fewest=1):
    return Comparison([journals], fewest).problems


def test_equal_results_pass_unless_they_are_too_few():
    assert problems(shard(computed("a", "a"))) == []
    assert "too few" in problems(shard(computed("a", "a")), fewest=2)[0]
    assert "too few" in problems(shard(Result("failed: ImportError")))[0]


@pytest.mark.parametrize("variant", [UNDER_RELIGHT, RECOVERED])
@pytest.mark.parametrize("other", [Result("skipped: no IPC"), computed("a", "b")])
def test_another_outcome_or_other_bits_are_named(variant, other):
    [problem] = problems(shard(computed("a", "a"), **{variant: other}))
    assert problem.startswith(f"add, {variant}: ")


@pytest.mark.parametrize(
    "again", [computed("b", "b"), computed("a", "b"), computed("a", "a", is_nondeterministic=True)]
)
def test_bits_that_vary_without_relight_are_compared_by_magnitude(again):
    plain = computed("a", "a", is_nondeterministic=again.is_nondeterministic)
    found = Comparison([shard(computed("c", "d"), plain=plain, plain_again=again)], 1)
    assert (found.problems, found.compared) == ([], {comparison.MAGNITUDES: ["add"]})
    wrong = computed("c", "d", magnitude=1.1)
    assert problems(shard(plain, plain_again=again, recovered=wrong)) == [
        "add, recovered: other magnitudes"
    ]


def test_what_varies_more_is_named_and_still_compared_as_far_as_it_can_be():
    garbage, failed = computed("b", "b", magnitude=9.0), Result("failed: RuntimeError")
    found = Comparison([shard(computed("a", "a"), plain_again=garbage, relight=failed)], 1)
    assert len(found.problems) == 1 and f"{comparison.ONLY_OUTCOME}: add" in str(found)
    found = Comparison([shard(computed("a", "a"), plain_again=failed)], 1)
    assert "too few" in found.problems[0] and f"{comparison.NOTHING}: add" in str(found)


def test_a_case_that_a_variant_passed_over_is_a_difference():
    journals = shard(Result(PASSED))
    journals[UNDER_RELIGHT].results.clear()
    assert problems(journals) == ["add, relight: did not run; without relight passed"]


def test_a_worker_that_ran_out_of_time_differs_only_if_it_hung():
    journals = shard(Result(PASSED))
    late = journals[RECOVERED]
    late.step, late.results, late.status = "add", {}, None
    late.seconds_in_step = comparison.HUNG_SECONDS + 9
    found = Comparison([journals], 0)
    assert (found.problems, found.not_reached, found.outcomes) == ([], 1, {})
    late.seconds_in_step += 2
    assert problems(journals, fewest=0) == ["shard 0, recovered: hung in add"]


@pytest.mark.parametrize(
    "recoveries", [[], [("add", "nothing-wrong", [])], [("add", "recovered", ["an array"])]]
)
def test_a_recovery_must_take_place_and_lose_nothing(recoveries):
    journals = shard(Result(PASSED))
    journals[RECOVERED].recoveries = recoveries
    [problem] = problems(journals)
    assert "recovery" in problem


def test_real_workers_that_differ_and_crash_are_caught(tmp_path):
    program = """
        import os, sys, gpu
        from outside_suites.journal import PASSED, Result, Writer

        journal = Writer(*sys.argv[1:3])
        journal.plan(["kept", "preloaded", "crash"])
        array = gpu.Array([7]) if journal.variant == "recovered" else None
        journal.recover()
        journal.result("kept", Result(PASSED if not array or array.read() == [7] else "failed"))
        is_preloaded = journal.variant != "recovered" and "libcuda" in os.getenv("LD_PRELOAD", "")
        journal.result("preloaded", Result("failed" if is_preloaded else PASSED))
        journal.begin("crash")
        if journal.variant == "recovered":
            os._exit(3)
        journal.finish()
    """
    (tmp_path / "worker.py").write_text(textwrap.dedent(program))
    suite = Suite("mock", "worker", 1, THREE, fewest=2)
    found = Comparison(workers.run([suite], tmp_path, 120)[suite], suite.fewest)
    assert found.problems == [
        "shard 0, recovered: status 3 in crash",
        "preloaded, relight: failed; without relight passed",
    ]
    assert found.recoveries == 1
