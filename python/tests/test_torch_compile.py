"""PyTorch's real tracer and Triton's real tuner, with a kernel whose launches are only noted."""

import gpu
import pytest

import relight

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def sees_triton(monkeypatch):
    # Without a GPU, PyTorch would not look for Triton's kernels.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    yield
    torch.compiler.reset()


def tuned(*faults, **options):
    @triton.jit
    def kernel(data, FAULTS: tl.constexpr):
        pass

    @torch.compiler.disable
    def launch(data, FAULTS, **options):
        data.add_(1)
        if FAULTS:
            gpu.fault()

    def benchmark(launch, quantiles):
        launch()
        return [1.0] * len(quantiles)

    kernel.run = launch
    configs = [triton.Config({"FAULTS": it}) for it in faults]
    options |= {"restore_value": ["data"], "do_bench": benchmark}
    return relight.triton.autotune(configs, [], **options)(kernel)


def compiled(tuner, graphs, **options):
    def step(data):
        tuner[(1,)](data)
        return data * 2

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    return torch.compile(step, backend=backend, **options)


def test_a_whole_graph_takes_the_kernel_in():
    tuner, graphs = tuned(0, 0), []
    assert compiled(tuner, graphs, fullgraph=True)(torch.ones(1)).item() == 4
    assert ["triton_kernel_wrapper_mutation" in it for it in graphs] == [True]
    # Inductor reads this, in order to restore the arguments as it tunes.
    assert tuner.restore_value == ["data"]


def test_a_graph_that_may_be_broken_leaves_the_tuning_to_relight():
    tuner, graphs = tuned(1, 0), []
    assert compiled(tuner, graphs)(torch.ones(1)).item() == 4
    assert [it.config["FAULTS"] for it in tuner.skipped] == [1]
    assert not any("triton_kernel_wrapper_mutation" in it for it in graphs)


@pytest.mark.parametrize("hook", ["pre_hook", "post_hook"])
def test_the_users_own_hook_is_still_refused_and_not_dropped(hook):
    step = compiled(tuned(0, 0, **{hook: lambda *_, **__: None}), [], fullgraph=True)
    with pytest.raises(RuntimeError, match="pre_hook and post_hook are not supported"):
        step(torch.ones(1))


def test_wrap_triton_takes_the_kernel():
    tuner, data = tuned(1, 0), torch.ones(1)
    torch.library.wrap_triton(tuner)[(1,)](data)
    assert (data.item(), len(tuner.skipped)) == (2, 1)


def test_so_does_an_operator_within_a_graph_that_may_be_broken():
    tuner = tuned(0, 0)

    @torch.library.triton_op("relight_tests::add_one", mutates_args=())
    def add_one(data: torch.Tensor) -> torch.Tensor:
        result = data.clone()
        torch.library.wrap_triton(tuner)[(1,)](result)
        return result

    assert torch.compile(lambda it: add_one(it) * 2, backend="eager")(torch.ones(1)).item() == 4
