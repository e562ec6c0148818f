"""The wheel holds the whole product, and works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = """
import probe, torch
print(probe.__file__)
torch.nn.Linear(2, 3)(torch.ones(2)).sum().backward()
"""


def test_a_wheel_built_without_a_compiler_dumps_and_compares(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("probe", "support_ops"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    expected = {file.relative_to(source).as_posix() for file in source.glob("probe/**/*.py")}
    expected |= {f"probe/report/assets/{file.name}" for file in source.glob("probe/report/assets/*")}
    expected |= {f"probe/support_ops/{file.name}" for file in source.glob("support_ops/*")}

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "CC": "no-such-compiler"}
        ending = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True)
        assert ending.returncode == 0, ending.stderr.decode()
        return ending.stdout.decode()

    python("-m", "build", "--no-isolation", "--wheel", "source")
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert expected <= set(wheel.namelist()), "pyproject.toml must list every package"
        outside = [name for name in wheel.namelist() if ".dist-info" not in name and not name.startswith("probe/")]
        assert [name.partition(".data/")[2] for name in outside] == ["platlib/precision_probe.pth"]
        wheel.extractall(site)
    (tmp_path / "train.py").write_text(SCRIPT)
    assert python("-m", "probe", "dump", "train.py").startswith(str(site))
    assert json.loads(python("-m", "probe", "compare", "dump", "dump", "--json"))["verdict"] == "identical"
