"""The package is laid out as docs/architecture.md says."""

import ast
import re

from tests.support.launch import ROOT

PACKAGE = ROOT / "te_quant"


def levels():
    table = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    return {name: level for level, row in enumerate(table) for name in re.findall(r"`(\w+)(?:/|\.py)`", row)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("te_quant"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names if alias.name[0] != "_"]


def test_imports_point_down_the_table():
    level, upward = levels(), []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            upward += [f"{path}: {other}" for other in imported(path) if level[other] < level[part]]
    assert not upward
