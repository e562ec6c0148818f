"""Actors of a real Ray, on a local instance.

Even with usage statistics and the dashboard off, Ray starts a process that asks the clouds' metadata addresses where it
runs. So the program does not start that process, and runs in a network namespace that has only loopback.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from probe import compare_dumps, open_dump

pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # it takes the loopback address, and does not look for a route outwards
    "GLOO_SOCKET_IFNAME": "lo",
}
DRIVER = """
import os, sys, ray, ray._private.node
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=sys.argv[1])
faulty = sys.argv[2]

@ray.remote(num_cpus=0)
class Rollout:
    def __init__(self, number):
        import torch
        self.number, self.model = number, torch.nn.Linear(4, 4)

    def infer(self):
        import torch
        scale = 100 if faulty == str(self.number) else 1
        return (self.model(torch.full((4,), float(self.number))) * scale).sum().item()

    def train(self, store):
        import torch
        torch.distributed.init_process_group("gloo", init_method=store, rank=self.number - 3, world_size=2)
        self.ddp = torch.nn.parallel.DistributedDataParallel(self.model)
        optimizer = torch.optim.SGD(self.ddp.parameters(), lr=0.1)
        for _ in range(2):
            self.ddp(torch.full((1, 4), float(self.number))).sum().backward()
            optimizer.step()

actors = [Rollout.remote(number) for number in (1, 2, 3, 4)]
for actor in actors[1::-1] if faulty == "none" else actors[:2]:
    ray.get(actor.infer.remote())
ray.get([actor.train.remote(f"file://{sys.argv[1]}/store") for actor in actors[2:]])
for actor in actors:
    ray.kill(actor)
ray.shutdown()
assert "torch" not in sys.modules
"""


def dump(folder, name, faulty):
    with tempfile.TemporaryDirectory() as session:  # a short path, since Ray puts sockets there
        words = [sys.executable, "-m", "probe", "dump", "-o", name, "--seed", "1", "--", sys.executable, "driver.py"]
        options = {"cwd": folder, "env": os.environ | LOCAL, "capture_output": True, "text": True, "timeout": 900}
        ending = subprocess.run([*ISOLATED, *words, session, faulty], **options)
    assert ending.returncode == 0 and "precision-probe: Ray" not in ending.stderr, ending.stderr
    return open_dump(folder / name)


def test_actors_have_their_makers_names_and_whole_steps_although_they_are_killed(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("there is no network namespace to keep Ray on loopback")
    (tmp_path / "driver.py").write_text(DRIVER)
    golden, target = dump(tmp_path, "golden", "none"), dump(tmp_path, "target", "2")
    for run in (golden, target):
        assert (run.process, run.ranks, run.steps) == ("group-1", [0, 1], [0, 1])
        calls = [(name, r) for name, part in run.others.items() for r in part.records() if r.op == "Linear"]
        assert [(name, call.inputs["0"].max) for name, call in calls] == [("Rollout-1", 1), ("Rollout-2", 2)]
    result = compare_dumps(target, golden)
    assert result.details["processes"] == {"Rollout-2": "diverged", "group-1": "identical", "Rollout-1": "identical"}
    assert result.suspects[0].op == "Tensor.mul"
