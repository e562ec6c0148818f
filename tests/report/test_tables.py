"""The CSV, the workbook and the rows."""

import csv
import gzip
import io
import math
import re
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe import PrecisionDebugger, compare_dumps, open_dump, progress
from probe.cli import main, verdicts
from probe.report import csv_table, files, spreadsheets
from tests.report.runs import HOSTILE, SUSPECT, read_table
from tests.store.mindstudio.conftest import theirs  # noqa: F401 - a fixture


def table(folder, *arguments):
    main([*arguments, "-o", str(folder)])
    return read_table(folder)


def tensor(path, name):
    record, side, slot = re.fullmatch(r"(.+)\.(input|output)\.(.+)", name).groups()
    found = next(r for r in open_dump(path).records() if r.name == record)
    return getattr(found, f"{side}s")[slot].numpy().astype(np.float64).ravel()


@pytest.mark.parametrize("name", [f"{SUSPECT}.input.0", f"{SUSPECT}.output.0", "Functional.gelu.0.backward.output.0"])
def test_the_figures_are_numpys(dump, tmp_path, name):
    x, y = tensor(dump("target"), name), tensor(dump("golden"), name)
    distance, relative = np.linalg.norm(x - y), np.abs((x - y) / y)
    rows = table(tmp_path / "tensors", "compare", dump("target"), dump("golden"))
    row = next(row for row in rows if row["NPU Name"] == name)
    expected = {
        "Cosine": x @ y / np.linalg.norm(x) / np.linalg.norm(y),
        "EucDist": distance,
        "MaxAbsErr": np.abs(x - y).max(),
        "MaxRelativeErr": relative.max(),
        "One Thousandth Err Ratio": (relative < 0.001).mean(),
        "Five Thousandths Err Ratio": (relative < 0.005).mean(),
        "NPU max": x.max(),
        "Bench l2norm": np.linalg.norm(y),
        "Relative Error": distance / max(np.linalg.norm(x), np.linalg.norm(y)),
    }
    assert {column: float(row[column]) for column in expected} == pytest.approx(expected, rel=1e-5)

    rows = table(tmp_path / "statistics", "compare", dump("target statistics"), dump("golden statistics"))
    row = next(row for row in rows if row["NPU Name"] == name)
    for word, statistic in {"Max": np.max, "Min": np.min, "Mean": np.mean, "L2norm": np.linalg.norm}.items():
        gap, percentage = statistic(x) - statistic(y), row[f"{word.replace('L2n', 'N')}RelativeErr"]
        assert float(row[f"{word} diff"]) == pytest.approx(gap, rel=1e-2)
        assert float(percentage.rstrip("%")) == pytest.approx(abs(gap / statistic(y)) * 100, rel=1e-2)


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_the_columns_and_figures_are_the_peers(theirs, tmp_path, task):  # noqa: F811
    """peer_tables/ has what mindstudio-probe 26.2.0 made of the same two dumps, without the stacks."""
    with gzip.open(Path(__file__).with_name("peer_tables") / f"{task}.csv.gz", "rt") as file:
        expected = list(csv.DictReader(file))
    found = {
        row["NPU Name"]: row for row in table(tmp_path, "compare", *(str(theirs(v, task)) for v in ("gelu", "healthy")))
    }
    columns = list(expected[0])
    assert list(found["Functional.gelu.0.forward.output.0"])[: len(columns)] == columns
    # It numbers an op's gradients in another order, and has no figures for some tensors.
    comparable = [
        row
        for row in expected
        if row["NPU Dtype"] == "torch.float32"
        and row["NPU Tensor Shape"] != "[]"
        and math.isfinite(float(row["NPU min"]))  # ours cover the finite elements
        and (row["NPU Name"].startswith("Module") or ".forward." in row["NPU Name"])
    ]
    assert len(comparable) > len(expected) / 2
    for row in comparable:
        for column in columns[: columns.index("Result")]:
            ours, peers = (figure(side[column]) for side in (found[row["NPU Name"]], row))
            wanted = peers if isinstance(peers, str) else pytest.approx(peers, rel=1e-4, abs=1e-7)
            assert ours == wanted, (row["NPU Name"], column)


def figure(cell):
    try:
        return float(cell.rstrip("%"))
    except ValueError:
        return cell


