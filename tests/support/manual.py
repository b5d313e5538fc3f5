"""The pages of the manual, and the samples in them."""

import re

from tests.support.servers import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def page(name):
    return PAGES.get(name, ROOT / "docs" / name).read_text()


def samples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)
