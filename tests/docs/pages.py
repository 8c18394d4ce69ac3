"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return PAGES[page].read_text()


def blocks(page, language):
    return [code for kind, code in FENCE.findall(text_of(page)) if kind == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]
