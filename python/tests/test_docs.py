"""The links of the Markdown files, and the chart of recovery times."""

import re
import runpy
import subprocess
import sys
from xml.etree import ElementTree

import manual
import pytest
from manual import ROOT

SCRIPT = ROOT / "benches/chart.py"
CHART = runpy.run_path(str(SCRIPT))

# These are in the forms that `relight bench --markdown` and benches/dropin.py print.
FRESH = """\
| recovery-cold | ms | 1.5 (9) | 3 (9) | another | 0.500 | 3 | at most 0.6x: met |
From cudaDeviceReset to the next result: 2.00 ms (1.00 to 9.00); the first 8.00 ms, 0.250x
From cudaDeviceReset to the next result: 2.00 ms (1.00 to 9.00); the second 4.00 ms, 0.500x
"""


@pytest.mark.parametrize("page", manual.PAGES)
def test_each_relative_link_leads_to_a_file_and_a_heading(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        return target.exists() and (not anchor or anchor in manual.anchors(target))

    text = re.sub(r"`[^`]*`", "", manual.prose(page))
    links = re.findall(r"(?:\]\(|^\[[^\]]+\]: )([^)\s]+)", text, re.MULTILINE)
    assert [it for it in links if not re.match(r"[a-z]+:", it) and not resolves(it)] == []


def words_of(picture):
    return [it.text for it in ElementTree.parse(picture).iterfind(".//{*}text")]


def test_the_chart_has_the_figures_of_the_performance_page():
    pairs, expected = CHART["read"](manual.read("docs/performance.md")), []
    assert [pair.subject for pair in pairs] == list(CHART["SUBJECTS"])
    for pair in pairs:
        expected += [*pair.subject.splitlines(), pair.ours_label, pair.baseline_label]
    expected += [CHART["TITLE"], CHART["NOTE"]]
    assert words_of(ROOT / "docs/recovery.svg") == expected, "run python3 benches/chart.py"


def test_the_chart_is_drawn_from_fresh_output(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "rows").write_text(FRESH)
    subprocess.run([sys.executable, SCRIPT, "rows", "own.svg"], cwd=tmp_path, check=True)
    assert [it for it in words_of(tmp_path / "own.svg") if " ms " in it] == [
        "2 ms with relight",
        "8 ms for the first",
        "1.5 ms with relight",
        "3 ms for another",
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("", "no recovery time"), (f"Medians. On the simulated driver.\n{FRESH}", "simulated")],
    ids=["empty", "simulated"],
)
def test_the_chart_needs_times_from_a_gpu(rows, cause):
    pytest.raises(ValueError, CHART["read"], rows).match(cause)
