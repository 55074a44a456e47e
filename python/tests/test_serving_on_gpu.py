"""What only a real GPU shows of read-only weights and isolated calls. It causes about 25 faults."""

import asyncio
import contextlib
import gc
import json
import subprocess
import sys

import gpu
import pytest
from test_evaluate import EXAMPLE
from test_isolated import closed_breaker, kinds, outcomes  # noqa: F401 - the first is a fixture.

import relight
from relight import KernelFault, KernelTimeout

torch = pytest.importorskip("torch")
if gpu.is_simulated():
    pytest.skip("it needs a GPU", allow_module_level=True)
transformers = pytest.importorskip("transformers")

WORDS, BAD = 256, 999
PROMPTS = [[(7 * number + at) % WORDS for at in range(6 + number % 9)] for number in range(16)]


@pytest.fixture(autouse=True)
def frees_its_memory():
    yield
    gc.collect()


def llama(seed=0, tied=False):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        num_hidden_layers=2,
        initializer_range=0.2,
        eos_token_id=None,
        tie_word_embeddings=tied,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config).cuda().eval()


def generate(model, prompt):
    tokens = torch.tensor([prompt], device="cuda")
    mask = torch.ones_like(tokens)
    out = model.generate(tokens, attention_mask=mask, max_new_tokens=8, do_sample=False)
    return out[0, len(prompt) :].tolist()


def test_read_only_weights_keep_their_ties_and_outlast_stores():
    model = llama(tied=True)
    weight, expected = model.lm_head.weight, generate(model, PROMPTS[0])
    view, values = weight.detach().T[1:], weight.cpu()
    assert relight.torch.read_only(model) is model
    assert model.lm_head.weight is weight is model.get_input_embeddings().weight
    assert view.data_ptr() == weight.data_ptr() + 4
    for store in lambda: view.fill_(1), lambda: model.model.rotary_emb.inv_freq.fill_(1):
        with pytest.raises(KernelFault) as caught, relight.guard(precise=True):
            store()
        assert caught.value.report.whole == ("LlamaForCausalLM",)
        assert "Fill" in caught.value.culprit.kernel
        assert torch.equal(weight.cpu(), values) and generate(model, PROMPTS[0]) == expected


def test_read_only_weights_cannot_be_loaded_over_by_mistake():
    layer = relight.torch.read_only(torch.nn.Linear(8, 8).cuda(), "layer")
    values = layer.weight.cpu()
    for device in "cpu", "cuda":
        with pytest.raises(RuntimeError, match="invalid argument"), relight.guard():
            layer.load_state_dict(torch.nn.Linear(8, 8).to(device).state_dict())
        assert torch.equal(layer.weight.cpu(), values)


@pytest.mark.parametrize("assign", [False, True])
def test_read_only_is_lifted_to_load_weights(assign):
    model, newer = relight.torch.read_only(llama(), "model"), llama(seed=1)
    expected = generate(newer, PROMPTS[0])
    with relight.torch.writable(model):
        model.load_state_dict(newer.state_dict(), assign=assign)
        assert relight.recover().whole == ()
    with pytest.raises(KernelFault) as caught, relight.guard():
        model.lm_head.weight.data.fill_(1)
    assert caught.value.report.whole == ("model",) and generate(model, PROMPTS[0]) == expected


def test_read_only_takes_odd_tensors_on_any_thread():
    with torch.inference_mode():
        made_for_inference = torch.arange(5, device="cuda")
    module = torch.nn.LSTM(8, 8).cuda()
    module.register_buffer("empty", torch.empty(0, device="cuda"))
    module.register_buffer("flags", torch.ones(3, dtype=torch.bool, device="cuda"))
    module.register_buffer("halves", torch.ones(3, 1, device="cuda").bfloat16().expand(3, 2))
    module.register_buffer("inferred", made_for_inference)
    module.register_buffer("on_host", torch.ones(1))
    before = {name: it.cpu() for name, it in module.state_dict().items()}
    result = module(inputs := torch.ones(2, 8, device="cuda"))[0]
    assert outcomes(relight.torch.read_only, module) == [module]
    assert all(torch.equal(it.cpu(), before[name]) for name, it in module.state_dict().items())
    assert torch.equal(module(inputs)[0], result) and relight.recover().whole == ("LSTM",)
    pytest.raises(TypeError, relight.torch.read_only, torch.nn.Linear(1, 1)).match("no tensor on")


