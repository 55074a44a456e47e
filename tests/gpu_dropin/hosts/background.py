"""PyTorch with its own threads and process groups, at their defaults. The argument names the test."""

import collections
import ctypes
import sys
import tempfile
import threading
import time

import common
import torch
import torch.distributed as dist

CLASSES = 100


def lookup():
    """A kernel that asserts on a bad index."""
    table = torch.nn.Embedding(CLASSES, 8).cuda()
    table(torch.tensor([1], device="cuda"))
    return table


def await_fault():
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return
    raise AssertionError("there was no fault")


def allocators():
    """Both allocators record events as they free, and ask about them later on any thread."""
    table, side = lookup(), torch.cuda.Stream()
    for _ in range(3):
        pinned = torch.tensor([CLASSES]).pin_memory()
        shared = torch.ones(1 << 20, device="cuda")
        shared.record_stream(side)
        with torch.cuda.stream(side):
            table(pinned.to("cuda", non_blocking=True))
        await_fault()
        del pinned, shared
        fresh = torch.ones(1 << 22).pin_memory()
        common.recover()
        results = []

        def use(fresh=fresh, results=results):
            results.append(torch.ones(1 << 20, device="cuda").sum().item())
            results.append(torch.ones(1).pin_memory().is_pinned() and fresh.is_pinned())
            torch.cuda.empty_cache()

        thread = threading.Thread(target=use)
        thread.start()
        thread.join()
        assert results == [1 << 20, True], results
        assert fresh.cuda(non_blocking=True).sum().item() == 1 << 22


def train(backend, faults):
    """Each third batch is bad. The weights must be those of a run over the good ones alone."""
    folder = tempfile.TemporaryDirectory()
    dist.init_process_group(backend, f"file://{folder.name}/store", rank=0, world_size=1)
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randint(CLASSES, (64 + at,), generator=generator) for at in range(3 * faults)]
    good = [batch for at, batch in enumerate(batches) if at % 3 != 1]
    for batch in batches[1::3]:
        batch[3] = CLASSES + 5

    def run(data):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Linear(64, CLASSES)).cuda()
        optimizer, recoveries = torch.optim.SGD(net.parameters(), 0.01), 0
        for batch in torch.utils.data.DataLoader(data, None, num_workers=2, pin_memory=True):
            try:
                labels = batch.to("cuda", non_blocking=True)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(net(labels[:, None] / CLASSES), labels).backward()
                for parameter in net.parameters():
                    dist.all_reduce(parameter.grad)
                torch.cuda.synchronize()
            except RuntimeError:
                # The background threads get some turns with a driver that has a fault.
                time.sleep(0.15)
                common.recover()
                recoveries += 1
                continue
            optimizer.step()
            torch.cuda.synchronize()
        return recoveries, torch.cat([it.detach().flatten() for it in net.parameters()]).cpu()

    (none, expected), (recoveries, weights) = run(good), run(batches)
    assert (none, recoveries) == (0, faults)
    assert torch.equal(weights, expected)
    dist.destroy_process_group()
    common.figure(f"{recoveries} faults beside {backend}")


def nccl():
    train("nccl", 30)


def gloo():
    train("gloo", 3)


def threads(recoveries="500"):
    """Sixteen threads of PyTorch, cuBLAS and runtime calls get right values, whatever is restarted."""
    torch.zeros(1, device="cuda")
    with open("/proc/self/maps") as maps:
        runtime = ctypes.CDLL(next(line.split()[-1] for line in maps if "libcudart" in line))
    is_over, tally = threading.Event(), [collections.Counter() for _ in range(16)]

    def multiply(value, size):
        with torch.cuda.stream(torch.cuda.Stream()):
            matrix = torch.full((size, size), float(value)).pin_memory().cuda(non_blocking=True)
            return bool(((matrix @ matrix).cpu() == value * value * size).all())

    def differentiate(value, size):
        leaf = torch.full((size,), float(value), device="cuda", requires_grad=True)
        (leaf * leaf).sum().backward()
        return leaf.grad.tolist() == [2 * value] * size

    def fill(value, size):
        memory, got, size = ctypes.c_void_p(), (ctypes.c_ubyte * size)(), ctypes.c_size_t(size)
        codes = [runtime.cudaMalloc(ctypes.byref(memory), size)]
        codes += [runtime.cudaMemset(memory, value, size), runtime.cudaMemcpy(got, memory, size, 2)]
        if any([*codes, runtime.cudaFree(memory), runtime.cudaGetLastError()]):
            raise RuntimeError(codes)
        return set(got) == {value}

    def work(number):
        job, turn = [multiply, multiply, differentiate, fill][number % 4], 0
        while not is_over.wait(0.001):
            turn += 1
            try:
                tally[number][job(1 + (turn + number) % 7, 64 + 8 * (turn % 20))] += 1
            except RuntimeError:
                tally[number]["errors"] += 1

    def await_progress():
        before = [counts[True] for counts in tally]
        while any(counts[True] == was for counts, was in zip(tally, before, strict=True)):
            time.sleep(0.002)

    pool = [threading.Thread(target=work, args=(at,), daemon=True) for at in range(len(tally))]
    for thread in pool:
        thread.start()
    for _ in range(int(recoveries)):
        await_progress()
        common.recover(common.FORCE)
    await_progress()
    is_over.set()
    for thread in pool:
        thread.join()
    total = sum(tally, collections.Counter())
    common.figure(f"{recoveries} recoveries: {total[True]} right values, {total['errors']} errors")
    assert total[False] == 0


globals()[sys.argv[1]](*sys.argv[2:])
