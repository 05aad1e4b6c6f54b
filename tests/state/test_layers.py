"""Imports point down the list in docs/internals.md, and never in a circle."""

import ast
import graphlib
import re
from importlib.util import resolve_name

from support.processes import ROOT

PACKAGE = ROOT / "resumable_sync"
FILES = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Wherever they stand: in a function or under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                yield from [
                    name for name in (f"{base}.{alias.name}", base, f"{base}.__init__") if name in FILES
                ][:1]


def test_no_import_goes_in_a_circle():
    assert len(
        list(graphlib.TopologicalSorter({each: imports_of(each) for each in FILES}).static_order())
    ) == len(FILES)


def test_no_import_points_upward():
    table = (ROOT / "docs/internals.md").read_text().partition("## Source layout")[2]
    rows = [re.findall(r"`(\w+)", row.split("|")[1]) for row in table.splitlines() if row.startswith("| `")]
    layers = {name: n for n, row in enumerate(rows) for name in row}
    pairs = [(module.split(".")[1], other.split(".")[1]) for module in FILES for other in imports_of(module)]
    assert len(pairs) > len(FILES)
    assert {(upper, lower) for upper, lower in pairs if layers[upper] > layers[lower]} == set()


def test_no_stack_is_walked():
    pattern = re.compile(r"_getframe|currentframe|walk_stack|f_back|inspect\.stack")
    assert [name for name, file in FILES.items() if pattern.search(file.read_text())] == []
