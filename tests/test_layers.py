"""Data flows one way, and so do imports: capture, summary, store, analysis, report."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "probe"

VOCABULARY = {
    "compiled",
    "config",
    "config_file",
    "config_values",
    "dtypes",
    "errors",
    "op_facts",
    "progress",
    "rank_lists",
    "records",
    "text",
}
MAY_IMPORT = {part: set() for part in VOCABULARY} | {
    "torch_internals": set(),
    "devices": {"torch_internals"},
    "summary": {"devices", "torch_internals"},
    "store": {"summary"},
    "capture": {"devices", "summary", "store", "torch_internals", "npu_import"},
    "fallbacks": {"capture", "torch_internals", "npu_import"},  # for its patches
    "analysis": {"devices", "summary", "store", "fallbacks", "torch_internals"},
    "report": {"store", "analysis"},
    "monitor": {"devices", "summary", "store", "capture", "report", "debugger", "shutdown", "torch_internals"},
}


def imported_parts(source):
    """Also those inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("probe."))


def files_of(part):
    return sorted((PACKAGE / part).rglob("*.py")) or [PACKAGE / f"{part}.py"]


def test_every_form_of_import_is_seen():
    source = "import probe.a.x\nfrom probe import b, c\ndef f():\n    from probe.d.y import z\nimport numpy"
    assert sorted(imported_parts(source)) == ["a", "b", "c", "d"]


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_a_part_imports_only_what_lies_before_it(part):
    allowed = {part} | VOCABULARY | MAY_IMPORT[part]
    strays = [
        f"{file.relative_to(PACKAGE)} imports {other}"
        for file in files_of(part)
        for other in imported_parts(file.read_text())
        if other not in allowed
    ]
    assert strays == []


@pytest.mark.parametrize("part", ["cli", "integrations"])
def test_nothing_builds_on_the_outermost_parts(part):
    others = set(PACKAGE.rglob("*.py")) - {*files_of(part), PACKAGE / "__main__.py"}
    assert not [file.name for file in others if part in imported_parts(file.read_text())]


def test_one_file_touches_torchs_private_modules():
    def touches(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        code = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom))
        return any(re.match(r"(import |from )?torch(\.\w+)*(\.| import )_[a-zA-Z]", text) for text in code)

    assert [file.name for file in PACKAGE.rglob("*.py") if touches(file)] == ["torch_internals.py"]
