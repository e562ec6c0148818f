"""A mixture of experts and a quantised decoder through dump, check and compare, with one kernel faulty or none.

The kernels here play the NPU's. They share no code with the fallbacks, and use the freedom that the vendor has:
they round ties away from zero, and put other things in rows that see no key.
"""

import json
import math
import os

import pytest
import torch

from probe import open_dump
from probe.analysis.replay import replay
from tests.support.forked import msprobe

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='these expect "npu" to mean the CPU')

SCRIPT = """
import torch, torch_npu
torch.manual_seed(0)
x = torch.randn(64, 32).bfloat16().requires_grad_()
experts, probs = torch.randint(4, (64, 2)), torch.rand(64, 2).requires_grad_()
sorted_x, rows = torch_npu.npu_moe_token_permute(x, experts)
processed = sorted_x * torch.randn(128, 1).bfloat16()
torch_npu.npu_moe_token_unpermute(processed, rows, probs).backward(torch.randn(64, 32).bfloat16())
sizes, arriving = experts.flatten().bincount(), torch.randn(128, 16).bfloat16()
torch_npu.npu_grouped_matmul(
    [sorted_x.detach().T], [arriving], group_list=sizes, group_list_type=1, group_type=2, split_item=3,
    output_dtype=torch.bfloat16,
)

# Tens of thousands of exact ties, ordinary rows, and a row of zeros.
halves = torch.randint(-254, 255, (512, 256)).index_fill(1, torch.tensor([0]), 254).bfloat16()
tokens = torch.cat((halves, torch.randn(63, 256).bfloat16(), torch.zeros(1, 256).bfloat16()))
y, token_scales = torch_npu.npu_dynamic_quant(tokens)
weight, scales = torch.randint(-128, 128, (256, 24)).char(), torch.rand(24) / 1000
torch_npu.npu_quant_matmul(y, weight, scales, pertoken_scale=token_scales, output_dtype=torch.bfloat16)
small = torch.randint(-3, 4, (512, 256)).char()
for dtype in (torch.float16, torch.bfloat16, torch.int32):
    torch_npu.npu_quant_matmul(small, weight, scales, output_dtype=dtype)
torch_npu.npu_quant_matmul(small, weight // 64, torch.tensor([0.5]))

q, k, v = torch.randn(3, 2, 2, 8, 16).half()
torch_npu.npu_fused_infer_attention_score(
    q, k, v, num_heads=2, input_layout="BNSD", scale=0.25, actual_seq_lengths_kv=[5, LENGTH], softmax_lse_flag=True
)
"""


def faulty(name):
    return os.environ.get("PLANTED") == name


def away_from_zero(values):
    return values.sign() * (values.abs() + 0.5).floor()


def npu_moe_token_permute(tokens, indices):
    order = torch.cat([(indices.flatten() == expert).nonzero()[:, 0] for expert in range(4)])
    rows = torch.empty_like(order).index_copy(0, order, torch.arange(len(order)))
    copies = tokens.float().repeat_interleave(2, 0)
    if faulty("permute's gradient"):
        copies = copies.detach() + 0.9 * (copies - copies.detach())
    return copies[order].to(tokens.dtype), (order if faulty("permute") else rows).int()


def npu_moe_token_unpermute(tokens, rows, probs):
    weights = probs.flip(1) if faulty("unpermute") else probs
    return torch.einsum("tkh,tk->th", tokens.float()[rows.view(-1, 2)], weights).to(tokens.dtype)


def npu_grouped_matmul(x, weight, *, group_list, **_):
    owners = torch.eye(len(group_list)).repeat_interleave(group_list, 0)
    owners = owners.roll(1, 0) if faulty("weight gradient") else owners
    return [torch.einsum("mk,kg,kn->gmn", x[0].float(), owners, weight[0].float()).to(x[0].dtype)]


def npu_dynamic_quant(x):
    peak = x.float().abs().amax(-1)
    scaled = x.float() * (127 / peak)[:, None]
    if faulty("quantising in 16 bits"):
        scaled = scaled.half().float()
    y = scaled.trunc() if faulty("truncating") else away_from_zero(scaled)
    return y.nan_to_num(-128).char(), peak / (128 if faulty("scale") else 127)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, output_dtype=1):
    dtype, sums = (
        {1: torch.int8, 3: torch.int32, 5: torch.float16, 15: torch.bfloat16}[output_dtype],
        x1.int() @ x2.int(),
    )
    if dtype is torch.int32:
        return sums & ~1 if faulty("int32 sums") else sums
    if pertoken_scale is not None:
        return (sums * (pertoken_scale.roll(1 if faulty("token scales") else 0)[:, None] * scale)).to(dtype)
    if dtype is not torch.bfloat16:
        scale = (scale.view(torch.int32) >> 13 << 13).view(torch.float32)
    if dtype is torch.int8:
        whole = away_from_zero(sums * scale).int() + (1 if faulty("int8 offset") else 0)
        return (whole + (sums == 6) if faulty("int8 result") else whole).clamp(-128, 127).char()
    return (sums * scale).to(dtype)