def test_a_suspect_that_only_the_target_has_is_an_error(dump, tmp_path):
    rows = table(tmp_path, "compare", dump("doubled"), dump("golden statistics"))
    errors = [row["NPU Name"] for row in rows if row["Result"] == "error"]
    assert errors == ["Tensor.mul.0.forward.input.1", "Tensor.mul.0.forward.output.0"]


def test_only_what_the_suspect_made_is_an_error_and_a_healthy_twin_has_none(dump, tmp_path):
    rows = table(tmp_path / "faulty", "compare", dump("target statistics"), dump("golden statistics"))
    results = [row["Result"] for row in rows]
    assert [row["NPU Name"] for row in rows if row["Result"] == "error"] == [f"{SUSPECT}.output.0"]
    assert set(results[: results.index("error")]) == {"pass"} and results[-1] == "warning"
    rows = table(tmp_path / "healthy", "compare", dump("bfloat16"), dump("golden statistics"))
    assert {row["Result"] for row in rows} == {"pass"}


def test_what_only_one_run_has_never_passes(dump, tmp_path):
    rows = table(tmp_path, "compare", dump("target of many"), dump("golden of many"))
    lone = [row for row in rows if "N/A" in (row["NPU Name"], row["Bench Name"])]
    assert {(row["Status"], row["Result"]) for row in lone} == {("target only", "warning"), ("golden only", "warning")}
    assert {(row["Step"], row["Rank"]) for row in rows if row["Result"] == "error"} == {("1", "1"), ("2", "1")}


def test_the_workbook_holds_the_same_table_and_neither_has_a_formula(dump, tmp_path):
    rows = table(tmp_path, "compare", dump("=hostile target"), dump("hostile golden"), "--xlsx")
    assert f"'{HOSTILE[2]}.act" in {row["Module"] for row in rows}
    (path,) = tmp_path.glob("compare_result_*.xlsx")
    header, *cells = openpyxl.load_workbook(path).active.iter_rows()
    assert [cell.value for cell in header] == list(rows[0])
    for row, line in zip(rows, cells, strict=True):
        for text, cell in zip(row.values(), line, strict=True):
            assert cell.data_type != "f" and text.isprintable()
            if type(cell.value) in (int, float):
                assert cell.value == float(text)
            else:
                assert text == ("" if cell.value is None else str(cell.value)) and not text.startswith(tuple("=+-@"))


@given(
    st.lists(st.text() | st.sampled_from(["=1", " =1", "\t=1", "-a", "@a", '",=1', "\ud800"]), min_size=2, max_size=3)
)
def test_any_text_stays_one_inert_cell(texts):
    file = io.BytesIO()
    spreadsheets.write_csv(file, ["h"] * len(texts), [texts])
    _, row = csv.reader(io.StringIO(file.getvalue().decode()))
    for text, cell in zip(texts, row, strict=True):
        assert not cell.lstrip().startswith(tuple("=+-@"))
        assert cell in (text, f"'{text}") or not text.isprintable()


def test_a_long_table_goes_on_in_further_sheets(monkeypatch):
    monkeypatch.setattr(spreadsheets, "_SHEET_ROWS", 3)
    file = io.BytesIO()
    spreadsheets.write_xlsx(file, ["n"], [[1], [True], [math.inf], [-2.5]])
    sheets = [[row[0] for row in sheet.values] for sheet in openpyxl.load_workbook(file)]
    assert sheets == [["n", 1, True], ["n", "inf", -2.5]]


@pytest.mark.parametrize("golden", ["golden", "golden statistics"])
def test_the_loss_scale_is_divided_out_of_the_table(dump, tmp_path, golden):
    rows = table(tmp_path, "compare", dump("scaled"), dump(golden))
    name = "Functional.gelu.0.backward.output.0"
    row = next(row for row in rows if row["NPU Name"] == name)
    assert float(row["NPU l2norm"]) == pytest.approx(np.linalg.norm(tensor(dump("scaled"), name)) / 1000, rel=1e-5)
    assert float(row["EucDist" if golden == "golden" else "L2norm diff"]) < 1e-5 * float(row["Bench l2norm"])
    assert 0 < float(row["Relative Error"]) < 1e-5
    assert {row["Result"] for row in rows if row["Status"] in ("agrees", "identical")} == {"pass"}
    assert not {"suspect", "inherits", "differs"} & {row["Status"] for row in rows}


