"""examples/llm_server with 8 clients: its throughput, and what bad requests cost the good ones.

It runs the same server with relight and without it, on a Llama of 1.1 billion random parameters.
One request in 20 fails an assert, makes wild stores or hangs, and each of those causes two faults
or kills. It needs the installed package, PyTorch, transformers and aiohttp.
"""

import argparse
import asyncio
import contextlib
import ctypes
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/llm_server"
CLIENTS, BAD_EVERY, TIMEOUT = 8, 20, 0.1
# The tokens that make a request bad. serving.ptx acts on the last two.
ASSERTS, STORES_WILDLY, HANGS = 999_999, 31_998, 31_999

Request = tuple[list[int], int]


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0


def add_bad_kernel(model: Any, manager: Any) -> None:
    """Runs serving.ptx after the embedding of each batch."""
    import torch

    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    text = Path(__file__).with_suffix(".ptx").read_bytes()
    assert driver.cuModuleLoadData(ctypes.byref(module), text) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"misbehave") == 0

    def launch(_: object, arguments: tuple[Any, ...], __: object) -> None:
        tokens, cache = arguments[0], manager.batch_processor.cache.value_cache[0]
        words = tokens.data_ptr(), cache.data_ptr(), cache.nbytes, model.lm_head.weight.data_ptr()
        values = [ctypes.c_uint64(word) for word in words]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        shape = tokens.numel(), 1, 1, 1024, 1, 1
        if code := driver.cuLaunchKernel(kernel, *shape, 0, stream, pointers, None):
            raise RuntimeError(f"the launch gave CUDA error {code}")

    model.get_input_embeddings().register_forward_hook(launch)


def serve(with_relight: bool, settings: dict[str, Any]) -> None:
    """The example's own `main`, with the bad kernel, and with or without its lines of relight."""
    sys.path.insert(0, str(EXAMPLE))
    import relight

    if with_relight:
        relight.enable()
    import llm
    import routes

    model = llm.load(None)
    manager = llm.manager_of(model, **settings)
    if with_relight:
        relight.torch.read_only(model)
        relight.continuous_batching.isolate(manager, TIMEOUT)
    add_bad_kernel(model, manager)
    routes.serve(manager, 0, llm.LONGEST)


@contextlib.asynccontextmanager
async def started(kind: str, settings: str) -> AsyncIterator[aiohttp.ClientSession]:
    command = sys.executable, __file__, "--serve", kind, "--settings", settings
    server = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        assert server.stdout
        line = await server.stdout.readline()
        if not line.startswith(b"listening"):
            sys.exit(f"the server {kind} relight did not start")
        async with aiohttp.ClientSession(line.split()[-1].decode()) as session:
            yield session
    finally:
        with contextlib.suppress(ProcessLookupError):
            server.kill()
        await server.wait()


async def ask(server: aiohttp.ClientSession, request: Request) -> Answer:
    answer, start = Answer(error="the answer was cut short"), time.perf_counter()
    body = {"tokens": request[0], "max_new_tokens": request[1]}
    async with server.post("/generate", json=body) as response:
        async for line in response.content:
            fields = json.loads(line)
            if "token" in fields:
                answer.tokens.append(fields["token"])
            else:
                answer.error = fields.get("error")
    answer.seconds = time.perf_counter() - start
    return answer


async def ask_all(server: aiohttp.ClientSession, requests: list[Request]) -> list[Answer]:
    answers, waiting = dict[int, Answer](), iter(enumerate(requests))

    async def client() -> None:
        for number, request in waiting:
            answers[number] = await ask(server, request)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return [answers[number] for number in range(len(requests))]


async def throughput(server: aiohttp.ClientSession, requests: list[Request]) -> float:
    start = time.perf_counter()
    answers = await ask_all(server, requests)
    return sum(len(answer.tokens) for answer in answers) / (time.perf_counter() - start)


def make_requests(count: int) -> list[Request]:
    choose = random.Random(0).randrange
    return [([choose(30_000) for _ in range(choose(8, 24))], choose(16, 32)) for _ in range(count)]


async def compare_throughput(
    ours: aiohttp.ClientSession, plain: aiohttp.ClientSession, rounds: int
) -> None:
    requests, rates = make_requests(24), {ours: list[float](), plain: list[float]()}
    for number in range(rounds):
        for server in (ours, plain) if number % 2 else (plain, ours):
            rates[server].append(await throughput(server, requests))
    # Rounds differ by several percent, with the order in which requests happen to be batched. Each
    # has the same tokens, so this mean is the rate over all of them.
    with_it, without = (statistics.harmonic_mean(rates[server]) for server in (ours, plain))
    print(f"healthy: {with_it:.0f} tokens/s, and {without:.0f} without relight: ", end="")
    print(f"{with_it / without:.3f}x", flush=True)


async def worst_delay(
    server: aiohttp.ClientSession, requests: list[Request], healthy: list[Answer]
) -> float:
    """How much longer than in a healthy run any good request takes, among bad ones."""
    mixed, bad = list(requests), range(BAD_EVERY // 2, len(requests), BAD_EVERY)
    for turn, number in enumerate(bad):
        prompt, count = requests[number]
        mixed[number] = [*prompt, (ASSERTS, STORES_WILDLY, HANGS)[turn % 3]], count
    answers = await ask_all(server, mixed)
    failed = [number for number, answer in enumerate(answers) if answer.error]
    good = [number for number in range(len(requests)) if number not in bad]
    wrong = [number for number in good if answers[number].tokens != healthy[number].tokens]
    for number in failed:
        print(
            f"request {number} failed after {answers[number].seconds:.2f} s: {answers[number].error}"
        )
    print(f"{len(good) - len(wrong)} of {len(good)} good requests got their right tokens")
    if wrong or failed != list(bad):
        sys.exit(f"the bad requests were {list(bad)}, and these got wrong tokens: {wrong}")
    return max(answers[number].seconds - healthy[number].seconds for number in good)


async def measure(options: argparse.Namespace) -> None:
    requests, settings = make_requests(options.requests), options.settings
    async with contextlib.AsyncExitStack() as old_server:
        async with contextlib.AsyncExitStack() as our_server:
            ours, plain = await asyncio.gather(
                our_server.enter_async_context(started("with", settings)),
                old_server.enter_async_context(started("without", settings)),
            )
            # The first requests make the engine capture its graphs.
            await asyncio.gather(ask_all(ours, requests[:16]), ask_all(plain, requests[:16]))
            healthy = await ask_all(plain, requests)
            await compare_throughput(ours, plain, options.rounds)
            delay = await worst_delay(ours, requests, healthy)
        print(f"a good request's worst delay: {delay:.2f} s", flush=True)
        killed_at = time.perf_counter()
    async with started("without", settings) as plain:
        await ask(plain, (requests[0][0], 1))
        restart = time.perf_counter() - killed_at
    print(f"a restart, from a kill to a first token: {restart:.1f} s, {restart / delay:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=60, help="among which bad ones are mixed")
    parser.add_argument("--rounds", type=int, default=20, help="of the healthy throughput")
    parser.add_argument("--settings", default="{}", help="for ContinuousBatchingConfig, as JSON")
    parser.add_argument("--serve", choices=("with", "without"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve == "with", json.loads(options.settings))
    else:
        asyncio.run(measure(options))


if __name__ == "__main__":
    main()