def npu_fused_infer_attention_score(q, k, v, *, scale, actual_seq_lengths_kv, **_):
    lengths = torch.tensor(actual_seq_lengths_kv).view(-1, 1, 1, 1)
    hidden = torch.arange(k.shape[2]) >= lengths + (1 if faulty("attention") else 0)
    scores = (q.float() @ k.float().mT * scale).masked_fill(hidden, -40000)
    lse = (scores * (1.01 if faulty("log-sum-exp") else 1)).logsumexp(-1, keepdim=True)
    return (scores.softmax(-1) @ v.float()).to(q.dtype), lse.masked_fill(lengths == 0, math.inf)


def dump(folder, name, *, own_kernels=True, length=0, task="tensor", script=SCRIPT):
    kernels = {op: f"{__name__}.{op}" for op in globals() if own_kernels and op.startswith("npu_")}
    (folder / "config.json").write_text(json.dumps({"npu_fallback": True, "npu_fallback_map": kernels}))
    (folder / "run.py").write_text(script.replace("LENGTH", str(length)))
    ending = msprobe("dump", "-c", "config.json", "--task", task, "--from-start", "-o", name, "run.py", cwd=folder)
    assert ending.status == 0, ending.err


def test_check_passes_every_call_of_the_healthy_twin(tmp_path):
    dump(tmp_path, "healthy")
    ending = msprobe("check", "healthy", cwd=tmp_path)
    assert ending.status == 0, ending.out
    calls = [r for r in open_dump(tmp_path / "healthy").records() if r.op.startswith("NPU.") and r.phase == "forward"]
    assert [replay(call).status for call in calls] == ["passed"] * 10


def test_compare_raises_no_alarm_over_exact_ties(tmp_path):
    dump(tmp_path, "healthy", length=8)
    dump(tmp_path, "golden", length=8, own_kernels=False)
    ending = msprobe("compare", "healthy", "golden", cwd=tmp_path)
    assert ending.status == 0 and "a flip on a near tie" in ending.out, ending.out


@pytest.mark.parametrize(
    ("fault", "record"), [("int8 result", "npu_quant_matmul.4"), ("quantising in 16 bits", "npu_dynamic_quant.0")]
)
def test_compare_tells_a_fault_from_ties(tmp_path, monkeypatch, fault, record):
    monkeypatch.setenv("PLANTED", fault)
    dump(tmp_path, "faulty", length=8)
    dump(tmp_path, "golden", length=8, own_kernels=False)
    for runs in (("faulty", "golden"), ("golden", "faulty")):
        assert f"First suspect: NPU.{record}.forward" in msprobe("compare", *runs, cwd=tmp_path).out


QUANTISING = """
import torch, torch_npu
torch.manual_seed(0)
torch_npu.npu_dynamic_quant(torch.randn(512, 256).bfloat16())
"""
MULTIPLYING = """
import torch, torch_npu
torch.manual_seed(0)
torch_npu.npu_quant_matmul(*torch.randint(-3, 4, (2, 64, 64)).char(), torch.tensor([0.5]))
"""


@pytest.mark.parametrize(
    ("script", "fault", "status"),
    [(QUANTISING, "", 3), (MULTIPLYING, "", 3), (MULTIPLYING, "int8 offset", 1)],
    ids=["a few ties", "very many ties", "more than ties explain"],
)
def test_statistics_neither_blame_nor_pass_what_may_be_ties(tmp_path, monkeypatch, script, fault, status):
    monkeypatch.setenv("PLANTED", fault)
    dump(tmp_path, "target", task="statistics", script=script)
    dump(tmp_path, "golden", task="statistics", script=script, own_kernels=False)
    ending = msprobe("compare", "target", "golden", cwd=tmp_path)
    assert ending.status == status and ("just in its ties" in ending.out) == (status == 3), ending.out


@pytest.mark.parametrize(
    ("fault", "record"),
    [
        ("permute", "npu_moe_token_permute.0.forward"),
        ("permute's gradient", "npu_moe_token_permute.0.backward"),
        ("unpermute", "npu_moe_token_unpermute.0.forward"),
        ("weight gradient", "npu_grouped_matmul.0.forward"),
        ("truncating", "npu_dynamic_quant.0.forward"),
        ("quantising in 16 bits", "npu_dynamic_quant.0.forward"),
        ("scale", "npu_dynamic_quant.0.forward"),
        ("token scales", "npu_quant_matmul.0.forward"),
        ("int32 sums", "npu_quant_matmul.3.forward"),
        ("int8 result", "npu_quant_matmul.4.forward"),
        ("attention", "npu_fused_infer_attention_score.0.forward"),
        ("log-sum-exp", "npu_fused_infer_attention_score.0.forward"),
    ],
)
def test_check_names_the_faulty_kernel(tmp_path, monkeypatch, fault, record):
    monkeypatch.setenv("PLANTED", fault)
    dump(tmp_path, "faulty")
    ending = msprobe("check", "faulty", cwd=tmp_path)
    assert ending.status == 1 and f"First suspect: NPU.{record}" in ending.out, ending.out
