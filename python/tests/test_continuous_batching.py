"""transformers' engine and the example server, with tensors on the CPU and faults on the driver."""

import asyncio
import json
import sys
from pathlib import Path

import gpu
import pytest
from test_isolated import closed_breaker, elsewhere  # noqa: F401 - the first is a fixture.

import relight

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/llm_server"
FAULTS, HANGS, NEW = 98, 99, 8
PROMPTS = [[7, 7, 7, 7, 7, *range(number, 2 * number + 2)] for number in range(5)]


class Served:
    """`before_step` is given each batch's tokens and positions."""

    def __init__(self, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=100, num_hidden_layers=1, initializer_range=0.5, eos_token_id=None, **sizes
        )
        self.model = transformers.LlamaForCausalLM(config).eval()
        self.model.lm_head.weight.data[FAULTS:] = 0
        self.expected = [self.plainly(prompt) for prompt in PROMPTS]
        self.before_step = self.misbehave
        self.model.register_forward_pre_hook(self.hook, with_kwargs=True)
        settings = {"block_size": 4, "num_blocks": 64, "max_batch_tokens": 32} | settings
        self.manager = self.model.init_continuous_batching(
            transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(**settings),
        )
        relight.continuous_batching.isolate(self.manager, timeout=0.3)

    def plainly(self, prompt):
        tokens = list(prompt)
        for _ in range(NEW):
            tokens.append(self.model(torch.tensor([tokens])).logits[0, -1].argmax().item())
        return tokens[len(prompt) :]

    def hook(self, _, arguments, keywords):
        gpu.bind()
        self.before_step(keywords["input_ids"][0].tolist(), keywords["position_ids"][0].tolist())
        gpu.synchronize()

    def misbehave(self, tokens, positions):
        if FAULTS in tokens:
            self.store_wildly()
        elif HANGS in tokens:
            gpu.hang()

    def store_wildly(self):
        self.manager.batch_processor.cache.value_cache[0].fill_(torch.nan)
        gpu.fault()

    def run(self, prompts):
        """Each request's tokens, and its error. It checks that each token is sent once, in order."""
        names = [self.manager.add_request(it, max_new_tokens=NEW, streaming=True) for it in prompts]
        tokens, errors = {name: [] for name in names}, {}
        self.manager.start()
        try:
            while len(errors) < len(names):
                output = self.manager.get_result(timeout=60)
                news = output.generated_tokens if output.error else output.generated_tokens[:-1]
                assert news == tokens[output.request_id] and output.request_id not in errors
                tokens[output.request_id] = output.generated_tokens
                if output.is_finished():
                    errors[output.request_id] = output.error
            assert self.manager.is_running()
        finally:
            self.manager.stop(hard_stop=True, keep_for_next_session=True)
        return [tokens[name] for name in names], [errors[name] for name in names]


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_blocks": 12}, {"scheduler_type": "prefill_first", "max_batch_tokens": 6}],
    ids=["roomy", "full cache", "split prompts"],
)
def test_exactly_the_bad_requests_fail(settings):
    served = Served(**settings)
    tokens, errors = served.run([*PROMPTS[:2], [1, FAULTS], *PROMPTS[2:], [HANGS, 1]])
    assert tokens == [*served.expected[:2], [], *served.expected[2:], []]
    assert [bool(it) for it in errors] == [False, False, True, False, False, False, True]
    assert "fault_illegal_address" in errors[2] and "timeout of 0.3 s" in errors[-1]


def test_a_request_that_goes_wrong_as_it_decodes_keeps_its_earlier_tokens():
    served, last = Served(), len(PROMPTS[-1]) + NEW - 2
    served.before_step = lambda _, positions: last in positions and served.store_wildly()
    tokens, errors = served.run(PROMPTS)
    assert tokens == [*served.expected[:-1], served.expected[-1][:-1]]
    assert [bool(it) for it in errors] == [False] * 4 + [True]


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_fault_that_no_request_repeats_fails_none(is_elsewhere):
    def before_step(*_):
        steps.append(None)
        if len(steps) == 4:
            elsewhere(served.store_wildly) if is_elsewhere else served.store_wildly()

    served, steps = Served(), []
    served.before_step = before_step
    assert served.run(PROMPTS) == (served.expected, [None] * 5)


@pytest.mark.parametrize("later", [1, 2, 12])
def test_an_error_that_a_library_repeats_after_the_recovery_fails_none(later):
    def before_step(*_):
        steps.append(None)
        if len(steps) == 4:
            served.store_wildly()
        elif len(steps) == 4 + later:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART")

    served, steps = Served(), []
    served.before_step = before_step
    assert served.run(PROMPTS) == (served.expected, [None] * 5)


def test_what_is_no_manager_is_refused():
    pytest.raises(TypeError, relight.continuous_batching.isolate, object()).match("init_continuous")


def test_the_server_streams_fails_and_reports_its_health(monkeypatch):
    test_utils = pytest.importorskip("aiohttp.test_utils")
    monkeypatch.setattr(sys, "path", [str(EXAMPLE), *sys.path])
    import routes

    async def ask(client, body):
        response = await client.post("/generate", data=json.dumps(body))
        return response.status, [json.loads(line) async for line in response.content]

    async def main():
        application = routes.Routes(served.manager, 64).application()
        async with test_utils.TestClient(test_utils.TestServer(application)) as client:
            bodies = [{"tokens": it, "max_new_tokens": NEW} for it in (PROMPTS[0], [FAULTS])]
            good, bad = await asyncio.gather(*(ask(client, body) for body in bodies))
            assert good == (200, [*({"token": it} for it in served.expected[0]), {"done": True}])
            assert bad[0] == 500 and list(bad[1][0]) == ["error"]
            assert (await client.get("/health")).status == 200
            for body in [], {"tokens": []}, {"tokens": [1 << 31]}, {"tokens": [1] * 64}:
                assert (await ask(client, body))[0] == 400

            relight.set_breaker(faults=1, cool_down=1000)
            assert [(await ask(client, body))[0] for body in reversed(bodies)] == [500, 503]
            health = await client.get("/health")
            assert (health.status, (await health.json())["state"]) == (503, "unavailable")

    served = Served()
    served.manager.start()
    try:
        asyncio.run(main())
    finally:
        served.manager.stop(hard_stop=True)
