"""The peer's dumps open as ours do. The oracle is our own recording of the same run."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

from probe import ProbeError, compare_dumps, open_dump
from probe.cli import main
from probe.records import Flag, tensors_of
from probe.store.trace import Trace


def by_name(path):
    return {record.name: record for record in open_dump(path).records()}


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_every_record_keeps_its_name_and_order(theirs):
    folder = theirs("healthy")
    assert list(by_name(folder)) == list(json.loads(next(folder.glob("*/*/dump.json")).read_text())["data"])


def test_records_have_our_fields_and_slots(theirs):
    records = by_name(theirs("gelu"))
    gelu, backward = records["Functional.gelu.0.forward"], records["Functional.gelu.0.backward"]
    assert (gelu.kind, gelu.op, gelu.module, gelu.step, gelu.rank) == ("op", "Functional.gelu", "act", 0, 0)
    assert gelu.inputs["approximate"] == "tanh" and gelu.source.startswith("runs.py:")
    assert (backward.phase, backward.module, backward.source) == ("backward", "act", gelu.source)
    assert records["Tensor.__add__.0.forward"].op == "Tensor.add"
    assert records["Functional.layer_norm.0.forward"].inputs["4"] == 1e-3
    assert list(records["Module.up.Linear.forward.0"].inputs) == ["0", "weight", "bias"]
    assert records["Module.up.Linear.parameters_grad.0"].kind == "parameter_grad"


def test_statistics_that_were_not_taken_are_none(theirs):
    records = by_name(theirs("healthy"))
    labels = records["Functional.cross_entropy.0.forward"].inputs["1"]
    assert (labels.dtype, labels.max, labels.min, labels.mean, labels.norm) == ("int64", 7, 0, None, None)
    masked = records["Tensor.masked_fill.0.forward"].outputs["0"]
    assert masked.inf_count and masked.min is None and "inf>=1" in repr(masked)
    with pytest.raises(ProbeError, match="Only the statistics"):
        masked.load()


def test_tensors_and_gradients_stand_in_the_same_slots_as_ours(theirs, ours):
    mine, checked = by_name(ours("healthy", "tensor")), set()
    for name, record in by_name(theirs("healthy", "tensor")).items():
        if name in mine and not record._flags & Flag.UNRELIABLE and "Identity.backward" not in name:
            for side in ("inputs", "outputs"):
                for slot, info in tensors_of(getattr(record, side)):
                    expected = getattr(mine[name], side)[slot]
                    torch.testing.assert_close(info.load(), expected.load(), msg=f"{name} {side} {slot}")
                    assert info.norm == pytest.approx(expected.norm, rel=1e-4)
                    assert info.inf_count == expected.inf_count
            checked.add(name)
    assert {"Functional.linear.3.backward", "Functional.layer_norm.0.backward"} <= checked
    assert not {"Functional.linear.0.backward", "Functional.relu.0.backward"} & checked


def test_saved_variables_and_bare_structure_open(theirs):
    saved = by_name(theirs("healthy", "tensor", "debug"))
    assert saved["logits.0.debug"].outputs["count"] == 3
    assert saved["logits_grad.0.debug"].outputs["all"].load().shape == (24, 8)
    assert by_name(theirs("healthy", "structure"))["Functional.gelu.0.forward"].module == "act"


def test_any_folder_or_the_json_file_names_a_dump(theirs):
    process = next(theirs("training").glob("step1/proc*"))
    assert open_dump(theirs("training")).steps == [0, 1]
    assert [open_dump(path).steps for path in (process.parent, process, process / "dump.json")] == [[1]] * 3


def test_ranks_are_read_from_their_folders(theirs, tmp_path):
    for run, variants in (("target", ("healthy", "gelu")), ("golden", ("healthy", "healthy"))):
        for rank, variant in enumerate(variants):
            shutil.copytree(next(theirs(variant).glob("*/proc*")), tmp_path / run / "step0" / f"rank{rank}")
    suspect = compare_dumps(tmp_path / "target", tmp_path / "golden").suspects[0]
    assert (suspect.rank, suspect.op) == (1, "Functional.gelu")


def test_two_runs_in_one_folder_are_refused(copied):
    process = copied("healthy")
    shutil.copytree(process, process.with_name("proc1"))
    with pytest.raises(ProbeError, match="same step and rank"):
        open_dump(process.parent)


def test_a_reader_travels_to_another_process_without_its_tables(theirs):
    (reader,) = open_dump(theirs("healthy", "tensor")).files()
    sent = pickle.dumps(reader)
    assert len(sent) < 2000 and len(Trace(pickle.loads(sent))) == len(Trace(reader))


def test_statistics_are_shown_and_compared_without_torch(theirs):
    program = f"""
