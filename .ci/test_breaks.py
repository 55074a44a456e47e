"""Shows that breaks.py finds a break in each language, and passes it only when it is explained."""

import breaks
import pytest
from breaks import Break

HEADER = """
#define LIMIT 1
typedef enum { FIRST = 0, SECOND = 1, } Kind;
typedef struct { int x; int y; } Point;
int draw(const Point *point,
         Kind kind);
"""
MODULE = """
class Pen:
    def __init__(self, width=1): ...
    def lift(self): ...
def draw(point): ...
def helper(): ...
"""
CRATE = """
pub struct Pen { pub width: u32 }
impl Pen { pub fn lift(&self) {} }
pub enum Kind { First, Second }
pub fn draw() {}
"""


def names(found):
    return sorted(" ".join(sorted(it.names)) for it in found)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("before", "after", "broken"),
    [
        ("LIMIT 1", "LIMIT 2", ["LIMIT"]),
        ("SECOND = 1", "SECOND = 2", ["SECOND"]),
        ("int x; int y;", "int y; int x;", ["Point"]),
        ("Kind kind)", "long kind)", ["draw"]),
        ("SECOND = 1,", "SECOND = 1, THIRD = 2,", []),
        ("int draw", "int erase(void); // A comment.\nint draw", []),
    ],
)
def test_a_header_breaks_when_a_declaration_changes(tmp_path, before, after, broken):
    old = write(tmp_path / "old.h", HEADER)
    new = write(tmp_path / "new.h", HEADER.replace(before, after))
    assert names(breaks.in_header(old, new)) == broken


@pytest.mark.parametrize(
    ("before", "after", "broken"),
    [
        ("def lift", "def raise_up", ["Pen lift"]),
        ("width=1", "width=2", ["Pen width"]),
        ("(point)", "(point, colour)", ["colour draw"]),
        ("(point)", "(point, colour=0)", []),
        ("def helper", "def other", []),
    ],
)
def test_a_package_breaks_when_a_public_name_changes(tmp_path, before, after, broken):
    for version, module in ("old", MODULE), ("new", MODULE.replace(before, after)):
        package = tmp_path / version / "relight"
        write(package / "__init__.py", "from ._pens import Pen, draw\n__all__ = ['Pen', 'draw']")
        write(package / "_pens.py", module)
    assert names(breaks.in_python(tmp_path / "old", tmp_path / "new")) == broken


def test_a_crate_breaks_when_an_item_is_gone_and_is_not_passed_if_it_does_not_build(
    tmp_path, monkeypatch
):
    manifest = "package = { name = 'pens', version = '0.1.0', edition = '2024' }"
    smaller = "pub struct Pen {}\npub enum Kind { First }"
    for version, source in ("old", CRATE), ("new", smaller):
        write(tmp_path / version / "Cargo.toml", manifest)
        write(tmp_path / version / "src/lib.rs", source)
    monkeypatch.chdir(tmp_path / "new")
    assert names(breaks.in_rust(tmp_path / "old")) == [
        "Kind Second",
        "Pen lift",
        "Pen width",
        "draw",
    ]
    write(tmp_path / "new/src/lib.rs", "pub fn")
    with pytest.raises(SystemExit, match="no list of breaks"):
        breaks.in_rust(tmp_path / "old")


@pytest.mark.parametrize(
    ("changelog", "is_explained"),
    [
        ("## Unreleased\n### Rust\n- **Breaking:** `Pen::lift` is gone. Drop the pen.", True),
        ("## Unreleased\n- **Breaking:** a `Pen` has no\n  `lift()`. Drop it.\n## 0.1\n", True),
        ("## Unreleased\n- `Pen::lift` is faster.", False),
        ("## Unreleased\n- **Breaking:** a Pen cannot lift.", False),
        ("## Unreleased\n- **Breaking:** `Pen::lift_all` is gone.", False),
        ("## Unreleased\n- **Breaking:** `Pen::new` is gone.\n- **Breaking:** `lift` too.", False),
        ("## Unreleased\n## 0.1\n- **Breaking:** `Pen::lift` is gone.", False),
    ],
)
def test_only_a_new_entry_that_names_a_break_explains_it(changelog, is_explained):
    gone = [Break("a method is gone", {"Pen", "lift"})]
    assert breaks.unexplained(gone, changelog) == ([] if is_explained else gone)
