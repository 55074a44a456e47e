"""Cases with several ranks: `torchrun ranks.py BACKEND CASE...`, or `ranks.py --fork N CASE...`.

Forking N ranks on gloo spares each its own import of PyTorch. Each case compares a run that has
faults with one that has none.
"""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from datetime import timedelta

import training

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.nn.parallel import DistributedDataParallel
from training import DEVICE, IS_REAL, Loop, loader, rows

import relight
import relight.torch
from relight import _recovery

# On a GPU, no collective may wait long for a lost peer.
TIMEOUT = 3 if IS_REAL else None


def ddp(model, **options):
    # Small buckets make several collectives of a backward pass.
    return DistributedDataParallel(model, bucket_cap_mb=0.004, **options)


def fsdp(model):
    mesh = dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
    for part in (*model.blocks, model):
        dist.fsdp.fully_shard(part, mesh=mesh)
    return model


def is_mine(rank):
    return dist.get_rank() == rank % dist.get_world_size()


def batches(good, bad=None):
    """`bad` maps the index of a batch to the rank on which it is bad. The others get a good one."""
    seed, bad = dist.get_rank(), bad or {}
    data = rows(good, [*bad], seed)
    for at, rank in bad.items():
        if not is_mine(rank):
            data[at * training.ROWS : (at + 1) * training.ROWS] = rows(1)
    return torch.utils.data.DataLoader(data, training.ROWS, **training.LOADING)


def fault_and_notice():
    training.fault()
    training.wait()


def bad_batches(wrap, **options):
    # The bad batches come first, so that in a new process they meet every library's first call.
    loop, bad = Loop(wrap, **options), {0: 1, 2: 0, 5: -1}
    trained = loop.train(batches(4, bad), loop.transaction(timeout=TIMEOUT))
    assert trained == Loop(wrap, **options).train(batches(4))
    for fault, rank in zip(loop.faults, bad.values(), strict=True):
        assert is_mine(rank) or f"on rank {rank % dist.get_world_size()}:" in str(fault)
        assert fault.culprit


def every_phase(wrap):
    def within_backward(rank):
        def hook(module, _, output):
            if loop.trained == len(phases) and is_mine(rank) and not hooked:
                hooked.append(output.register_hook(lambda _: fault_and_notice()))

        getattr(loop.model, "module", loop.model).blocks[0].register_forward_hook(hook)

    phases, hooked = ("backward", "start", "forward", "unscaled", "update", "end"), []
    expected = Loop(wrap).train(batches(len(phases) + 2))
    loop = Loop(wrap)
    waiting = [
        loop.once(phase, at, fault_and_notice if at % 2 else training.fault)
        for at, phase in enumerate(phases)
        if is_mine(at)
    ]
    within_backward(-1)
    assert loop.train(batches(len(phases) + 2), loop.transaction(timeout=TIMEOUT)) == expected
    assert not loop.faults and not any(waiting)


@contextlib.contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, functools.partial(value, before))
    try:
        yield
    finally:
        setattr(owner, name, before)


def during_a_recovery():
    """While rank 0 recovers, rank 1 faults in the step, and the last rank as it restores."""

    def recover(run, flags):
        if is_mine(0) and not store.check(["faulted"]):
            store.set("recovering", "")
            store.wait(["faulted"])
        return run(flags)

    def follow():
        store.wait(["recovering"])
        training.fault()
        store.set("faulted", "")

    def restore(run, copy, tensors):
        if is_mine(-1) and not restored:
            restored.append(fault_and_notice)
            fault_and_notice()
        return run(copy, tensors)

    store, restored = dist.group.WORLD.get_group_store(), []
    expected = Loop(ddp).train(batches(3))
    loop = Loop(ddp)
    if is_mine(0) or is_mine(1):
        loop.once("forward", 1, fault_and_notice if is_mine(0) else follow)
    copy = relight.torch._copy.Copy
    give_back = copy.give_back
    copy.give_back = lambda self, tensors: restore(give_back, self, tensors)
    with replaced(_recovery, "run", recover):
        assert loop.train(batches(3), loop.transaction(timeout=TIMEOUT)) == expected
    copy.give_back = give_back
    assert not loop.faults and bool(restored) == is_mine(-1)


