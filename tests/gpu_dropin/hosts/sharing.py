"""A tensor goes to a child through torch.multiprocessing, and each side faults while it is shared."""

import contextlib

import common
import torch
from torch import multiprocessing


def fault_and_recover():
    with contextlib.suppress(RuntimeError):
        torch.ones(4, device="cuda")[torch.tensor([5000], device="cuda")].cpu()
    common.recover()


def child(requests, answers):
    tensor = requests.get()
    for request in iter(requests.get, "end"):
        if request == "fault":
            fault_and_recover()
        answers.put(tensor.add_(1).sum().item())


def main():
    context = multiprocessing.get_context("spawn")
    requests, answers = context.Queue(), context.Queue()
    process = context.Process(target=child, args=(requests, answers), daemon=True)
    process.start()
    tensor = torch.ones(8, device="cuda")
    requests.put(tensor)

    def ask(request):
        requests.put(request)
        return answers.get(timeout=60)

    assert ask("add") == tensor.sum().item() == 16
    assert ask("fault") == tensor.sum().item() == 24
    fault_and_recover()
    assert ask("add") == tensor.sum().item() == 32
    requests.put("end")
    process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    main()