def test_a_shard_is_held_against_its_part_of_the_golden(sharded, tmp_path):
    name = f"{SUSPECT}.output.0"
    rows = table(tmp_path, "compare", sharded["gelu"], sharded["single"])
    ours, whole = (
        next(r for r in open_dump(sharded[run]).records(rank=rank) if r.name == SUSPECT).outputs["0"].load().double()
        for run, rank in (("gelu", 1), ("single", 0))
    )
    part = whole.chunk(2, -1)[1]
    healthy, faulty = (row for row in rows if row["NPU Name"] == name)
    assert [(row["Rank"], row["Result"]) for row in (healthy, faulty)] == [("0", "pass"), ("1", "error")]
    error = (ours - part).norm() / max(ours.norm(), part.norm())
    assert float(faulty["Relative Error"]) == pytest.approx(error.item(), rel=0.3)
    assert float(faulty["EucDist"]) == pytest.approx((ours - part).norm().item(), rel=1e-4)


def test_healthy_shards_have_no_error_in_the_table(sharded, tmp_path):
    rows = table(tmp_path, "compare", sharded["healthy"], sharded["single"])
    assert not {"suspect", "inherits", "differs"} & {row["Status"] for row in rows}
    assert "error" not in {row["Result"] for row in rows}


def test_what_could_not_be_put_together_is_not_shown_as_agreeing(sharded):
    result = compare_dumps(sharded["healthy"], sharded["single"])
    statuses = [row["status"] for row in result.rows()]
    assert statuses.count("agrees") + statuses.count("identical") <= result.coverage.compared
    assert statuses.count("not judged") >= result.coverage.golden_only > 0


def test_rows_make_a_data_frame(dump):
    result = compare_dumps(dump("target of many"), dump("golden of many"))
    frame = pandas.DataFrame(result.rows())
    counts = frame.status.value_counts()
    assert (counts["target only"], counts["golden only"]) == (result.coverage.target_only, result.coverage.golden_only)
    ours = frame[frame.status != "golden only"]
    assert list(ours.name) == [record.name for record in open_dump(dump("target of many")).records()]
    suspects = frame[frame.status == "suspect"]
    assert suspects[["name", "step", "rank"]].values.tolist() == [[SUSPECT, 1, 1], [SUSPECT, 2, 1]]
    assert (suspects.error > 1000 * suspects.explained).all()
    assert list(pandas.DataFrame(result.suspects).name) == [SUSPECT]


