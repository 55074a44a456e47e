"""Draws relight's recovery times beside their baselines. It needs matplotlib, and no GPU.

With no argument it draws docs/recovery.svg from the rows in docs/performance.md. To draw your own
figures, give it a file with the output of `relight bench --markdown`, of benches/dropin.py, or of
both, and the name of the picture to make.
"""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROWS, CHART = DOCS / "performance.md", DOCS / "recovery.svg"

TITLE = "Time to recover, once the driver has reported a fault"
NOTE = "Shorter is better. Each pair of bars is scaled to its longer bar."

# The label of each pair of bars, and a pattern for the name of its row.
SUBJECTS = {
    "A PyTorch notebook,\nwith its tensors": "Recovery of the notebook",
    "A C++ program that\ncalls cudaDeviceReset": "(From )?`?cudaDeviceReset.*?next result",
    "The Rust crate,\nwith no standby": "recovery-cold",
    "The Rust crate, with\na standby process": "recovery-worker-standby",
    "The Rust crate, with\na standby context": "recovery-standby",
}

_OURS, _BASELINE = r"(?P<ours>\d[\d,.]*)", r"(?P<baseline>\d[\d,.]*)"
# What follows a row's name: in the table of `relight bench`, in the output of benches/dropin.py, and
# in the table that docs/performance.md has of that output.
_FORMS = (
    rf" \| ms \| {_OURS} \(.*?\) \| {_BASELINE} \(.*?\) \| (?P<against>.*?) \|",
    rf": {_OURS} ms \(.*?\); (?P<against>.*?) {_BASELINE} ms",
    rf" \| {_OURS} ms \| {_BASELINE} ms for (?P<against>.*?) \|",
)

# The background is opaque, so that the chart reads on a dark page too.
_PAPER, _INK, _BLUE, _GREY = "#ffffff", "#1f2328", "#0b62c4", "#b4bcc6"


@dataclass(frozen=True)
class Pair:
    """Two times in milliseconds, each with the words beside its bar."""

    subject: str
    ours: float
    ours_label: str
    baseline: float
    baseline_label: str


def read(text: str) -> list[Pair]:
    """The first row of each subject that `text` has."""
    if "On the simulated driver" in text:
        raise ValueError("its times are simulated; run the benchmark on a GPU")
    pairs = []
    for subject, name in SUBJECTS.items():
        rows = (re.search(rf"^(\| )?{name}{form}", text, re.MULTILINE) for form in _FORMS)
        if row := next(filter(None, rows), None):
            ours, baseline = (float(row[it].replace(",", "")) for it in ("ours", "baseline"))
            against = f"{baseline:,g} ms for {row['against']}"
            pairs.append(Pair(subject, ours, f"{ours:,g} ms with relight", baseline, against))
    if not pairs:
        raise ValueError("it has no recovery time; give the output of `relight bench --markdown`")
    return pairs


def draw(pairs: list[Pair], path: Path) -> None:
    from matplotlib import pyplot  # type: ignore[import-not-found, unused-ignore]

    # Text stays text, and the file has no date and no random names, so equal rows give equal bytes.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "relight", "text.color": _INK})
    pyplot.rcParams["font.sans-serif"] = ["DejaVu Sans", "Verdana"]
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.62 * len(pairs)), facecolor=_PAPER)
    for at, pair in enumerate(pairs):
        longer = max(pair.ours, pair.baseline)
        axes.text(-0.66, at, pair.subject, va="center")
        for place, time, label, colour, weight in (
            (at - 0.19, pair.ours, pair.ours_label, _BLUE, "bold"),
            (at + 0.19, pair.baseline, pair.baseline_label, _GREY, "normal"),
        ):
            # The outline keeps the shortest bars visible.
            axes.barh(place, time / longer, 0.32, color=colour, edgecolor=colour, linewidth=0.6)
            axes.text(time / longer + 0.02, place, label, va="center", size=9, weight=weight)
    axes.text(-0.66, -1.25, TITLE, size=12, weight="bold")
    axes.text(-0.66, -0.85, NOTE, size=9)
    axes.set(xlim=(-0.72, 2.2), ylim=(len(pairs) - 0.35, -1.75), position=(0, 0, 1, 1))
    axes.set_axis_off()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", type=Path, help="a file with a benchmark's output")
    parser.add_argument("picture", nargs="?", type=Path, help="an .svg or .png file to make")
    options = parser.parse_args()
    if options.rows and not options.picture:
        parser.error("name the picture to make too, such as recovery.svg")
    rows, picture = options.rows or ROWS, options.picture or CHART
    try:
        draw(read(rows.read_text(encoding="utf-8")), picture)
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {picture} from {rows}: {error}")


if __name__ == "__main__":
    main()
