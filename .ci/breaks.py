"""Lists what has broken since a release, and fails unless the changelog explains each break.

The argument is a folder with the release's source. A break is explained by an entry under
"Unreleased" that begins with "**Breaking:**" and has the item's name in backticks. For a method,
a field, a variant or a parameter, the same entry must also name what it belongs to.

It leaves the names of the broken C declarations in that folder's `broken-in-c`.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

HEADERS = "capi/include/relight.h", "dropin/include/relight_dropin.h"
# The version number need not change between releases, so any break counts. The three crates that
# are left out are C libraries. At this verbosity, each finding is followed by its values as JSON.
SEMVER_CHECKS = """cargo semver-checks --workspace --all-features --release-type patch
    --exclude relight-capi --exclude relight-dropin --exclude relight-sim-driver --color never -vv"""
LINTS_FAILED = 100
# The values that name an item or its member, among those that the lints report.
RUST_NAMES = """name associated_constant associated_type constant_name enum_name feature_name
    field_name fn_name function_name macro_name method method_name static_name struct_name
    trait_name union_name variant_name"""


class Break(NamedTuple):
    description: str
    names: set[str]


def in_rust(release: Path) -> list[Break]:
    command = [*SEMVER_CHECKS.split(), "--baseline-root", str(release)]
    checks = subprocess.run(command, check=False, capture_output=True, text=True)
    breaks = list(rust_findings(checks.stdout))
    if checks.returncode and not (checks.returncode == LINTS_FAILED and breaks):
        sys.exit(f"{checks.stderr}{checks.stdout}cargo-semver-checks gave no list of breaks.")
    return breaks


def rust_findings(report: str) -> Iterator[Break]:
    _, *sections = re.split(r"^--- (failure|warning) \w+: (.*) ---$", report, flags=re.MULTILINE)
    for level, lint, section in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        if level == "warning":
            continue
        findings = re.findall(r"  (.*)\n\tlint rule output values:\n((?:    .*\n)+)", section)
        if not findings:
            sys.exit(f"{section}This finding of cargo-semver-checks has an unknown form.")
        for finding, text in findings:
            values = json.loads(text)
            names = [values.get(key) for key in RUST_NAMES.split()] + values.get("path", [])[-1:]
            yield Break(f"{lint}: {finding}", {name for name in names if isinstance(name, str)})


def in_header(old: Path, new: Path) -> Iterator[Break]:
    for name, declaration in sorted(set(declarations(old)) - set(declarations(new))):
        yield Break(f"{new.name} no longer has: {declaration}", {name})


def declarations(header: Path) -> Iterator[tuple[str, str]]:
    """The name and text of each macro, enumerator, type and function, without comments."""
    command = ["cc", "-w", "-fpreprocessed", "-dD", "-E", "-P", str(header)]
    text = subprocess.check_output(command, text=True)
    for macro in re.finditer(r"^#define (\w+).*", text, flags=re.MULTILINE):
        yield macro[1], macro[0]
    code = " ".join(re.sub(r'^#.*|extern "C" \{', "", text, flags=re.MULTILINE).split())
    # An enum may gain members, so each stands alone. A struct may not, so it is compared whole.
    enum = r"\benum ([^{;]*)\{([^}]*)\}"
    for _, members in re.findall(enum, code):
        yield from ((it[1], it[0].strip()) for it in re.finditer(r"(\w+)[^,]*", members))
    for statement in re.findall(r"(?:[^;{]|\{[^}]*\})+;", re.sub(enum, r"enum \1", code)):
        outside_braces = re.sub(r"\{.*\}", "", statement)
        yield re.findall(r"(\w+) ?[(;]", outside_braces)[0], statement.strip()


def in_python(old: Path, new: Path) -> Iterator[Break]:
    """Compares the public names: those in `__all__`, or else those with no leading underscore."""
    packages = [
        griffe.load("relight", search_paths=[it], try_relative_path=False, allow_inspection=False)
        for it in (old, new)
    ]
    for breakage in griffe.find_breaking_changes(*packages):
        item = breakage.obj
        names = {item.name}
        if item.parent and item.parent.is_class:
            names = {item.parent.name, item.name} - {"__init__", "__call__"}
        parameter = breakage.old_value or breakage.new_value
        if isinstance(parameter, griffe.Parameter):
            names.add(parameter.name)
        yield Break(f"{item.path}: {breakage.kind.value}", names)


def explanations(changelog: str) -> Iterator[set[str]]:
    """The names in each entry that announces a break since the latest release."""
    for section in re.findall(r"(?ms)^## Unreleased\n(.*?)(?=^## |\Z)", changelog):
        for entry in re.findall(r"(?m)^- \*\*Breaking:\*\*.*(?:\n+ .*)*", section):
            yield set(re.findall(r"\w+(?:-\w+)*", " ".join(re.findall(r"`[^`]+`", entry))))


def unexplained(breaks: list[Break], changelog: str) -> list[Break]:
    entries = list(explanations(changelog))
    return [it for it in breaks if not (it.names and any(it.names <= names for names in entries))]


def main() -> None:
    release = Path(sys.argv[1])
    in_c = [it for header in HEADERS for it in in_header(release / header, Path(header))]
    (release / "broken-in-c").write_text("".join(f"{name}\n" for it in in_c for name in it.names))
    breaks = [*in_c, *in_python(release / "python", Path("python")), *in_rust(release)]
    faults = unexplained(breaks, Path("CHANGELOG.md").read_text(encoding="utf-8"))
    for it in breaks:
        names = ", ".join(f"`{name}`" for name in sorted(it.names))
        print(f"{'NOT explained' if it in faults else 'Explained'} ({names}): {it.description}")
    if faults:
        sys.exit(
            "Undo each break that is not explained, or give its upgrade step in CHANGELOG.md, under "
            '"Unreleased", in an entry that begins with "**Breaking:**" and has the names shown.'
        )
    print(f"Breaks in Rust, C and Python since the release: {len(breaks)}, and none unexplained.")


if __name__ == "__main__":
    main()
