"""Trains through a batch whose label is out of range, which ends an ordinary run.

    python3 train.py
    torchrun --nproc-per-node gpu train.py

It then trains without that batch, and compares the weights.
"""

import os

import relight

relight.enable()  # Before anything loads the CUDA driver.

import torch
import torch.distributed as dist
from torch import nn

import relight.torch

CLASSES = 10
BAD = 3

Batch = tuple[torch.Tensor, torch.Tensor]


def train(batches: list[Batch]) -> torch.Tensor:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, CLASSES))
    model = model.cuda()
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler()

    @relight.torch.transaction(model, optimizer, scheduler, scaler)
    def step(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(model(inputs.cuda()), labels.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    for index, (inputs, labels) in enumerate(batches):
        try:
            print(f"batch {index}: loss {step(inputs, labels):.3f}")
        except relight.KernelFault as fault:
            print(f"batch {index} is skipped: {fault}")
    return nn.utils.parameters_to_vector(model.parameters())


def main() -> None:
    rank = int(os.environ.get("RANK", "0"))
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
    torch.manual_seed(rank)
    inputs = torch.randn(6, 64, 32)
    batches = [(it, it[:, :CLASSES].argmax(1)) for it in inputs]
    if rank == 0:
        batches[BAD][1][5] = CLASSES + 1
    weights = train(batches)
    print("Again, without that batch:")
    is_same = torch.equal(weights, train(batches[:BAD] + batches[BAD + 1 :]))
    print(f"The two runs end with {'the same' if is_same else 'different'} weights.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
