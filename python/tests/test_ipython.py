import notebook
import pytest


@pytest.fixture
def run():
    with notebook.opened() as run:
        assert (
            run("%load_ext relight\nimport gpu, relight\nkept = gpu.Array([7])") == notebook.Cell()
        )
        yield run
        assert run("print(kept.read())") == notebook.Cell(stdout="[7]\n")


def test_a_cell_that_faults_fails_with_a_few_plain_lines(run):
    for code, error in [
        ("gpu.fault(); gpu.synchronize()", "CudaError"),
        ("gpu.fault()", "KernelFault"),
        ("import asyncio; await asyncio.sleep(0); gpu.fault()", "KernelFault"),
    ]:
        cell = run(code)
        assert cell.error == error
        assert cell.stderr.startswith("relight: A GPU kernel made an illegal memory access")
        assert "Culprit: fault_illegal_address, launched from:" in cell.stderr
        assert f"line 1, in <module>\n    {code}\n" in cell.stderr
        assert len(cell.stderr.splitlines()) < 20


def test_other_cells_are_as_they_were(run):
    assert run("1 / 0") == notebook.Cell("ZeroDivisionError")
    assert run("1 +") == notebook.Cell("SyntaxError")
    assert run("") == run("%%capture\nkept.read()") == notebook.Cell()
    assert run("with relight.guard(): gpu.fault()") == notebook.Cell("KernelFault")


def test_the_interrupt_button_ends_a_hung_cell(run):
    press = "import threading; threading.Timer(0.2, print, ['interrupt me'], {'flush': 1}).start()"
    for wait in "gpu.synchronize()", "pass":
        cell = run(f"gpu.hang(); {press}; {wait}")
        assert cell.error == "KeyboardInterrupt"
        assert "killed for Ctrl-C" in cell.stderr
        assert run("assert gpu.hung_for() < 3.9") == notebook.Cell()


def test_it_can_be_unloaded_and_loaded_again(run):
    assert run("%unload_ext relight").error is None
    assert run("gpu.fault(); gpu.synchronize()") == notebook.Cell("CudaError")
    assert "relight has recovered" in run("%load_ext relight").stderr
