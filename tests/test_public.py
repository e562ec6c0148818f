"""Whatever is public is supported for good, so it is exactly what the manual lists."""

import ast
import importlib.util
import inspect
import json
import re
from pathlib import Path

import pytest

from probe import PrecisionDebugger, compare_dumps, open_dump, seed_all
from probe.cli import main
from probe.release import VERSION
from probe.testing import assert_runs_match
from tests.report.runs import record

DOCS = Path(__file__).parents[1] / "docs"


def table(page, heading):
    """The rows of the first table whose first column has this heading."""
    rows = re.search(rf"^\| {heading} \|.*\n\|-.*\n((?:\|.*\n)+)", page, re.M)[1]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def names(*cells):
    return set(re.findall(r"`([A-Za-z_]\w*)[^`]*`", " ".join(cells)))


def listed(heading, after="", page="python.md"):
    text = (DOCS / page).read_text()
    return names(*(row[0] for row in table(text[text.index(after) :], heading)))


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def exported(module):
    """From the source, since a module may need a framework that is not installed."""
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    (value,) = (
        node.value
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith("__all__")
    )
    return set(ast.literal_eval(value))


MODULES = {module.strip("`"): cell for module, cell in table((DOCS / "python.md").read_text(), "module")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return record(folder / "target", faulty=[(0, 0)], task="tensor"), record(folder / "golden")


@pytest.mark.parametrize("module", MODULES)
def test_a_module_exports_what_is_listed(module):
    if module == "probe.fallbacks":
        fused = {f"gpu_fusion_attention{version}" for version in ("", "_v2", "_v3")}
        assert exported(module) == listed("Op", page="npu.md") | fused
    else:
        assert exported(module) == names(MODULES[module])


def test_every_integration_is_listed():
    sources = (DOCS.parent / "probe/integrations").glob("*.py")
    assert {f"probe.integrations.{path.stem}" for path in sources if "__all__" in path.read_text()} <= set(MODULES)


def test_objects_show_what_is_listed(runs):
    dump, result = open_dump(runs[0]), compare_dumps(*runs)
    first = next(dump.records())
    objects = {
        "call": PrecisionDebugger(),
        "dump": dump,
        "record": first,
        "tensor info": first.outputs["0"],
        "result": result,
        "suspect": result.suspects[0],
        "coverage": result.coverage,
    }
    # What the package's own parts ask of these objects. The manual does not list it, so it may change.
    internal = {"dump": {"file", "files", "mixed_runs", "require", "traces", "world_size"}, "result": {"graded_files"}}
    expected = {name: listed(name) | internal.get(name, set()) for name in objects}
    assert {name: public(thing) for name, thing in objects.items()} == expected
    suspect = result.suspects[0]
    assert list(dump.records(suspect.step, suspect.rank))[suspect.index].name == suspect.name


@pytest.mark.parametrize(
    ("function", "heading", "in_the_text"),
    [
        (compare_dumps, "option", {"target", "golden"}),
        (seed_all, "option", {"seed"}),
        (assert_runs_match, "keyword", {"target_fn", "golden_fn"}),
    ],
    ids=["compare_dumps", "seed_all", "assert_runs_match"],
)
def test_functions_take_what_is_listed(function, heading, in_the_text):
    parameters = inspect.signature(function).parameters.values()
    taken = {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
    assert taken == listed(heading, after=f"## {function.__name__}") | in_the_text


@pytest.mark.parametrize("command", ["compare", "check", "overflow_check"])
def test_the_json_has_the_keys_that_are_listed(runs, tmp_path, capsys, command):
    nan = record(tmp_path, tail=lambda y: y.sqrt())
    main([command, *map(str, {"compare": runs, "check": runs[:1], "overflow_check": [nan]}[command]), "--json"])
    printed = json.loads(capsys.readouterr().out)
    own = names(*(key for key, owner, _ in table((DOCS / "commands.md").read_text(), "key") if owner == f"`{command}`"))
    assert set(printed) == listed("result") - {"details", "rows"} | own
    assert (set(printed["suspects"][0]), set(printed["coverage"])) == (listed("suspect"), listed("coverage"))


def test_the_command_names_its_release(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"precision-probe {VERSION}\n"
