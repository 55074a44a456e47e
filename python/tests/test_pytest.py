import pytest

SUITE = """
import gpu, pytest

@pytest.fixture(scope="session")
def weights():
    return gpu.Array([7])

@pytest.fixture(scope="session")
def faulty():
    gpu.fault()

@pytest.fixture
def untidy():
    yield
    gpu.fault()

def test_before(weights): assert weights.read() == [7]
def test_seen(weights): gpu.fault(); gpu.synchronize()
def test_unseen(weights): gpu.fault()
def test_skips_after_a_fault(): gpu.fault(); pytest.skip()
def test_hangs(weights): gpu.hang()
def test_fixture(faulty): pass
def test_fixture_again(faulty): pass
def test_teardown(untidy): pass
def test_skips(): pytest.skip()

@pytest.mark.relight_timeout(60)
def test_slow(): gpu.hang(0.8)

def test_after(weights): assert weights.read() == [7]
"""


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_bad_tests_fail_alone(pytester, workers):
    pytester.makeconftest("import gpu; gpu.driver()")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("--relight", "--relight-timeout=0.4", "-rfE", *workers)
    result.assert_outcomes(passed=4, failed=4, errors=3, skipped=1)
    result.stdout.fnmatch_lines_random(
        [
            *(f"FAILED *::test_{it}*" for it in ["seen", "unseen", "skips_after_a_fault", "hangs"]),
            *(f"ERROR *::test_{it} *" for it in ["fixture", "fixture_again", "teardown"]),
            "*KernelTimeout: The GPU's kernels were killed for a timeout of 0.4 s*",
            "*Culprit: fault_illegal_address, launched from:",
        ]
    )


@pytest.mark.parametrize("arguments", ["", "-1", "'5'", "limit=5"])
def test_a_bad_marker_fails_its_own_test(pytester, arguments):
    pytester.makepyfile(
        test_a=f"""
            import pytest
            def test_before(): pass
            @pytest.mark.relight_timeout({arguments})
            def test_bad(): pass
        """,
        test_b="def test_after(): pass",
    )
    result = pytester.runpytest_subprocess("--relight")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["E *Error: *timeout*"])


def test_a_module_that_faults_as_it_loads_is_an_error(pytester):
    pytester.makepyfile(test_a="import gpu; gpu.fault()\ndef test_it(): pass")
    pytester.makepyfile(test_b="import gpu\ndef test_it(): gpu.Array([1]).read()")
    result = pytester.runpytest_subprocess("--relight", "--continue-on-collection-errors")
    result.assert_outcomes(passed=1, errors=1)


def test_the_run_stops_when_recovery_does_not_work(pytester, simulator):
    pytester.makepyfile("""
        import ctypes, gpu
        def test_one():
            gpu.bind(); gpu.make("cuMemAllocManaged", ctypes.c_size_t(8), 1); gpu.fault()
        def test_two(): pass
    """)
    result = pytester.runpytest_subprocess("--relight")
    assert "passed" not in result.parseoutcomes()
    result.stdout.fnmatch_lines(["*relight could not recover the GPU*"])


def test_a_skip_does_not_hide_a_fault_from_between_two_tests(pytester):
    pytester.makeconftest("import gpu\ndef pytest_runtest_logstart(): gpu.fault()")
    pytester.makepyfile("import pytest\n@pytest.mark.skip\ndef test_it(): pass")
    result = pytester.runpytest_subprocess("--relight")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*That was work from before this guard."])


def test_mistakes_are_usage_errors(pytester, simulator):
    pytester.makepyfile(early=f"import ctypes; ctypes.CDLL({simulator!r})")
    for options, advice in [
        (["--relight", "-p", "early"], "*relight run -- pytest --relight*"),
        (["--relight-timeout=-1"], "*invalid seconds value*"),
    ]:
        result = pytester.runpytest_subprocess(*options)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines([advice])
