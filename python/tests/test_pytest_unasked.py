"""Without its option, the plug-in leaves a run alone. CI runs these under an old pytest too."""

import sys

import pytest


def test_it_loads_neither_the_package_nor_the_driver(pytester):
    pytester.makepyfile("""
        import pathlib, sys
        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("relight")
            assert "relight" not in sys.modules
            assert "relight_dropin" not in pathlib.Path("/proc/self/maps").read_text()
    """)
    pytester.runpytest_subprocess("-W", "error").assert_outcomes(passed=1)


def test_a_project_may_have_a_module_of_the_same_name(pytester):
    pytester.makepyfile(
        relight="LAMPS = 3", test_it="import relight\ndef test_it(): assert relight.LAMPS == 3"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_program_may_import_the_package_before_it_runs_pytest(pytester):
    pytester.makepyfile("def test_it(): pass")
    program = "import relight, pytest; pytest.main(['-W', 'error'])"
    pytester.run(sys.executable, "-c", program).assert_outcomes(passed=1)


def test_the_option_works_or_names_the_version_that_it_needs(pytester):
    pytester.makepyfile("import gpu\ndef test_it(): gpu.fault()")
    result = pytester.runpytest_subprocess("--relight")
    if int(pytest.__version__.split(".")[0]) >= 8:
        result.assert_outcomes(failed=1)
    else:
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines(["*--relight needs pytest 8 or later*"])
