"""Source lines name their package, from the dump alone."""

import importlib
import shutil
import sys

import pytest
import torch

from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.store.sources import SourceNames

SCRIPT = "/home/me/work/train.py"
UTILS = "transformers/generation/utils.py"


@pytest.mark.parametrize("packages", [None, ["transformers 5.0"]], ids=["format 1", "format 2"])
@pytest.mark.parametrize(
    ("file", "name"),
    [
        (f"/home/me/work/.venv/lib/python3.12/site-packages/{UTILS}", UTILS),
        (f"/usr/lib/python3/dist-packages/{UTILS}", UTILS),
        (f"/usr/local/lib/python3.10/dist-packages/transformers-5.0-py3.10.egg/{UTILS}", UTILS),
        (r"C:\Python312\Lib\site-packages\transformers\generation\utils.py", UTILS),
        (f"/home/me/transformers/src/{UTILS}", UTILS),
        (f"/home/me/work/third_party/hf/src/{UTILS}", UTILS),
        (f"/home/me/src/transformers/{UTILS}", UTILS),
        ("/opt/DeepSpeed/deepspeed/runtime/engine.py", "deepspeed/runtime/engine.py"),
        ("/opt/pytorch-image-models/timm/layers/mlp.py", "timm/layers/mlp.py"),
        ("/usr/lib/python3.12/concurrent/futures/thread.py", "concurrent/futures/thread.py"),
        ("/opt/conda/lib/python3.13t/contextlib.py", "contextlib.py"),
        (r"C:\Python312\Lib\json\decoder.py", "json/decoder.py"),
        (SCRIPT, "train.py"),
        ("/home/me/work/model.py", "model.py"),
        ("/home/me/work/nets/layers/norm.py", "nets/layers/norm.py"),
        ("/home/me/shared/losses.py", "shared/losses.py"),
        ("<string>", "<string>"),
        ("<eval_with_key>.3", "<eval_with_key>.3"),
    ],
)
def test_a_file_is_named_from_its_package_down(file, name, packages):
    assert SourceNames("train.py", packages, ["/home/me/.venv/bin/accelerate", SCRIPT, file]).name(file) == name


@pytest.mark.parametrize(
    ("script", "program", "packages", "file", "name"),
    [
        ("train.py", "/usr/src/app/train.py", None, "/usr/src/app/train.py", "train.py"),
        ("train.py", "/usr/src/app/train.py", [], "/usr/src/app/nets/a.py", "nets/a.py"),
        ("train.py", "train.py", [], "./nets/a.py", "nets/a.py"),
        ("train.py", SCRIPT, ["timm 1.0"], "/opt/code/timm/layers/mlp.py", "timm/layers/mlp.py"),
        ("run.py", "/w/transformers/examples/run.py", ["transformers 5"], "/w/transformers/examples/qa.py", "qa.py"),
        ("run.py", "/w/transformers/examples/run.py", ["transformers 5"], f"/w/transformers/src/{UTILS}", UTILS),
        ("gpt.py", "/w/Megatron-LM/gpt.py", None, "/w/Megatron-LM/megatron/core/mlp.py", "megatron/core/mlp.py"),
        ("-m lab.cli.fit", "/w/lab/cli/fit.py", [], "/w/lab/nets/a.py", "lab/nets/a.py"),
        ("-m lab.cli.fit", "/w/lab/cli/fit.py", [], "/w/lab/cli/fit.py", "fit.py"),
        ("serve.py", "/w/vllm/vllm/worker/gpu.py", None, "/w/vllm/vllm/models/a.py", "vllm/models/a.py"),
        ("serve.py", "/w/vllm/vllm/worker/gpu.py", ["vllm 1"], "/w/vllm/vllm/worker/gpu.py", "vllm/worker/gpu.py"),
    ],
)
def test_the_place_of_the_program_tells_its_own_files_from_a_checkout(script, program, packages, file, name):
    assert SourceNames(script, packages, [program, file]).name(file) == name


def test_runs_pair_wherever_a_package_is_installed_and_name_it_once_it_is_gone(tmp_path, monkeypatch):
    def record(name, place, approximate):
        folder = tmp_path / "code" / place / "acme" / "nets"
        folder.mkdir(parents=True)
        (folder / "utils.py").write_text("import torch\ndef act(x, kw):\n    return torch.nn.functional.gelu(x, **kw)")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder.parents[1])
            act, x = importlib.import_module("acme.nets.utils").act, torch.linspace(-3, 3, 99)
            with PrecisionDebugger(dump_path=tmp_path / name).record():
                act(x, {"approximate": approximate})
        for module in ("acme", "acme.nets", "acme.nets.utils"):
            del sys.modules[module]
        shutil.rmtree(tmp_path / "code")
        return tmp_path / name

    golden = record("golden", "lib/python3.12/site-packages", "none")
    healthy, faulty = record("healthy", "acme/src", "none"), record("faulty", "acme", "tanh")
    for dump in (golden, healthy, faulty):
        assert [one.source for one in open_dump(dump).records()] == ["acme/nets/utils.py:3"]
    assert compare_dumps(healthy, golden).verdict == "identical"
    assert "  in acme/nets/utils.py:3:  return torch" in str(compare_dumps(faulty, golden))
