"""Faults to put in the middle of GPT-2. Each function's last line has the bug, if `bad` is 1."""

import functools

import torch
import triton
import triton.language as tl
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

WIDTH, FAR = 64, 1 << 36


@functools.cache
def model():
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=WIDTH, n_layer=6, n_head=4)
    return GPT2LMHeadModel(config).cuda()


def step(bug, bad):
    """A training step, with `bug` applied to the output of the third layer's MLP."""

    def hook(module, inputs, output):
        return output + 0 * bug(output, bad).float().sum()

    tokens = torch.randint(1, 256, (2, 32), device="cuda")
    with model().transformer.h[2].mlp.register_forward_hook(hook):
        loss = model()(tokens, labels=tokens).loss
    loss.backward()


def indices(bad, *shape):
    made = torch.zeros(shape, dtype=torch.long, device="cuda")
    made.view(-1)[-1:] += 1000 * bad
    return made


def embedding(hidden, bad):
    return functional.embedding(indices(bad, 2, 32), hidden[0])


def embedding_bag(hidden, bad):
    return functional.embedding_bag(indices(bad, 2, 32), hidden[0])


def gather(hidden, bad):
    return hidden.gather(2, indices(bad, 2, 32, 8))


def scatter(hidden, bad):
    return hidden.scatter(2, indices(bad, 2, 32, WIDTH), hidden)


def scatter_add(hidden, bad):
    return hidden.scatter_add(2, indices(bad, 2, 32, WIDTH), hidden)


def index(hidden, bad):
    return hidden[:, :, indices(bad, 5)]


def index_put(hidden, bad):
    return hidden.index_put((indices(bad, 2),), hidden)


def index_select(hidden, bad):
    return hidden.index_select(1, indices(bad, 4))


def index_add(hidden, bad):
    return hidden.index_add(0, indices(bad, 2), hidden)


def take(hidden, bad):
    return hidden.take(indices(bad, 7) * 1000)


def one_hot(hidden, bad):
    return functional.one_hot(indices(bad, 7), 8)


def cross_entropy(hidden, bad):
    return functional.cross_entropy(hidden[0], indices(bad, 32))


def binary_cross_entropy(hidden, bad):
    return functional.binary_cross_entropy(hidden.sigmoid() + bad, torch.ones_like(hidden))


def multinomial(hidden, bad):
    return torch.multinomial(hidden[0].softmax(-1) - bad, 1)


@triton.jit
def load_far(source, out, offset):
    lane = tl.arange(0, 64)
    tl.store(out + lane, tl.load(source + lane + offset))


@triton.jit
def store_far(out, offset):
    lane = tl.arange(0, 64)
    tl.store(out + lane + tl.where((tl.program_id(0) == 5) & (lane == 37), offset, 0), 1.0)


@triton.jit(debug=True)
def checks(limit):
    tl.device_assert(limit < 5, "the limit is too high")


def triton_load(hidden, bad):
    out = torch.empty(64, device="cuda")
    return load_far[(1,)](hidden, out, bad * FAR) and out


def triton_store(hidden, bad):
    out = torch.zeros(64, device="cuda")
    return store_far[(8,)](out, bad * FAR) and out


def triton_assert(hidden, bad):
    return checks[(1,)](3 + 4 * bad) and hidden


@functools.cache
def cupy_kernel():
    import cupy

    source = 'extern "C" __global__ void poke(char *at, long by) { *(int *)(at + by) = 0; }'
    return cupy.RawKernel(source, "poke")


def cupy_misaligned(hidden, bad):
    out = torch.zeros(64, device="cuda")
    return cupy_kernel()((1,), (1,), (out.data_ptr(), bad)) or out


@torch.compile
def looked_up(table, rows):
    return table[rows].sin()


def compiled(hidden, bad):
    return looked_up(hidden[0].detach(), indices(bad, 8))


@functools.cache
def captured():
    table, rows = torch.ones(32, WIDTH, device="cuda"), indices(0, 32, 8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = (table.cos() + 1).gather(1, rows).exp().sum()
    return graph, table, rows, out


def graph_replay(hidden, bad):
    graph, _, rows, out = captured()
    rows.copy_(indices(bad, 32, 8))
    return graph.replay() or out


def backward_kernel(hidden, bad):
    """The forward pass is right, and its indices are spoilt before the backward pass reads them."""
    rows = indices(0, 2, 32, 8)
    out = hidden.gather(2, rows)
    rows.data += 1000 * bad
    return out


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, bad):
        context.bad = bad
        return hidden * 2

    @staticmethod
    def backward(context, gradient):
        store_far[(8,)](torch.zeros(64, device="cuda"), context.bad * FAR)
        return gradient * 2, None


def own_backward(hidden, bad):
    return Doubled.apply(hidden, bad)


def hang(hidden, bad):
    # At 1 GHz or more, this ends by itself within 4 s.
    return torch.cuda._sleep(1 + bad * 4_000_000_000) or hidden


def on_a_side_stream(hidden, bad):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        out = gather(hidden.detach(), bad)
    torch.cuda.current_stream().wait_stream(side)
    return out
