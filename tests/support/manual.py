"""The manual's pages, and the code blocks in them."""

import re

from support import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(kind, *pages):
    return [text for page in pages for text in re.findall(rf"(?ms)^```{kind}\n(.*?)^```", page.read_text())]


def page(name):
    return ROOT / "docs" / f"{name}.md"