import sys
from probe.cli import main
target, golden = {str(theirs("gelu"))!r}, {str(theirs("healthy"))!r}
statuses = main(["show", target]), main(["overflow_check", "-i", target]), main(["compare", target, golden])
assert statuses == (0, 0, 1) and "torch" not in sys.modules, statuses
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300, capture_output=True)


@pytest.mark.parametrize(
    ("file", "spoil"),
    [
        ("dump.json", lambda text: text[: len(text) // 2]),
        ("dump.json", lambda text: text[: text.index("}") + 1]),
        ("dump.json", lambda text: ""),
        ("dump.json", lambda text: text.replace('"shape": [', '"shape": ["x", ', 1)),
        ("dump.json", lambda text: text.replace("Functional.gelu.0.forward", "gelu")),
        ("dump.json", lambda text: '{"task": "tensor", "data": {"Torch.add.0.forward": 3}}'),
        ("dump.json", lambda text: '{"data": ' + "[" * 100_000 + "}"),
        ("stack.json", lambda text: text[:-40]),
        ("construct.json", lambda text: "[]"),
    ],
    ids=["half", "cut at a brace", "empty", "shape", "name", "record", "deep", "stack", "construct"],
)
def test_damaged_json_is_named(copied, theirs, capsys, file, spoil):
    path = copied("healthy") / file
    path.write_text(spoil(path.read_text()))
    assert main(["compare", str(path.parent), str(theirs("healthy"))]) == 2
    assert f"{path} is " in capsys.readouterr().err


def test_stacks_and_structure_may_be_missing(copied, theirs):
    process = copied("gelu")
    for name in ("stack.json", "construct.json"):
        (process / name).unlink()
    assert compare_dumps(process, theirs("healthy")).suspects[0].op == "Functional.gelu"


def test_a_killed_run_is_incomplete(copied):
    process = copied("healthy")
    edit(process / "dump.json", lambda content: content.update(data={}))
    assert not open_dump(process).complete
    assert compare_dumps(process, process).verdict == "inconclusive"


class _RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("how", ["missing", "truncated", "other", "code", "link", "parent", "absolute"])
def test_a_tensor_file_that_cannot_be_trusted_is_not_used(copied, theirs, tmp_path, how):
    process, name = copied("healthy", "tensor"), "Functional.gelu.0.forward"
    file, outside = process / "dump_tensor_data" / f"{name}.output.0.pt", tmp_path / "outside.pt"
    file.rename(outside)
    if how == "truncated":
        file.write_bytes(outside.read_bytes()[:700])
    elif how in ("other", "code"):
        torch.save(torch.ones(3) if how == "other" else _RunsCode(tmp_path / "ran"), file)
    elif how == "link":
        file.symlink_to(outside)
    elif how != "missing":
        place = str(outside) if how == "absolute" else os.path.relpath(outside, file.parent)
        edit(process / "dump.json", lambda content: content["data"][name]["output"][0].update(data_name=place))
    cause = {"missing": "is missing", "truncated": "damaged", "other": "not the tensor", "code": "more than a tensor"}
    with pytest.raises(ProbeError, match=cause.get(how, "leads out of the dump")):
        by_name(process)[name].outputs["0"].load()
    result = compare_dumps(process, theirs("healthy", "tensor"))
    assert result.verdict == "inconclusive" and any(cause.get(how, "leads out") in note for note in result.notes)
    assert not (tmp_path / "ran").exists()
