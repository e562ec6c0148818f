"""Data flows one way, and so do imports: hooks, capture, store, analysis, report."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "probe"

VOCABULARY = {"config", "dtypes", "errors", "extensions", "forms", "op_facts", "progress", "rank_lists", "records"}
VOCABULARY |= {"redaction"}
_TORCH = {"devices", "torch_internals"}
MAY_IMPORT = {part: set() for part in VOCABULARY} | {
    "torch_internals": set(),
    "devices": _TORCH,
    "summary": _TORCH,
    "store": {"summary"},
    "hooks": {*_TORCH, "summary"},
    "capture": {*_TORCH, "summary", "store", "hooks"},
    "fallbacks": {*_TORCH, "hooks"},
    "analysis": {*_TORCH, "summary", "store", "fallbacks"},
    "monitor": {*_TORCH, "summary", "store", "hooks", "debugger", "shutdown"},
    "report": {"store", "analysis", "monitor"},
    "integrations": {"devices", "hooks", "store", "debugger", "monitor"},
    "launch": {*_TORCH, "hooks", "fallbacks", "store", "debugger", "run", "seeding", "shutdown"},
}

# The files directly in analysis/ are shared, and import none of its folders.
ANALYSIS_FOLDERS = {"replay": set(), "compare": {"replay"}, "check": {"replay"}, "overflow": set()}


def imported_names(source):
    """Dotted names in the package, also those imported inside functions or only for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in names if name.startswith("probe."))


def imported_parts(source):
    return (name.split(".")[1] for name in imported_names(source))


def import_graph(sources):
    """For each module, those that it imports. `from a import b` means the module a.b if there is one, and else a."""
    return {
        module: {name if name in sources else name.rpartition(".")[0] for name in imported_names(source)} - {module}
        for module, source in sources.items()
    }


def cycles(graph):
    """The groups of modules that all reach each other."""
    reach = {}
    for module in graph:
        reach[module], todo = set(), [module]
        while todo:
            new = graph.get(todo.pop(), set()) - reach[module]
            reach[module] |= new
            todo += new
    groups = {tuple(sorted(other for other in reach[m] if m in reach.get(other, ()))) for m in graph}
    return sorted(list(group) for group in groups if group)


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


@pytest.mark.parametrize("folder", [None, *ANALYSIS_FOLDERS])
def test_the_commands_share_only_the_top_of_analysis_and_the_replay(folder):
    analysis = PACKAGE / "analysis"
    assert {file.parent.name for file in analysis.glob("*/__init__.py")} == set(ANALYSIS_FOLDERS)
    files = list(analysis.glob("*.py") if folder is None else (analysis / folder).rglob("*.py"))
    forbidden = set(ANALYSIS_FOLDERS) - {folder} - ANALYSIS_FOLDERS.get(folder, set())
    strays = [
        f"{file.relative_to(PACKAGE)} imports {name}"
        for file in files
        for name in imported_names(file.read_text())
        if name.startswith("probe.analysis.") and name.split(".")[2] in forbidden
    ]
    assert files and not strays


def test_a_cycle_is_seen_through_late_and_type_only_imports():
    sources = {
        "probe.a": "from probe import b",
        "probe.b": "def f():\n    from probe.c import thing",
        "probe.c": "if TYPE_CHECKING:\n    import probe.a",
        "probe.d": "from probe.a import thing",
    }
    assert cycles(import_graph(sources)) == [["probe.a", "probe.b", "probe.c"]]
    assert cycles(import_graph(sources | {"probe.c": ""})) == []


def test_no_modules_import_each_other():
    sources = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file.read_text()
        for file in PACKAGE.rglob("*.py")
    }
    assert cycles(import_graph(sources)) == []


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