def freed_early():
    """A rank that waits for a lost collective does not have to wait for the recovery too."""

    def recover(run, flags):
        if is_mine(1):
            store.wait(["freed"], timedelta(seconds=TIMEOUT or 60))
        return run(flags)

    def settle(run, *arguments):
        store.set("freed", "")
        return run(*arguments)

    store, expected = dist.group.WORLD.get_group_store(), Loop(ddp).train(batches(2))
    loop = Loop(ddp)
    if is_mine(1):
        loop.once("forward", 1, fault_and_notice)
    ranks = relight.torch._ranks.join()
    with replaced(_recovery, "run", recover), replaced(ranks, "settle", settle):
        assert loop.train(batches(2), loop.transaction(timeout=TIMEOUT)) == expected


def communicators():
    """Only a group that lost a collective is rebuilt, and what refers to it goes on working."""
    unused = dist.new_group()
    expected = Loop(ddp).train(batches(3))
    loop, world = Loop(ddp), dist.group.WORLD
    step, data = loop.transaction(timeout=TIMEOUT), [*batches(3)]
    if is_mine(1):
        loop.once("update", 1)
        loop.once("forward", 2, fault_and_notice)
    loop.train(data[:2], step)
    assert dist.group.WORLD is world
    loop.train(data[2:], step)
    assert dist.group.WORLD is not world and type(unused) is dist.ProcessGroup
    assert loop.digest() == expected
    for group in world, unused, dist.new_group():
        one = torch.ones(1, device=DEVICE)
        dist.all_reduce(one, group=group)
        assert one.item() == dist.get_world_size(group) and dist.get_rank(group) == dist.get_rank()


def second_try():
    """A bad batch loses collectives once. On the second try no rank begins its backward pass."""

    def rebuild(run, names, *more):
        rebuilt.append(bool(names))
        run(names, *more)

    loop, rebuilt = Loop(functools.partial(ddp, broadcast_buffers=False)), []
    with replaced(relight.torch._groups, "rebuild", rebuild):
        # A loaded machine may take longer than the pause.
        relight.torch._ranks._PAUSE_SECONDS = 60
        loop.train(batches(2, {1: 1}), loop.transaction(timeout=TIMEOUT))
    assert len(loop.faults) == 1 and rebuilt == [True, False]


def other_exception():
    def fail():
        raise KeyError("the step's own")

    data = [*batches(2)]
    expected = Loop(ddp).train(data)
    loop = Loop(ddp)
    step = loop.transaction(timeout=TIMEOUT)
    if is_mine(1):
        loop.once("forward", 0, fail)
    try:
        loop.train(data, step)
    except (KeyError, relight.Error) as error:
        assert isinstance(error, KeyError) == is_mine(1) and "the step's own" in str(error)
    assert loop.trained == 0 and loop.train(data, step) == expected


def between_steps():
    """No rank runs a step after one of them has lost other work."""
    data = [*batches(4)]
    expected = Loop(ddp).train(data)
    loop = Loop(ddp)
    step = loop.transaction(timeout=TIMEOUT)
    loop.train(data[:2], step)
    if is_mine(1):
        training.fault()
    assert loop.train(data[2:3] + data[2:], step) == expected
    assert [it.earlier for it in loop.faults] == [True]


def watchdog():
    """NCCL's watchdog would end the process a minute after it had met an error."""
    time.sleep(70)
    Loop(ddp).train(batches(1))


def hang():
    expected = Loop(ddp).train(batches(2))
    loop = Loop(ddp)
    if is_mine(1):
        loop.once("forward", 1, training.hang)
    assert loop.train(batches(2), loop.transaction(timeout=1)) == expected


def hugging_face():
    import trainers

    def run(bad):
        # The trainer deals whole batches to the ranks in turn.
        size, data = dist.get_world_size(), rows(6 * dist.get_world_size())
        for at in bad:
            data[at * size * training.ROWS : at * size * training.ROWS] = rows(size - 1, [1])
        options = {"max_steps": 3, "gradient_accumulation_steps": 2}
        trainer = trainers.hugging_face(tempfile.gettempdir(), data, **options)
        relight.transformers.skip_faults(trainer, timeout=TIMEOUT).train()
        return trainers.hugging_face_digest(trainer)

    assert run([0, 4]) == run([])