@pytest.mark.parametrize(
    ("command", "run", "name"), [("check", "target", SUSPECT), ("overflow_check", "overflow", "Tensor.mul.0.forward")]
)
def test_the_commands_for_one_dump_write_a_row_for_each_record(dump, tmp_path, command, run, name):
    rows = table(tmp_path, command, dump(run))
    assert [row["name"] for row in rows] == [record.name for record in open_dump(dump(run)).records()]
    assert [row["name"] for row in rows if row["status"] == "suspect"] == [name]


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(dump, tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    assert main(["compare", dump("target"), dump("golden"), "-o", str(tmp_path / "file" / "out")]) == 2
    out, err = capsys.readouterr()
    assert not out and "is not a writable folder" in err
    assert (tmp_path / "file").read_text() == "mine"


def test_xlsx_alone_writes_where_the_peer_does(dump, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", dump("golden"), dump("golden"), "--xlsx"]) == 0
    assert sorted(path.suffix for path in Path("output").iterdir()) == [".csv", ".html", ".json", ".xlsx"]


# ---- large tables ----


def test_the_size_of_each_table_is_said(dump, tmp_path, capsys):
    rows = table(tmp_path, "compare", dump("target"), dump("golden"), "--xlsx")
    *_, of_csv, of_xlsx, _ = capsys.readouterr().out.splitlines()
    for line, suffix in ((of_csv, "csv"), (of_xlsx, "xlsx")):
        (path,) = tmp_path.glob(f"*.{suffix}")
        assert line == f"Table: {path} ({len(rows):,} rows, {round(path.stat().st_size / 1000)} kB)"
    large = files.TableFile(Path("t.csv"), 186_660, 182_555_864)
    assert "(186,660 rows, 182.6 MB; compare --skip-equal " in verdicts.table_line(large, can_skip=True)


def test_progress_moves_within_one_file(dump, tmp_path, monkeypatch):
    lines, rows = [], csv_table.rows

    def watched(*arguments):
        for row in rows(*arguments):
            lines.append(", ".join(map(str, progress._tasks)))
            yield row

    monkeypatch.setattr(csv_table, "rows", watched)
    count = len(table(tmp_path, "compare", dump("golden"), dump("golden")))
    total = len(list(open_dump(dump("golden")).records()))
    assert lines[-1].startswith(f"Writing the csv: {count - 1} rows") and lines[-1].endswith(f" {total - 1}/{total}")
    assert any(f" {total // 2}/{total}" in line for line in lines) and not progress._tasks


@pytest.mark.parametrize("write", [spreadsheets.write_csv, spreadsheets.write_xlsx])
def test_memory_does_not_grow_with_long_cells(write, tmp_path):
    with (tmp_path / "table").open("wb") as file:
        tracemalloc.start()
        try:
            write(file, ["stack"], ([f"{number},{'x' * 30_000}"] for number in range(600)))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 600 * 30_000 / 3


def test_skipping_equal_rows_keeps_those_whose_elements_differ_and_the_suspects(dump, tmp_path):
    runs = dump("target"), dump("golden")
    every = table(tmp_path / "all", "compare", *runs)
    kept = table(tmp_path / "some", "compare", *runs, "--skip-equal", "--xlsx")
    expected = [
        row["NPU Name"]
        for row in every
        if row["Status"] == "suspect" or (row["NPU Dtype"].startswith("torch.") and float(row["MaxAbsErr"]) > 0)
    ]
    assert [row["NPU Name"] for row in kept] == expected and f"{SUSPECT}.input.0" in expected
    assert len(kept) < len(every)
    without_stacks = [[row | {"NPU_Stack_Info": ""} for row in rows] for rows in (kept, every)]
    assert all(row in without_stacks[1] for row in without_stacks[0])
    records = {
        re.split(r"\.(?:input|output|parameters)\.", row["NPU Name"])[0]
        for row in kept
        if ".forward" in row["NPU Name"]
    }
    assert sum(row["NPU_Stack_Info"] != "N/A" for row in kept if ".forward" in row["NPU Name"]) == len(records)
    (path,) = (tmp_path / "some").glob("*.xlsx")
    assert [row[0] for row in openpyxl.load_workbook(path).active.values][1:] == expected
    assert table(tmp_path / "none", "compare", runs[1], runs[1], "--skip-equal") == []


def test_rows_in_doubt_are_not_plainly_equal(tmp_path):
    def record(name, is_target):
        x, nan, inf = torch.arange(4.0), torch.tensor([1, math.nan]), torch.tensor([1, math.inf])
        meta, wide = torch.ones(2, device="meta"), torch.ones(2, dtype=torch.float64 if is_target else torch.float32)
        leaf = torch.ones(2, requires_grad=is_target)
        with PrecisionDebugger(dump_path=tmp_path / name).record(), torch.no_grad():
            x.sin(), nan.nan_to_num(), inf.tanh(), meta.cos(), wide.neg(), leaf.exp(), x.mul(2.0 if is_target else 2)
            x.sigmoid(), x.flip(0) if is_target else None, x.sqrt(), None if is_target else x.amax()
        return str(tmp_path / name)

    runs = record("target", True), record("golden", False)
    rows = table(tmp_path / "out", "compare", *runs, "--skip-equal")
    names = {row["NPU Name"] if row["NPU Name"] != "N/A" else row["Bench Name"] for row in rows}
    assert {name.removeprefix("Tensor.").replace(".0.forward", "") for name in names} == {
        *("nan_to_num.input.0", "tanh.input.0", "exp.input.0", "mul.input.1", "flip.input.1"),
        *(f"{op}.{side}.0" for op in ("cos", "neg", "flip", "amax") for side in ("input", "output")),
    }
    result = compare_dumps(*runs)
    left_out = {row["op"] for row in result.rows()} - {row["op"] for row in result.rows(skip_equal=True)}
    assert left_out == {"Tensor.sin", "Tensor.sigmoid", "Tensor.sqrt"}


def test_equal_statistics_are_not_plainly_equal(theirs, tmp_path):  # noqa: F811
    runs = [str(theirs("healthy", "statistics"))] * 2
    every, kept = table(tmp_path / "all", "compare", *runs), table(tmp_path / "some", "compare", *runs, "--skip-equal")
    tensors = [[row["NPU Name"] for row in rows if row["NPU Dtype"].startswith("torch.")] for rows in (every, kept)]
    assert tensors[0] == tensors[1] != []


def test_skipping_equal_rows_needs_a_table(dump, capsys):
    assert main(["compare", dump("golden"), dump("golden"), "--skip-equal"]) == 2
    assert "Add -o DIR" in capsys.readouterr().err
