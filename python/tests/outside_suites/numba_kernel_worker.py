"""The worker for numba-cuda's tests of compiled kernels.

Each file has a recovery just before its first launch, when the kernel has been loaded and its
arguments are on the device. Compiling takes minutes, so the files take turns with a few cases each.
Whatever the time limit, the cases that run are then spread over all of them.
"""

from . import numba_cases
from .journal import Writer
from .numba_driver_worker import SHARING

CASES_IN_A_TURN = 3

# Cases of these take from seconds to a minute each, so they come after all of the others.
SLOW = (
    "cudapy.test_array_alignment",
    "cudapy.test_cache_hints",
    "cudapy.test_caching",
    "cudapy.test_transpose",
    "cudapy.test_vector_type",
    "doc_examples.test_random",
)


def work(journal, shard, shards):
    from numba.cuda import dispatcher

    runner = numba_cases.Runner(journal)
    runner.recover_within(dispatcher, "launch", lambda case: case.__module__)
    files = [it for it in numba_cases.files("cudapy", "doc_examples") if it != SHARING]
    turns = {
        case: (file in SLOW, number // CASES_IN_A_TURN)
        for file in files[shard::shards]
        for number, case in enumerate(runner.load(file))
    }
    runner.run(sorted(turns, key=turns.get))


if __name__ == "__main__":
    work(*Writer.for_worker())