def lightning():
    import trainers

    def run(bad):
        # Ranks that share a GPU count as nodes.
        devices = min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
        options = {"strategy": "ddp", "devices": devices, "plugins": None}
        options |= {"num_nodes": dist.get_world_size() // devices}
        options |= {"accumulate_grad_batches": 2, "use_distributed_sampler": False}
        trainer = relight.lightning.skip_faults(
            trainers.lightning_trainer(**options), timeout=TIMEOUT
        )
        trainer.fit(trainers.Module(), batches(3, bad))
        return training.digest([*trainer.lightning_module.parameters()], trainer.global_step)

    assert run({0: 1, 4: 0}) == run({})


def unrecoverable():
    """All ranks stop, and torchrun starts them again."""

    def fail(run, flags):
        report = run(flags)
        raise relight.RecoveryError("this recovery is made to fail", report)

    loop = Loop(ddp)
    is_restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    if is_mine(1):
        loop.once("forward", 1, fault_and_notice)
    try:
        with contextlib.nullcontext() if is_restarted else replaced(_recovery, "run", fail):
            loop.train(batches(3), loop.transaction(timeout=TIMEOUT))
    except relight.Error as error:
        assert "made to fail" in str(error)
        say(f"rank {dist.get_rank()} stops")
        # torchrun ends the others as soon as one has exited.
        store = dist.group.WORLD.get_group_store()
        store.set(f"stopped/{dist.get_rank()}", "")
        store.wait([f"stopped/{rank}" for rank in range(dist.get_world_size())])
        raise
    assert is_restarted and loop.trained == 3


CASES = {
    "ddp": lambda: bad_batches(ddp),
    "ddp-views": lambda: bad_batches(
        functools.partial(ddp, gradient_as_bucket_view=True, find_unused_parameters=True),
        accumulate=2,
    ),
    "ddp-static": lambda: bad_batches(functools.partial(ddp, static_graph=True)),
    "fsdp": lambda: bad_batches(fsdp),
    "fsdp-accumulated": lambda: bad_batches(fsdp, accumulate=2),
    "ddp-phases": lambda: every_phase(ddp),
    "fsdp-phases": lambda: every_phase(fsdp),
    "during-a-recovery": during_a_recovery,
    "freed-early": freed_early,
    "communicators": communicators,
    "second-try": second_try,
    "other-exception": other_exception,
    "between-steps": between_steps,
    "watchdog": watchdog,
    "hang": hang,
    "hugging-face": hugging_face,
    "lightning": lightning,
    "unrecoverable": unrecoverable,
}


def say(line):
    os.write(1, f"{line}\n".encode())


def run(backend, names, **joining):
    faulthandler.enable()
    torch.set_num_threads(1)
    if IS_REAL:
        # NCCL lets ranks share a GPU only if it takes them to be on different machines.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        # Loading kernels takes long enough to keep another rank waiting.
        Loop().train(loader(2))
    if not joining:
        # The store of torchrun still has the addresses of the ranks before a restart.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        joining = {"store": store, "rank": rank, "world_size": size}
    dist.init_process_group(backend, **joining)
    for name in names:
        faulthandler.dump_traceback_later(int(os.environ.get("CASE_SECONDS", "240")), exit=True)
        began = time.perf_counter()
        CASES[name]()
        say(f"rank {dist.get_rank()} passed {name} in {time.perf_counter() - began:.1f} s")
    dist.destroy_process_group()


def forked(port, rank, size, names):
    store = dist.TCPStore("127.0.0.1", port.get(), size)
    run("gloo", names, store=store, rank=rank, world_size=size)


def fork(size, names):
    # An optimizer imports this, which takes each rank seconds.
    import torch._dynamo  # noqa: F401

    context = multiprocessing.get_context("fork")
    port = context.SimpleQueue()
    ranks = [context.Process(target=forked, args=(port, at, size, names)) for at in range(size)]
    for rank in ranks:
        rank.start()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for _ in ranks:
        port.put(store.port)
    while multiprocessing.active_children() and not any(rank.exitcode for rank in ranks):
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    if sys.argv[1] == "--fork":
        fork(int(sys.argv[2]), sys.argv[3:])
    run(sys.argv[1], sys.argv[2:])
