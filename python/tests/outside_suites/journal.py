"""What a worker has done, as lines of JSON, which are there even if it crashes or is stopped."""

import ctypes
import faulthandler
import json
import signal
import sys
import time
from dataclasses import asdict, dataclass, field

import relight

PLAIN, PLAIN_AGAIN, UNDER_RELIGHT, RECOVERED = "plain", "plain-again", "relight", "recovered"
WITH_DROP_IN = UNDER_RELIGHT, RECOVERED

PASSED = "passed"
EXIT = "its exit"


@dataclass
class Result:
    outcome: str
    detail: str = ""
    """For the reader of a difference. It is not compared."""
    digests: list[str] = field(default_factory=list)
    """Of the bits that the case computed, each time that it ran."""
    magnitudes: list[float] = field(default_factory=list)
    """One for each of those tensors, to compare where the bits vary."""
    tolerance: float = 0
    """How far the magnitudes may then be apart, as a share of their size."""
    is_nondeterministic: bool = False
    """Whether the suite itself says that the bits vary."""


class Writer:
    def __init__(self, variant, path):
        faulthandler.enable()
        # The output of a worker that is stopped shows where it was.
        faulthandler.register(signal.SIGTERM, chain=True)
        self.variant, self.path = variant, path

    @classmethod
    def for_worker(cls):
        """Takes a worker's arguments, and returns its writer, its shard and the number of shards."""
        variant, path, shard, shards = sys.argv[1:]
        writer = cls(variant, path)
        if hasattr(ctypes.CDLL("libcuda.so.1"), "relight_recover") != (variant in WITH_DROP_IN):
            sys.exit(f"{variant} has the wrong driver; start pytest without `relight run`")
        return writer, int(shard), int(shards)

    def plan(self, names):
        self._write(plan=names)

    def begin(self, step):
        self._write(begin=step, time=time.time())

    def result(self, name, result):
        self._write(case=name, result=asdict(result))

    def finish(self):
        self.begin(EXIT)

    def recover(self):
        """Forces a recovery, if this is the variant that has them.

        It accepts losses, so that the run goes on. The comparison judges them.
        """
        if self.variant == RECOVERED:
            report = relight.recover(force=True, accept_loss=True)
            lost = [it["what"] for it in report.details["not_carried"]] + report.details["leaked"]
            self._write(recovery=report.outcome, lost=lost)

    def _write(self, **line):
        with open(self.path, "a") as file:
            file.write(json.dumps(line) + "\n")


@dataclass
class Journal:
    planned: list[str] = field(default_factory=list)
    step: str = "its start"
    """The last one that was begun. A step is a case, or other work that can crash or hang."""
    seconds_in_step: float = 0
    ended_steps: dict[str, float] = field(default_factory=dict)
    """The seconds that each took."""
    results: dict[str, Result] = field(default_factory=dict)
    recoveries: list[tuple[str, str, list[str]]] = field(default_factory=list)
    """The step, the outcome, and what was lost."""
    status: int | None = 0
    """The worker's exit status, or None if it was stopped when the time was up."""

    @property
    def has_finished(self):
        return self.step == EXIT


def read(path, status, started, ended):
    """Reads the journal of a worker that ran between these two times."""
    journal, begun = Journal(status=status), started
    # The last line may have been cut short.
    for line in path.read_text().split("\n")[:-1]:
        match json.loads(line):
            case {"plan": names}:
                journal.planned = names
            case {"begin": step, "time": now}:
                journal.ended_steps[journal.step] = now - begun
                journal.step, begun = step, now
            case {"case": name, "result": result}:
                journal.results[name] = Result(**result)
            case {"recovery": outcome, "lost": lost}:
                journal.recoveries.append((journal.step, outcome, lost))
    journal.seconds_in_step = ended - begun
    if status is not None and journal.has_finished:
        journal.ended_steps[EXIT] = 0
    return journal
