"""The worker for numba-cuda's tests of its use of the driver: memory, streams, modules and IPC.

Each class has a recovery in the midst of its first launch, of its first read, and of its first
export of an IPC handle. The case then goes on with the module and the memory that it had before.
"""

from . import numba_cases
from .journal import Writer

FOLDER, SHARING = "cudadrv", "cudapy.test_ipc"
# It resets the primary context, which ends what the other files have made as they were imported.
LAST = "cudadrv.test_reset_device"


def work(journal, shard, shards):
    from numba.cuda import dispatcher
    from numba.cuda.cudadrv import driver
    from numba.cuda.tests.cudapy import test_ipc

    # These wait 4 s for a new process, which is too short while all of the workers are starting.
    test_ipc.FUTURE_TIMEOUT = 30
    runner = numba_cases.Runner(journal)
    runner.recover_within(dispatcher, "launch", type)
    runner.recover_within(driver, "device_to_host", type)
    runner.recover_within(driver.Context, "get_ipc_handle", type, after=True)
    files = sorted([SHARING, *numba_cases.files(FOLDER)], key=lambda it: it == LAST)
    runner.run([case for file in files[shard::shards] for case in runner.load(file)])


if __name__ == "__main__":
    work(*Writer.for_worker())
