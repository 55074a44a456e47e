"""The Markdown files of the source: their prose, their headings and their samples."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [str(it.relative_to(ROOT)) for it in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
# The others at the root are a changelog and notes for contributors.
MANUAL = [page for page in PAGES if page == "README.md" or page.startswith("docs/")]

_FENCED = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Sample:
    page: str
    language: str
    text: str


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def prose(page):
    return _FENCED.sub("", read(page))


def samples(page):
    """Each fenced block is one sample, except that each command in a block of shell is one."""
    found = []
    for language, block in _FENCED.findall(read(page)):
        block = textwrap.dedent(block)
        is_commands = language == "sh" and not block.startswith("#!")
        found += [
            Sample(page, language, it) for it in (_commands(block) if is_commands else [block])
        ]
    return found


def _commands(block):
    lines = re.sub(r" *\\\n *", " ", block).splitlines()
    return filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines))


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", it.lower()).replace(" ", "-") for it in headings}
