"""The cases of PyTorch's operator catalogue, OpInfo. benches/dropin.py runs them too."""

import itertools
import math

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.testing._internal.opinfo.core import DecorateInfo

# A few operators have thousands of samples, and most begin with scalars and empty tensors. So a
# case takes some that are spread over the first ones.
SAMPLES, AMONG_FIRST = 8, 40


class Case:
    """One operator with one type."""

    def __init__(self, operator, dtype, device):
        self.operator, self.dtype, self.device = operator, dtype, device
        self.name = f"{operator.full_name}/{str(dtype).removeprefix('torch.')}"
        self.samples = []

    def make_samples(self):
        set_rng_seed(0)
        made = self.operator.sample_inputs(self.device, self.dtype, set_seed=False)
        first = list(itertools.islice(made, AMONG_FIRST))
        self.samples = first[:: max(1, math.ceil(len(first) / SAMPLES))]

    def run(self):
        """Returns each sample's result, or what it raised. It does not wait for the GPU."""
        results = []
        for sample in self.samples:
            try:
                results.append(self.operator(sample.input, *sample.args, **sample.kwargs))
            except Exception as error:  # noqa: BLE001 - it is the outcome.
                results.append(error)
        return results


def cases(device, also=()):
    """Each operator with float32, or else its first type, and with those of `also` that it has."""
    for operator in op_db:
        dtypes = sorted(operator.supported_dtypes(device), key=str)
        usual = [torch.float32] if torch.float32 in dtypes else dtypes[:1]
        for dtype in dict.fromkeys([*usual, *(it for it in also if it in dtypes)]):
            if not _is_set_aside(operator, dtype, device):
                yield Case(operator, dtype, device)


def _is_set_aside(operator, dtype, device):
    """Whether PyTorch marks this case for all of its own tests, as it does one that crashes."""
    return any(
        isinstance(it, DecorateInfo)
        and it.is_active(None, None, device, dtype, {})
        and any(getattr(mark, "__qualname__", "").startswith("skip.") for mark in it.decorators)
        for it in operator.decorators
    )
