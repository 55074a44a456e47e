"""A small model and its data, for tests of training.

On a GPU a bad label trips PyTorch's own assert. The simulator cannot run PyTorch's kernels, so
there the model is on the CPU, and a bad label faults the simulated GPU and spoils the gradients.
"""

import hashlib
import os

import gpu

import relight

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
relight.enable()

import torch
from torch import nn

DEVICE = "cpu" if "RELIGHT_DRIVER" in os.environ else "cuda"
IS_REAL = DEVICE == "cuda"
WORDS = 61
ROWS = 4
# A simulated GPU has no pinned memory for PyTorch, and workers only slow the tests there.
LOADING = {"num_workers": 2, "pin_memory": True} if IS_REAL else {}


def fault():
    """Queues a kernel that faults, and does not wait for it."""
    if IS_REAL:
        torch._assert_async(torch.zeros((), device=DEVICE))
    else:
        gpu.fault()


def hang():
    if IS_REAL:
        torch.cuda._sleep(4_000_000_000)
    else:
        gpu.hang()


def wait():
    """Raises if there is a fault, as a framework's next call would."""
    if IS_REAL:
        torch.cuda.synchronize()
    else:
        gpu.synchronize()


class Model(nn.Module):
    """It has buffers, dropout and a weight that two layers share."""

    def __init__(self, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, 32)
        self.blocks = nn.Sequential(
            nn.Sequential(nn.Linear(32, 48), nn.BatchNorm1d(48), nn.GELU(), nn.Dropout(0.2)),
            nn.Sequential(nn.Linear(48, 32), nn.GELU()),
        )
        self.head = nn.Linear(32, WORDS)
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.blocks(self.embed(input_ids).flatten(0, 1))).float() / 8
        if not IS_REAL and labels.max() >= WORDS:
            fault()
            logits, labels = logits * torch.nan, labels % WORDS
        return {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


def rows(good, bad=(), seed=0):
    """The rows of `good` batches, with a bad batch put in at each index of `bad`."""
    generator = torch.Generator().manual_seed(seed)
    batches = [*torch.randint(WORDS, (good, ROWS, 2, 8), generator=generator)]
    for at in sorted(bad):
        batches.insert(at, torch.ones(ROWS, 2, 8, dtype=torch.long))
        batches[at][1, 1, 3] = WORDS + 5
    return [{"input_ids": row[0], "labels": row[1]} for batch in batches for row in batch]


def loader(good, bad=(), seed=0):
    return torch.utils.data.DataLoader(rows(good, bad, seed), ROWS, **LOADING)


def to_device(batch):
    return {name: it.to(DEVICE, non_blocking=True) for name, it in batch.items()}


def digest(*values):
    """Of all tensors, numbers and states within `values`, bit for bit."""
    sha = hashlib.sha256()

    def add(value):
        if hasattr(value, "state_dict"):
            add(value.state_dict())
        elif isinstance(value, dict):
            add(list(value.items()))
        elif isinstance(value, list | tuple):
            for each in value:
                add(each)
        elif isinstance(value, torch.Tensor):
            local = value.to_local() if hasattr(value, "to_local") else value
            local = local.detach().to_dense().cpu().contiguous().flatten()
            assert local.isfinite().all()
            sha.update(local.view(torch.uint8).numpy().tobytes())
        else:
            sha.update(repr(value).encode())

    add(values)
    return sha.hexdigest()[:16]


def random_state():
    return torch.get_rng_state(), torch.cuda.get_rng_state() if IS_REAL else None


class Loop:
    """A plain loop with loss scaling. `at` is called with the name of each phase of a step."""

    def __init__(self, wrap=None, accumulate=1, **adam):
        self.model = Model().to(DEVICE)
        self.model = wrap(self.model) if wrap else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, **adam)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=256, growth_interval=3)
        self.parts = self.model, self.optimizer, self.scheduler, self.scaler
        self.accumulate, self.trained, self.faults = accumulate, 0, []
        self.at = lambda phase: None

    def step(self, batch):
        self.at("start")
        if self.trained % self.accumulate == 0:
            self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=IS_REAL):
            loss = self.model(**to_device(batch))["loss"]
        self.at("forward")
        self.scaler.scale(loss).backward()
        self.at("backward")
        if (self.trained + 1) % self.accumulate == 0:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.at("unscaled")
            self.scaler.step(self.optimizer)
            self.at("update")
            self.scaler.update()
            self.scheduler.step()
        self.at("end")
        return loss.detach()

    def train(self, batches, step=None):
        for batch in batches:
            try:
                (step or self.step)(batch)
                self.trained += 1
            except (relight.KernelFault, relight.KernelTimeout) as error:
                self.faults.append(error)
        return self.digest()

    def transaction(self, **options):
        return relight.torch.transaction(*self.parts, **options)(self.step)

    def digest(self):
        gradients = [it.grad for it in self.model.parameters()]
        return digest(self.parts, gradients, random_state())

    def once(self, phase, trained, action=fault):
        """Does `action` the first time that the step after `trained` others comes to `phase`."""
        before, left = self.at, [action]

        def at(now):
            before(now)
            if left and (now, self.trained) == (phase, trained):
                left.pop()()

        self.at = at
        return left
