import re

from .processes import ROOT


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def snippet(page, containing, language="python"):
    [found] = [code for code in snippets(page, language) if containing in code]
    return found
