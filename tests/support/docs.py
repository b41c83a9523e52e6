"""The pages of the manual, and their blocks of code."""

import re

from tests.support.pool import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return {f"{page}:{n}": code for page, text in PAGES.items() for n, code in enumerate(pattern.findall(text))}
