"""`multi_acc_check` and `graph_visualize`, and mindstudio-probe's options of `acc_check`."""

import json

import pytest

from probe import open_dump
from probe.analysis.check import check_dump
from probe.cli import main, make_parser
from tests.report.runs import record


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    faulty = record(folder / "faulty", faulty=[(0, 0)], task="tensor")
    return (
        str(faulty),
        str(record(folder / "golden", task="tensor")),
        str(record(folder / "nan", tail=lambda y: y.sqrt())),
    )


def test_shares_of_a_file_add_up_to_the_whole(runs):
    whole, shared = (check_dump(runs[0], splits=splits, with_grades=True) for splits in (1, 3))
    assert whole.verdict == "diverged" and shared == whole and repr(shared.rows()) == repr(whole.rows())


@pytest.mark.slow
def test_multi_acc_check_in_two_processes(runs, tmp_path, capsys):
    file = str(open_dump(runs[0]).files()[0].path)
    assert main(["multi_acc_check", "-api_info", file, "-n", "2", "--out_path", str(tmp_path)]) == 1
    found = json.loads((tmp_path / "result.json").read_text())
    assert [suspect["name"] for suspect in found["suspects"]] == [s.name for s in check_dump(file).suspects]


def test_a_config_gives_the_lists(runs, tmp_path):
    op = check_dump(runs[0]).suspects[0].op
    (tmp_path / "config.json").write_text(json.dumps({"task": "statistics", "acc_check": {"black_list": [op]}}))
    assert main(["multi_acc_check", "-api_info", runs[0], "-n", "1"]) == 1
    assert main(["acc_check", "-api_info", runs[0], "-config", str(tmp_path / "config.json")]) == 0


@pytest.mark.parametrize(
    ("words", "devices"),
    [("-d 0 1 2 -api_info dump", ["0", "1", "2"]), ("--device cuda:0 dump", ["cuda:0"]), ("-d 3 dump", ["3"])],
)
def test_devices_do_not_swallow_the_dump(words, devices):
    arguments = make_parser().parse_args(["multi_acc_check", *words.split()])
    assert (arguments.device, arguments.dump) == (devices, "dump")


def test_graph_visualize_writes_the_page(runs, tmp_path):
    faulty, golden, nan = runs

    def draw(name, *words):
        status = main(["graph_visualize", *words, "-o", str(tmp_path / name)])
        assert (tmp_path / name / "report.html").stat().st_size > 10_000
        return status, json.loads((tmp_path / name / "result.json").read_text())["verdict"]

    assert draw("both", "-tp", faulty, "-gp", golden, "-fm") == (1, "diverged")
    assert draw("one", "-tp", nan)[0] == 0
    assert draw("overflow", "-tp", nan, "-oc") == (1, "diverged")
    assert draw("all", "-tp", golden, "-gp", golden, "-oc") == (0, "identical")
    assert (tmp_path / "all/overflow/report.html").exists()
