"""`pytest --relight` with test cases of unittest, subtests and coroutines."""

import json

import pytest

RECORDER = """
import json, gpu
gpu.bind()

def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        name = getattr(getattr(report, "context", None), "msg", None) or report.nodeid.split("::")[-1]
        outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        with open("reports", "a") as file:
            print(json.dumps([name, outcome, report.longreprtext]), file=file)
"""

SUSPECT = "Culprit: fault_illegal_address, launched from:"


@pytest.fixture
def run(pytester):
    """Runs a suite, and gives the outcome and the text of each test and subtest, by name."""

    def run(suite):
        pytester.makeconftest(RECORDER)
        pytester.makepyfile(suite)
        pytester.runpytest_subprocess("--relight-timeout=0.4")
        reports = [json.loads(it) for it in (pytester.path / "reports").read_text().splitlines()]
        outcomes = {name: outcome for name, outcome, _ in reports}
        assert len(outcomes) == len(reports), reports
        return outcomes, {name: text for name, _, text in reports}

    return run


def test_no_outcome_of_a_test_case_hides_a_fault(run):
    outcomes, texts = run("""
        import gpu, pytest, unittest

        class Method(unittest.TestCase):
            def tearDown(self): assert gpu.Array([1]).read() == [1]
            def test_skips(self): gpu.fault(); self.skipTest("no")
            def test_fails(self): gpu.fault(); self.fail("its own words")
            def test_sees(self): gpu.fault(); gpu.synchronize()
            def test_hangs(self): gpu.hang(); self.skipTest("no")
            @unittest.expectedFailure
            def test_expects(self): gpu.fault()
            def test_good(self): pass
            def test_only_skips(self): self.skipTest("no")

        class SetUp(unittest.TestCase):
            def setUp(self): gpu.fault(); self.skipTest("its own words")
            def test_set_up(self): pass

        class SetUpUnseen(unittest.TestCase):
            def setUp(self): gpu.fault()
            @unittest.expectedFailure
            def test_expects_another(self): self.fail()

        class CleanUp(unittest.TestCase):
            def test_clean_up(self): self.addCleanup(gpu.fault); self.skipTest("no")

        class SetUpClass(unittest.TestCase):
            @classmethod
            def setUpClass(cls): gpu.fault(); raise unittest.SkipTest("no")
            def test_first(self): pass
            def test_second(self): pass
    """)
    faulted = ["skips", "fails", "sees", "set_up", "expects_another", "clean_up", "first", "second"]
    assert outcomes == {f"test_{it}": "failed" for it in [*faulted, "hangs"]} | {
        "test_expects": "xfailed",
        "test_good": "passed",
        "test_only_skips": "skipped",
    }
    assert [it for it in faulted if SUSPECT not in texts[f"test_{it}"]] == []
    assert "fault_hang, launched from:" in texts["test_hangs"]
    assert "AssertionError: its own words" in texts["test_fails"]
    assert "Skipped: its own words" in texts["test_set_up"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="older versions have no subtests")
@pytest.mark.parametrize(
    ("head", "subtest"),
    [
        ("class Test:\n def test_it(self, subtests):", "subtests.test"),
        ("class Test(unittest.TestCase):\n def test_it(self):", "self.subTest"),
        (
            "class Test(unittest.IsolatedAsyncioTestCase):\n async def test_it(self):",
            "self.subTest",
        ),
    ],
    ids=["fixture", "unittest", "coroutine"],
)
def test_bad_subtests_fail_alone(run, head, subtest):
    outcomes, texts = run(f"""import gpu, pytest, unittest\n{head}
        kept = gpu.Array([7])
        with {subtest}("seen"): gpu.fault(); gpu.synchronize()
        with {subtest}("unseen"): gpu.fault()
        with {subtest}("skips"): gpu.fault(); pytest.skip()
        with {subtest}("hangs"): gpu.hang()
        with {subtest}("hangs again"): gpu.hang()
        with {subtest}("good"): assert kept.read() == [7]
    """)
    # The test itself adds no failure of its own.
    assert (outcomes.pop("good"), "Kernel" in texts["test_it"]) == ("passed", False)
    del outcomes["test_it"]
    assert outcomes == dict.fromkeys(["seen", "unseen", "skips", "hangs", "hangs again"], "failed")
    assert all(SUSPECT in texts[it] for it in ["seen", "unseen", "skips"])
    assert all("a timeout of 0.4 s" in texts[it] for it in ["hangs", "hangs again"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="older versions have no subtests")
def test_a_fault_between_subtests_fails_the_test(run):
    outcomes, texts = run("""
        import gpu
        def test_it(subtests):
            gpu.fault()
            with subtests.test("next"): pass
            with subtests.test("later"): pass
    """)
    assert outcomes == {"next": "failed", "later": "passed", "test_it": "failed"}
    assert SUSPECT in texts["test_it"]


def test_a_coroutine_may_handle_its_own_fault(run):
    outcomes, _ = run("""
        import asyncio, gpu, pytest, relight, unittest

        async def catch():
            with pytest.raises(relight.KernelFault), relight.guard():
                await asyncio.sleep(0.01)
                gpu.fault()

        def test_in_its_own_loop(): asyncio.run(catch())

        class Test(unittest.IsolatedAsyncioTestCase):
            async def test_catches(self): await catch()
            async def test_recovers(self): gpu.fault(); relight.recover()
            async def test_does_not(self): gpu.fault(); self.skipTest("no")
            async def test_loses_other_work(self):
                asyncio.get_running_loop().call_soon(gpu.Array([0]).put, 0, 1)
                await catch()
    """)
    assert outcomes == {
        "test_in_its_own_loop": "passed",
        "test_catches": "passed",
        "test_recovers": "passed",
        "test_does_not": "failed",
        "test_loses_other_work": "failed",
    }
