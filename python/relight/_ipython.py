"""`%load_ext relight`: each cell runs in a guard, whose exceptions become a few plain lines."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from ._dropin import enable, library
from ._errors import Error, KernelFault, KernelTimeout
from ._guard import guard, recover

# The guard of each running cell, by IPython's record of that cell. A cell can run others.
_guards: WeakKeyDictionary[Any, guard] = WeakKeyDictionary()


def load(shell: Any) -> None:
    enable()
    shell.events.register("pre_run_cell", _before_cell)
    shell.events.register("post_run_cell", _after_cell)


def unload(shell: Any) -> None:
    shell.events.unregister("pre_run_cell", _before_cell)
    shell.events.unregister("post_run_cell", _after_cell)
    while _guards:
        _guards.popitem()[1].__exit__(None, None, None)


def _before_cell(cell: Any) -> None:
    # The cell runs whatever happens here, so after an earlier fault it still needs its guard.
    for _ in range(2):
        try:
            opened = guard(precise=True)
            opened.__enter__()
        except (KernelFault, KernelTimeout) as earlier:
            _say(f"before this cell, {earlier.report}")
        except KeyboardInterrupt:
            _recover_from_interrupt()
        except Error:
            # The cell may be the user's cure. If it is not, its end says what is wrong.
            return
        else:
            _guards[cell] = opened
            return


def _after_cell(result: Any) -> None:
    if result is None:
        return
    try:
        _end_guard(_guards.pop(result.info, None), result.error_in_exec)
    except KeyboardInterrupt as interrupt:
        _fail(result, interrupt)
    except Error as found:
        _say(str(getattr(found, "report", found)))
        _fail(result, found)
    if isinstance(result.error_in_exec, KeyboardInterrupt):
        _recover_from_interrupt()


def _end_guard(opened: guard | None, error: BaseException | None) -> None:
    if opened:
        opened.__exit__(None, error, None)
    elif not isinstance(error, KeyboardInterrupt):
        # This is the cell that loaded the extension, or one whose guard did not open.
        with guard():
            pass


def _recover_from_interrupt() -> None:
    # Work that Ctrl-C left running is not waited for.
    if library().relight_health():
        _say(str(recover()))


def _fail(result: Any, error: BaseException) -> None:
    """Marks a cell that ended well as failed, so that "Run all" stops at it."""
    if result.error_in_exec is None:
        result.error_in_exec = error
        sys.modules["IPython"].get_ipython().last_execution_succeeded = False


def _say(text: str) -> None:
    print(f"relight: {text}", file=sys.stderr)
