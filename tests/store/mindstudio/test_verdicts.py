"""Faults are found in the peer's dumps, and its mistakes raise no alarm: against its own, and ours both ways."""

import json
import shutil

import pytest
import torch

from probe import PrecisionDebugger, ProbeError, compare_dumps, open_dump
from probe.analysis.check import check_dump
from probe.analysis.overflow import check_overflow
from probe.cli import main
from tests.store.mindstudio import runs

both_tasks = pytest.mark.parametrize("task", ["statistics", "tensor"])
all_levels = pytest.mark.parametrize("level", ["mix", "L0", "L1"])


@pytest.fixture(params=["theirs-theirs", "theirs-ours", "ours-theirs"])
def compare(request):
    target, golden = map(request.getfixturevalue, request.param.split("-"))
    return lambda variant, *how, **options: compare_dumps(target(variant, *how), golden("healthy", *how), **options)


@both_tasks
@all_levels
def test_a_healthy_run_agrees(compare, task, level):
    result = compare("healthy", task, level)
    assert result.verdict in ("agrees", "identical")
    assert ("too weak" in result.summary) == (task == "statistics")


@both_tasks
@all_levels
def test_a_forward_fault_is_the_first_suspect(compare, task, level):
    suspect = compare("gelu", task, level).suspects[0]
    assert (suspect.op, suspect.phase) == ("GELU" if level == "L0" else "Functional.gelu", "forward")


@both_tasks
def test_a_fault_that_its_op_record_hides_is_found_in_the_module(compare, task):
    suspect = compare("gradient", task).suspects[0]
    assert (suspect.module, suspect.phase) == ("down", "backward")


def test_bfloat16_agrees_by_tensors_and_is_left_open_by_statistics(compare):
    assert compare("bfloat16", "tensor").verdict == "agrees"
    weak = compare("bfloat16", "statistics")
    assert weak.verdict == "inconclusive" and "too weak" in weak.summary


@both_tasks
@pytest.mark.parametrize(("variant", "cause"), [("weights", "weights"), ("data", "input data")])
def test_other_weights_and_data_are_told_from_faults(ours, theirs, task, variant, cause):
    assert compare_dumps(ours(variant, task), theirs("healthy", task)).suspects[0].cause == cause


@pytest.mark.parametrize(
    ("task", "verdict"),
    [
        ("tensor", "identical"),
        ("md5", "identical"),
        ("statistics", "agrees"),
        ("xor", "inconclusive"),
        ("structure", "inconclusive"),
    ],
)
def test_identical_needs_evidence_of_the_bits(theirs, task, verdict):
    assert compare_dumps(theirs("healthy", task), theirs("healthy", task)).verdict == verdict


def test_bitwise_takes_checksums_and_refuses_statistics(theirs):
    assert compare_dumps(theirs("gelu", "md5"), theirs("healthy", "md5"), bitwise=True).suspects[0].module == "act"
    with pytest.raises(ProbeError, match="too weak for a bitwise"):
        compare_dumps(theirs("gelu"), theirs("healthy"), bitwise=True)


def test_training_steps_agree_and_accumulated_gradients_are_no_alarm(ours, theirs):
    assert compare_dumps(ours("training"), theirs("training")).verdict == "agrees"
    result = compare_dumps(ours("accumulating"), theirs("accumulating"))
    assert result.verdict == "inconclusive" and "earlier steps" in result.summary


@pytest.mark.parametrize("variant", ["healthy", "bfloat16"])
def test_check_passes_over_the_wrong_backward_records(theirs, variant):
    result = check_dump(theirs(variant, "tensor"))
    assert result.verdict == "agrees" and any("reliably" in note for note in result.notes)


@pytest.mark.parametrize("name", ["Functional.gelu.0.forward", "Functional.linear.3.backward"])
def test_check_finds_a_wrong_result(copied, name):
    process = copied("healthy", "tensor")
    file = process / "dump_tensor_data" / f"{name}.output.0.pt"
    torch.save(torch.load(file) * 1.001, file)
    assert [suspect.name for suspect in check_dump(process).suspects] == [name]


def test_check_needs_tensors(theirs):
    assert check_dump(theirs("healthy")).verdict == "inconclusive"


