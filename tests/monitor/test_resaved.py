"""A CSV file that was saved again reads as it did before, or is refused with the cause."""

import math

import pytest

from probe import ProbeError
from probe.cli import main
from probe.monitor.outputs.csv_files import read_tables
from tests.monitor.models import run
from tests.monitor.outputs import monitor

TEXT = (
    "vpp_stage,step,module_name,scope,min,max,mean,norm,nans\n"
    "-1,1234,fc.output.0,forward,-1.5,1234.5,1.25e-07,1.234,0\n"
    "-1,1235,fc.output.0,forward,nan,nan,nan,nan,5\n"
)
VALUES = [(1234, "fc.output.0", [-1.5, 1234.5, 1.25e-07, 1.234, 0]), (1235, "fc.output.0", [*[math.nan] * 4, 5])]
HEADER, FIRST, LAST = TEXT.splitlines()
GERMAN = TEXT.replace(",", ";").replace(".", ",").replace("fc,output,0", "fc.output.0")

READ = {
    "as written": TEXT,
    "no final newline": TEXT[:-1],
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "CR": TEXT.replace("\n", "\r"),
    "BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "capitals": f"{HEADER.replace('_', ' ').title()}\n{FIRST}\n{LAST}\n",
    "spaces": TEXT.replace(",", " , "),
    "quoted": "".join('"{}"\n'.format(line.replace(",", '","')) for line in TEXT.splitlines()),
    "title and hint": "sep=,\nRun 7,,\n\n" + TEXT,
    "empty rows and columns": f"{HEADER},,\n{FIRST},,\n,,,,,,,,,,\n\n{LAST},,",
    "index and remarks": f",{HEADER},remark\n0,{FIRST},fine\n1,{LAST}\n",
    "sorted and joined": f"{HEADER}\n{LAST}\n{HEADER}\n{FIRST}\n",
    "decimal commas": GERMAN,
    "decimal commas and thousands": GERMAN.replace("1234", "1.234"),
    "thousands": TEXT.replace("1234.5", '"1,234.5"').replace("1235", '"1,235"'),
    "spellings": TEXT.replace("-1.5", "\N{MINUS SIGN}1.50").replace("e-07", "E-07").replace("1235", "1235.00"),
    "NaN as pandas writes it": TEXT.replace(",nan", ",").replace(",s\n", ",nans\n"),
}
REFUSED = {
    "UTF-16": TEXT.encode("utf-16"),
    "no line names the columns": f"{FIRST}\n{LAST}\n",
    "two columns named max": TEXT.replace("min", "max"),
    "none of the columns": "step,module_name,scope,l2\n0,a,forward,1\n",
    "line 2 has '#NAME?' for min, which is no number. A spreadsheet makes that of -inf": TEXT.replace("-1.5", "#NAME?"),
    "line 2 has '123.456.789' for max": TEXT.replace("1234.5", "123.456.789"),
    "line 2 has '1,234' for norm, which may be a fraction or thousands": "step;module_name;scope;norm\n0;a;b;1,234\n",
    "line 2 has 10 cells, and the header has 9": TEXT.replace("-1.5", "-1,5"),
    "line 2 has 8 cells": f"{HEADER}\n{FIRST[:-1]}",
    "line 2 has '0.5' for step": TEXT.replace(",1234,", ",0.5,"),
}


def save(folder, content, name="module_step1234-1235.csv"):
    (folder / "rank_0").mkdir(exist_ok=True)
    (folder / "rank_0" / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(folder):
    damage = {}
    tables = list(read_tables(folder / "rank_0", 0, damage.__setitem__))
    return [(t.step, t.metrics[0].name, t.values[0, :5].tolist()) for t in tables], list(damage.values())


@pytest.mark.parametrize("form", READ)
def test_it_reads_the_same(tmp_path, capsys, form):
    save(tmp_path, READ[form])
    assert repr(read(tmp_path)) == repr(([(s, n, [float(v) for v in values]) for s, n, values in VALUES], []))
    main(["anomalies", str(tmp_path)])
    assert "First anomaly: step 1235" in capsys.readouterr().out


@pytest.mark.parametrize("cause", REFUSED)
def test_the_cause_is_named(tmp_path, cause):
    save(tmp_path, REFUSED[cause])
    (damage,) = read(tmp_path)[1]
    assert cause in damage


def test_a_cleared_cell_is_no_nan_and_an_emptied_file_is_no_step(tmp_path):
    save(tmp_path, f"{HEADER}\n{FIRST.replace('-1.5', '')}\n")
    assert main(["anomalies", str(tmp_path)]) == 0
    save(tmp_path, "", "module_step1236-1237.csv")  # as a kill leaves the last
    assert read(tmp_path)[1] == []
    save(tmp_path, "", "module_step0-1.csv")
    assert read(tmp_path)[1] == ["is empty"]


def test_a_file_that_was_not_read_is_no_clean_bill_and_gets_no_advice_on_warm_up(tmp_path, capsys):
    save(tmp_path, b"PK\x03\x04", "module_step0-1.xlsx")
    assert main(["anomalies", str(tmp_path)]) == 3
    said = "".join(capsys.readouterr())
    assert "Save it as CSV, under the name module_step0-1.csv" in said and "warm" not in said
    save(tmp_path, TEXT, "module_step0-1.csv")
    assert read(tmp_path)[1] == []


@pytest.mark.parametrize(
    "change", [bytes.rstrip, lambda data: data.replace(b"\n", b"\r"), lambda d: d.replace(b",", b";")]
)
@pytest.mark.parametrize("steps_in_a_file", [2, 10])
def test_a_run_that_goes_on_loses_nothing_of_it(tmp_path, change, steps_in_a_file):
    def go_on():
        run(monitor(tmp_path, "param", step_count_per_record=steps_in_a_file), 2)

    go_on()
    (path,) = (tmp_path / "rank_0").iterdir()
    path.write_bytes(saved := change(path.read_bytes()))
    if steps_in_a_file == 10 and change is not bytes.rstrip:
        with pytest.raises(ProbeError, match="saved in another form"):
            go_on()
    else:
        go_on()
        tables = read_tables(tmp_path / "rank_0", 0, pytest.fail)
        assert [(table.step, len(table.metrics)) for table in tables] == [(step, 8) for step in range(4)]
    assert path.read_bytes().startswith(saved)