def test_read_only_needs_no_second_copy_and_frees_its_memory(monkeypatch):
    def in_use():
        regions = list(relight._regions._regions.values())
        return torch.cuda.memory_reserved() + sum(region.length for region in regions)

    def seal(region, plain=relight._regions.Region.seal):
        peaks.append(in_use())
        plain(region)

    torch.cuda.empty_cache()
    before, peaks = in_use(), []
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="cuda") for _ in range(64)))
    size = in_use() - before
    monkeypatch.setattr(relight._regions.Region, "seal", seal)
    relight.torch.read_only(model)
    assert max(peaks) - before < 1.1 * size
    del model
    assert in_use() <= before


@pytest.mark.parametrize("precise", [False, True], ids=["default", "precise"])
@pytest.mark.parametrize("own_streams", [False, True], ids=["one_stream", "own_streams"])
def test_threads_that_generate_fail_exactly_the_bad_requests(own_streams, precise):
    @relight.isolated(timeout=4, precise=precise)
    def serve(prompt):
        with torch.cuda.stream(torch.cuda.Stream()) if own_streams else contextlib.nullcontext():
            return generate(model, prompt)

    model = relight.torch.read_only(llama())
    prompts, expected = list(PROMPTS), [generate(model, prompt) for prompt in PROMPTS]
    for number in 5, 13:
        prompts[number], expected[number] = [1, BAD, 3], KernelFault
    assert outcomes(serve, *prompts, threads=4) == expected


def test_coroutines_and_batches_fail_exactly_the_bad_requests():
    table = torch.arange(10, device="cuda")

    @relight.isolated(timeout=1)
    async def serve(at):
        if at is None:
            return torch.cuda._sleep(6_000_000_000)
        found = table[torch.tensor([at], device="cuda")]
        await asyncio.sleep(0.001)
        return found.item()

    async def main():
        return await asyncio.gather(*map(serve, (1, BAD, 3, None, 5)), return_exceptions=True)

    assert kinds(asyncio.run(main())) == [1, KernelFault, 3, KernelTimeout, 5]
    look_up = relight.batched()(lambda batch: table[batch].tolist())
    assert kinds(look_up(torch.tensor([1, 2, BAD, 4], device="cuda"))) == [1, 2, KernelFault, 4]


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs_ahead"])
def test_the_engine_fails_exactly_the_bad_request(graphs):
    model = relight.torch.read_only(llama())
    expected = [generate(model, prompt) for prompt in PROMPTS[:4]]
    sizes = {"block_size": 8, "num_blocks": 64, "max_batch_tokens": 64}
    settings = {"use_cuda_graph": graphs, "use_async_batching": graphs, "max_requests_per_batch": 4}
    manager = model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes, **settings),
    )
    relight.continuous_batching.isolate(manager, timeout=4)
    prompts = [*PROMPTS[:3], [1, BAD, 3], PROMPTS[3]]
    names = [manager.add_request(prompt, max_new_tokens=8) for prompt in prompts[:3]]
    # The last two come once the others are decoding.
    step = manager._generation_step

    def step_and_add():
        if manager.current_batch == 3 and len(names) == 3:
            names.extend(manager.add_request(prompt, max_new_tokens=8) for prompt in prompts[3:])
        step()

    manager._generation_step = step_and_add
    manager.start()
    try:
        outputs = {it.request_id: it for it in (manager.get_result(timeout=30) for _ in prompts)}
    finally:
        manager.stop(hard_stop=True)
    assert [bool(outputs[name].error) for name in names] == [False, False, False, True, False]
    assert [outputs[name].generated_tokens for name in names] == [*expected[:3], [], expected[3]]


REFERENCE = """
import torch
scale, norm = torch.full((8,), 2.0, device="cuda"), torch.nn.BatchNorm1d(8).cuda()
def inputs(): return torch.randn(4, 8, device="cuda"), scale
def reference(x, scale): norm(x); return scale * x
"""


def test_a_candidate_cannot_spoil_the_reference(tmp_path):
    (tmp_path / "reference.py").write_text(REFERENCE)
    (tmp_path / "a.py").write_text("def run(x, scale): return scale.fill_(0) * x")
    (tmp_path / "b.py").write_text("def run(x, scale): return 2 * x")
    command = [sys.executable, EXAMPLE, tmp_path / "reference.py", tmp_path, "--json"]
    results = json.loads(subprocess.check_output(command))["results"]
    assert [it["verdict"] for it in results] == ["fault", "right"], results
