"""The worker for PyTorch's operator catalogue.

It takes the cases in groups. It makes a group's samples and runs them, which loads the kernels and
makes the libraries' handles and plans. Then comes the recovery. Only after it are those results
read, and the same samples run again. Every variant takes the same steps, so that even memory which
an operator leaves unwritten holds the same bytes.
"""

import hashlib
import warnings

import torch
from torch.utils._pytree import tree_leaves

from . import catalogue
from .journal import PASSED, Result, Writer

GROUP = 80


def work(journal, shard, shards, device):
    # This also fills new tensors, and warns of each operator that has no deterministic form.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_warn_always(True)
    warnings.simplefilter("ignore")
    cases = list(catalogue.cases(device, also=[torch.bfloat16]))
    journal.plan([case.name for group in _groups(cases)[shard::shards] for case in group])
    for group in _groups(cases)[shard::shards]:
        firsts = []
        for case in group:
            journal.begin(case.name)
            firsts.append(_first_run(case))
        journal.begin(f"the recovery after {group[-1].name}")
        journal.recover()
        for case, (first, is_nondeterministic) in zip(group, firsts, strict=True):
            journal.begin(f"the second run of {case.name}")
            result = Result(PASSED, is_nondeterministic=is_nondeterministic)
            # bfloat16 has eight bits of precision.
            result.tolerance = 2e-2 if case.dtype == torch.bfloat16 else 1e-3
            _add(result, "first", first)
            _add(result, "second", _run(case)[0])
            journal.result(case.name, result if first else Result("skipped: it has no samples"))
            case.samples = []
    journal.finish()


def _groups(cases):
    return [cases[start : start + GROUP] for start in range(0, len(cases), GROUP)]


def _first_run(case):
    try:
        case.make_samples()
    except Exception as error:  # noqa: BLE001 - it is the outcome.
        return [error], False
    return _run(case)


def _run(case):
    """Returns the results, and whether PyTorch says that they vary."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = case.run()
    # A fault ends the worker here, in the step that caused it.
    torch.get_device_module(case.device).synchronize()
    return results, any("deterministic" in str(it.message) for it in caught)


def _add(result, run, outputs):
    """Adds one run's outputs to the result of its case."""
    digest = hashlib.sha256()
    for number, output in enumerate(outputs):
        if isinstance(output, Exception):
            earlier = "failed:" if result.outcome == PASSED else f"{result.outcome},"
            result.outcome = f"{earlier} {type(output).__name__} in {run} run of sample {number}"
            result.detail = str(output)[:500]
            continue
        for leaf in tree_leaves(output):
            if isinstance(leaf, torch.Tensor):
                values = leaf.detach().cpu().to_dense().resolve_conj().resolve_neg()
                values = values.clone(memory_format=torch.contiguous_format).view(-1)
                digest.update(f"{leaf.dtype} {leaf.shape} {leaf.layout}".encode())
                digest.update(values.view(torch.uint8).numpy())
                sizes = values.to(torch.complex128).abs().nan_to_num(nan=0, posinf=0)
                result.magnitudes.append(sizes.sum().item())
            else:
                digest.update(repr(leaf).encode())
    result.digests.append(digest.hexdigest()[:12])


if __name__ == "__main__":
    work(*Writer.for_worker(), "cuda")