@both_tasks
def test_overflow_check_tells_an_overflow_from_a_mask(theirs, task):
    assert check_overflow(theirs("healthy", task)).verdict == "agrees"
    assert check_overflow(theirs("overflow", task)).suspects[0].name == "Tensor.__mul__.0.forward"


@pytest.mark.parametrize(("variant", "kept"), [("healthy", []), ("gelu", ["Functional.gelu.0.forward"])])
def test_its_checksums_serve_as_bench_path(ours, theirs, tmp_path, variant, kept):
    if compare_dumps(ours("healthy", "tensor"), theirs("healthy", "tensor"), bitwise=True).suspects:
        pytest.skip("this CPU rounds differently from the one that made the samples")

    def debugger(config_path):
        return PrecisionDebugger(config_path, bench_path=theirs("healthy", "md5"))

    records = open_dump(runs.train(debugger, tmp_path / "dump", variant, task="tensor")).records()
    assert [r.name for r in records if r.kind == "op" and getattr(r.outputs.get("0"), "has_values", False)] == kept


def test_its_flags_work(theirs, tmp_path, capsys):
    target, golden = str(theirs("gelu", "tensor")), str(theirs("healthy", "tensor"))
    flags = ["-tp", target, "-gp", golden, "-fm", "-da", "--json", "--output_path", str(tmp_path)]
    assert main(["compare", *flags]) == 1
    assert json.loads(capsys.readouterr().out)["suspects"][0]["name"] == "Functional.gelu.0.forward"
    assert main(["compare", target, "--json", golden]) == 1
    assert main(["overflow_check", "-i", f"{golden}/step0"]) == main(["acc_check", "-i", golden]) == 0
    assert main(["compare", "-tp", target]) == 2
    with pytest.raises(SystemExit):
        main(["compare", "-tp", target, golden])


@pytest.mark.parametrize("tool", ["theirs", "ours"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Module.up.Linear.forward.0.parameters.weight", (16, 8)),
        ("Module.up.Linear.parameters_grad.0.bias", (16,)),
        ("Tensor.__add__.0.forward.input.1", (4, 6, 8)),
        ("Functional.gelu.0.backward.output.0.pt", (4, 6, 16)),
    ],
)
def test_its_tensor_names_export_one_tensor(request, tmp_path, tool, name, shape):
    assert main(["export", str(request.getfixturevalue(tool)("healthy", "tensor")), name, "-o", str(tmp_path)]) == 0
    (file,) = tmp_path.rglob("*.pt")
    assert torch.load(file).shape == shape


@pytest.mark.parametrize("entry", ["mlp.first.Dense: mlp.up.Linear", "first.Dense: up.Linear", "first: up"])
def test_its_module_names_map_whole_or_in_part(theirs, tmp_path, capsys, entry):
    def renamed(variant, name):
        folder = shutil.copytree(theirs(variant), tmp_path / variant)
        for file in folder.rglob("*.json"):
            file.write_text(file.read_text().replace("Module.up.Linear", f"Module.mlp.{name}"))
        return str(folder)

    def outcome(*flags):
        assert main(["compare", "-tp", target, "-gp", golden, "--json", *flags]) == 1
        result = json.loads(capsys.readouterr().out)
        return result["suspects"][0]["op"], result["coverage"]["compared"]

    target, golden = renamed("gelu", "first.Dense"), renamed("healthy", "up.Linear")
    (tmp_path / "map.yaml").write_text(entry)
    with_equal_names = compare_dumps(theirs("gelu"), theirs("healthy")).coverage.compared
    assert outcome()[1] < with_equal_names
    assert outcome("-cm", str(tmp_path / "map.yaml")) == ("Functional.gelu", with_equal_names)


def test_its_tensor_names_map(ours, theirs):
    def notes(name):
        return " ".join(compare_dumps(theirs("healthy"), ours("healthy"), tensor_mapping={name: name}).notes)

    assert "mapping" not in notes("Tensor.__add__.0.forward.output.0")
    assert "mapping" not in notes("Module.up.Linear.forward.0.parameters.weight")
    assert "mapping" not in notes("Module.up.Linear.parameters_grad.0.weight")
    assert "mapping" not in notes("Functional.softmax.0.forward.input.0")
    assert "mapping" in notes("Tensor.__add__.9.forward.output.0")
