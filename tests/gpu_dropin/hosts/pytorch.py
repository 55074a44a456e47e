"""PyTorch under the drop-in. The argument names the test."""

import os
import sys
import tempfile
import threading
import time

import common  # First: one test has it load the drop-in, which must come before PyTorch.
import torch


def recover_from(work, code):
    try:
        work()
        torch.cuda.synchronize()
    except RuntimeError:
        report = common.recover()
        assert report["fault"]["code"] == code, report
        return report
    raise AssertionError("the fault went unnoticed")


def bad_index():
    return torch.ones(4, device="cuda")[torch.tensor([5000], device="cuda")]


def notebook():
    import workload

    def index():
        names = common.suspects(recover_from(workload.bad_index, 710))
        assert any("at::native::" in name for name in names), names

    def wild():
        assert common.suspects(recover_from(workload.wild_store, 700))[-1] == "scale"

    def hang():
        assert common.driver.relight_set_deadline_ms(300) == 0
        report = recover_from(lambda: torch.cuda._sleep(4_000_000_000), 702)
        assert "spin_kernel" in common.suspects(report)[-1]
        assert common.driver.relight_set_deadline_ms(0) == 0

    common.assert_same_after([index, wild, hang], workload.STEPS)


def graphs():
    single = torch.randn(1024, 1024, device="cuda")
    half = single.bfloat16()

    def captured(work):
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = work()

        def replay():
            out.zero_()
            graph.replay()
            return out.cpu().numpy()

        return replay

    compiled = torch.compile(lambda x: (x.sin() * x).cumsum(1))
    steps = {
        "compiled": lambda: compiled(single).cpu().numpy(),
        "softmax": captured(lambda: single.softmax(-1).clone().sum(0)),
        "sgemm": captured(lambda: single @ single),
        "bf16": captured(lambda: (half @ half).float()),
    }
    common.assert_same_after([common.fault] * 2, steps)


def training():
    import transformers

    def losses(bad_step):
        torch.manual_seed(0)
        with torch.device("cuda"):
            config = transformers.GPT2Config(attn_implementation="eager")
            model = transformers.GPT2LMHeadModel(config)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for step, batch in enumerate(torch.randint(config.vocab_size, (6, 4, 256)).cuda()):
            if step == bad_step:
                random_state = torch.cuda.get_rng_state()
                recover_from(lambda tokens=batch + config.vocab_size: model(tokens), 710)
                torch.cuda.set_rng_state(random_state)
            optimizer.zero_grad()
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(bad_step=None)) == list(losses(bad_step=3))


def loaders():
    """Workers are forked after CUDA has started, and a thread pins each batch."""
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(160, 4096), torch.randn(160, 8))

    def losses(with_faults):
        torch.manual_seed(1)
        model = torch.nn.Linear(4096, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        loader = torch.utils.data.DataLoader(
            data, 16, num_workers=2, pin_memory=True, multiprocessing_context="fork"
        )
        for _ in range(2):
            for inputs, targets in loader:
                if with_faults:
                    recover_from(bad_index, 710)
                optimizer.zero_grad()
                outputs = model(inputs.cuda(non_blocking=True))
                loss = (outputs - targets.cuda(non_blocking=True)).square().mean()
                loss.backward()
                optimizer.step()
                yield loss.item()

    expected = list(losses(with_faults=False))
    assert len(expected) == 20
    assert list(losses(with_faults=True)) == expected


def threads():
    """Four threads are idle and four wait for a kernel, while this one kills it or it faults."""
    rounds, meeting, errors = 20, threading.Barrier(9, timeout=60), []
    spinning = torch.cuda.Event()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1024, device="cuda")
            for turn in range(1, rounds + 1):
                assert tensor.add_(number).sum().item() == 1024 * number * turn
                meeting.wait()
                meeting.wait()
                if number % 2:
                    try:
                        spinning.synchronize()
                    except RuntimeError:
                        errors.append(number)
                meeting.wait()
            assert tensor.sum().item() == 1024 * number * rounds
        errors.append("done")

    workers = [threading.Thread(target=work, args=[number]) for number in range(8)]
    index = torch.tensor([5000], device="cuda")
    table = torch.ones(4, device="cuda")
    table[index * 0]
    for worker in workers:
        worker.start()
    for turn in range(rounds):
        meeting.wait()
        torch.cuda._sleep(2_000_000_000 if turn % 2 else 400_000_000)
        if turn % 2 == 0:
            table[index]
        spinning.record()
        meeting.wait()
        time.sleep(0.05)
        if turn % 2:
            assert common.driver.relight_kill() == 0
        assert common.recover()["fault"]["code"] == (702 if turn % 2 else 710)
        meeting.wait()
    for worker in workers:
        worker.join()
    assert (len(errors), errors.count("done")) == (4 * rounds + 8, 8), errors


def profiler():
    tensor = torch.ones(1024, device="cuda")

    def kernels():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            tensor.add_(1)
            torch.cuda.synchronize()
        return sum("at::native::" in event.name for event in profile.events())

    assert kernels() == 1
    recover_from(bad_index, 710)
    assert tensor.sum().item() == 2048
    with tempfile.TemporaryFile() as said:
        usual = os.dup(2)
        os.dup2(said.fileno(), 2)
        found = kernels()
        os.dup2(usual, 2)
        said.seek(0)
        assert (found, said.read().count(b"will show no kernels")) == (0, 1)
    assert tensor.sum().item() == 3072


def soak():
    matrix = torch.randn(512, 512, device="cuda")
    expected = (matrix @ matrix).cpu()

    def cycle(times):
        for _ in range(times):
            common.recover(common.FORCE)
            assert torch.equal((matrix @ matrix).cpu(), expected)
        return common.footprint() | {"device": torch.cuda.mem_get_info()[0]}

    tenth, last = cycle(10), cycle(190)
    growth = {name: last[name] - tenth[name] for name in last}
    common.figure(f"from the tenth forced recovery to the 200th: {growth}")
    assert growth.pop("resident_kib") < 32 << 10
    assert not any(growth.values())


globals()[sys.argv[1]]()
