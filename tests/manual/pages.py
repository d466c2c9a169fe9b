"""The manual's pages, and the code in them."""

import re

from ..support import ROOT

DOCS = ROOT / "docs"
TOPICS = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
RECIPES = sorted(DOCS.glob("recipes/*.md"))


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", text_of(page))
