"""Versions 2 and 3 of the attention of training, and the fused attention of inference, against the same loops."""

import math

import pytest
import torch

from probe import fallbacks
from tests.fallbacks.test_attention import (
    HEADS,
    KEY_HEADS,
    SCALE,
    TEMPLATE,
    batch,
    by_loops,
    laid_out,
    randn,
    rule,
    sequence,
)

V2_NAMES = {
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "softmax_lse_flag": "return_softmax_lse",
}
COMMON = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "scale": SCALE, "softmax_lse_flag": True}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def first(*tensors, **arguments):
    return fallbacks.npu_fused_infer_attention_score(*tensors, **COMMON | arguments)


def second(*tensors, **arguments):
    renamed = {V2_NAMES.get(name, name): value for name, value in (COMMON | arguments).items()}
    return fallbacks.npu_fused_infer_attention_score_v2(*tensors, **renamed)


BOTH = pytest.mark.parametrize("infer", [first, second])


def arranged(sequences, layout):
    if layout in ("NTD", "NBSD"):
        return laid_out(sequences, "TND" if layout == "NTD" else "BNSD").transpose(0, 1)
    return laid_out(sequences, layout)


def expected(q, k, v, sees, before=0, after=0, sink=None):
    """The result and the log-sum-exp, with rows of padding around them."""
    out, largest, total = by_loops(q, k, v, sees, sink=sink)
    rows = (0, 0, 0, 0, before, after)
    pad = torch.nn.functional.pad
    return pad(out, rows), pad((largest + total.log()).unsqueeze(-1), rows, value=-math.inf)


def assert_results(found, wanted, layouts):
    outs, lses = zip(*wanted, strict=True)
    torch.testing.assert_close(found[0], arranged(outs, layouts.rpartition("_")[2]))
    torch.testing.assert_close(found[1], laid_out(lses, "TND" if "T" in layouts else "BNSD"))


def spoiled(tensor, before, after):
    return torch.nn.functional.pad(tensor, (0, 0, 0, 0, before, after), value=math.nan)


# ---- training ----


@pytest.mark.parametrize("function", [fallbacks.npu_fusion_attention_v2, fallbacks.gpu_fusion_attention_v2])
@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
@pytest.mark.parametrize("pse_type", [0, 1])
def test_version_2_adds_pse_on_either_side_of_the_scale_and_takes_ropes(function, layout, pse_type):
    sequences, pse = [sequence(3, 5), sequence(3, 5)], randn(2, HEADS, 3, 5)
    q, k, v = batch([(q[..., :2], k[..., :2], v) for q, k, v in sequences], layout)
    q_rope, k_rope = batch([(q[..., 2:], k[..., 2:]) for q, k, _ in sequences], layout)
    found = function(
        q,
        k,
        v,
        HEADS,
        layout,
        pse=pse,
        pse_type=pse_type,
        query_rope=q_rope,
        key_rope=k_rope,
        scale=SCALE,
        atten_mask=TEMPLATE,
        sparse_mode=4,
        pre_tokens=1,
        next_tokens=0,
    )
    before_scale = pse if pse_type == 1 else pse / SCALE
    outs = [by_loops(*one, rule(4, 2, pre=1), bias)[0] for one, bias in zip(sequences, before_scale, strict=True)]
    torch.testing.assert_close(found[0], laid_out(outs, layout))
    assert len(found) == 7


@pytest.mark.parametrize("function", [fallbacks.npu_fusion_attention_v3, fallbacks.gpu_fusion_attention_v3])
def test_version_3_takes_and_returns_tensors_for_numbers(function):
    sequences, sink = [sequence(2, 4), sequence(3, 3)], randn(HEADS)
    ends = {"actual_seq_qlen": torch.tensor([2, 5]), "actual_seq_kvlen": torch.tensor([4, 7])}
    out, _, _, _, seed, offset = function(
        *batch(sequences, "TND"), HEADS, "TND", None, None, TEMPLATE, SCALE, sparse_mode=3, sink=sink, **ends
    )
    outs = [by_loops(q, k, v, rule(3, len(k) - len(q)), sink=sink)[0] for q, k, v in sequences]
    torch.testing.assert_close(out, torch.cat(outs))
    assert (seed.shape, seed.dtype) == (offset.shape, offset.dtype) == ((1,), torch.int64)


# ---- inference ----


@BOTH
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("layouts", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSH_NBSD", "BNSD_NBSD"])
def test_a_padded_batch(infer, mode, layouts):
    sequences, full = [sequence(2, 5), sequence(4, 3)], torch.rand(2, 1, 6, 8) < 0.3  # a mask may be too large
    padded = [(spoiled(q, 0, 4 - len(q)), *(spoiled(t, 0, 5 - len(t)) for t in (k, v))) for q, k, v in sequences]
    found = infer(
        *batch(padded, layouts.partition("_")[0]),
        input_layout=layouts,
        actual_seq_lengths=[2, 4, 1],
        actual_seq_lengths_kv=[5, 3],
        atten_mask=None if mode is None else full if mode < 2 else TEMPLATE,
        sparse_mode=mode or 0,
        **({"pre_tokens": 1, "next_tokens": 0} if mode == 4 else {}),
    )
    wanted = [
        expected(q, k, v, rule(mode, len(k) - len(q), mask=mask.expand(HEADS, -1, -1), pre=1), after=4 - len(q))
        for (q, k, v), mask in zip(sequences, full, strict=True)
    ]
    assert_results(found, wanted, layouts)


@BOTH
@pytest.mark.parametrize("layouts", ["TND", "NTD", "TND_NTD", "NTD_TND"])
def test_packed_sequences_with_ropes(infer, layouts):
    sequences, layout = [sequence(2, 5), sequence(0, 0), sequence(3, 3)], layouts.partition("_")[0]
    q, k, v = zip(*sequences, strict=True)

    def channels(tensors, part):
        return arranged([tensor[..., part] for tensor in tensors], layout)

    found = infer(
        channels(q, slice(2)),
        channels(k, slice(2)),
        arranged(v, layout),
        query_rope=channels(q, slice(2, None)),
        key_rope=channels(k, slice(2, None)),
        input_layout=layouts,
        actual_seq_lengths=[2, 2, 5],
        actual_seq_lengths_kv=[5, 5, 8],
        atten_mask=TEMPLATE.char(),
        sparse_mode=3,
    )
    assert_results(found, [expected(q, k, v, rule(3, len(k) - len(q))) for q, k, v in sequences], layouts)


@BOTH
@pytest.mark.parametrize("form", ["tokens first", "heads first", "tiles"])
@pytest.mark.parametrize(("layout", "rows"), [("TND", (1, 1)), ("TND", (3, 2)), ("BNSD", (1, 1)), ("BSH", (2, 2))])
def test_pages(infer, form, layout, rows):
    sequences = [sequence(rows[0], 5), sequence(rows[1], 2)]
    table = torch.tensor([[4, 0, 2, -1], [3, 99, 0, 0]], dtype=torch.int32)

    def pool(tensors):
        pages = torch.full((5, 2, KEY_HEADS, tensors[0].shape[-1]), math.nan, dtype=torch.float64)
        for item, tensor in enumerate(tensors):
            for position, token in enumerate(tensor):
                pages[table[item, position // 2], position % 2] = token
        tiles = pages.permute(0, 2, 3, 1).unsqueeze(-1)  # of one channel each
        return {"tokens first": pages.flatten(2), "heads first": pages.transpose(1, 2), "tiles": tiles}[form]

    q, k, v = zip(*sequences, strict=True)
    found = infer(
        laid_out([t[..., :2] for t in q], layout),
        pool([t[..., :2] for t in k]),
        pool(v),
        query_rope=laid_out([t[..., 2:] for t in q], layout),
        key_rope=pool([t[..., 2:] for t in k]),
        input_layout=layout,
        block_table=table,
        block_size=2,
        actual_seq_lengths_kv=[5, 2],
        actual_seq_lengths=[rows[0], sum(rows)] if layout == "TND" else None,
        atten_mask=TEMPLATE,
        sparse_mode=3,
    )
    assert_results(found, [expected(q, k, v, rule(3, len(k) - len(q))) for q, k, v in sequences], layout)


@BOTH
@pytest.mark.parametrize("mode", [0, 2, 4])
def test_a_step_of_decoding_ignores_the_mode_the_band_and_the_query_lengths(infer, mode):
    sequences, mask = [sequence(1, 4), sequence(1, 4)], torch.tensor([[0, 1, 0, 0], [1, 0, 0, 1]]).bool()
    ignored = {"sparse_mode": mode, "pre_tokens": 0, "next_tokens": 0, "actual_seq_lengths": [4]}
    found = infer(*batch(sequences, "BSH"), atten_mask=mask, **ignored)
    wanted = [expected(*one, lambda h, i, j, row=row: not row[j]) for one, row in zip(sequences, mask, strict=True)]
    assert_results(found, wanted, "BSH")


def test_padding_on_the_left():
    sequences = [sequence(2, 4), sequence(3, 3)]
    padded = [(spoiled(q, 3 - len(q), 1), *(spoiled(t, 4 - len(t), 2) for t in (k, v))) for q, k, v in sequences]
    found = first(
        *batch(padded, "BSH"),
        actual_seq_lengths=[2, 3],
        actual_seq_lengths_kv=[4, 3],
        atten_mask=TEMPLATE,
        sparse_mode=3,
        query_padding_size=torch.tensor([1]),
        kv_padding_size=torch.tensor([2]),
    )
    assert_results(found, [expected(q, k, v, rule(3, len(k) - len(q)), 3 - len(q), 1) for q, k, v in sequences], "BSH")


def test_a_shared_prefix():
    sequences, (_, keys, values) = [sequence(2, 3), sequence(2, 3)], sequence(0, 4)
    found = first(
        *batch(sequences, "BNSD"),
        input_layout="BNSD",
        key_shared_prefix=laid_out([keys], "BNSD"),
        value_shared_prefix=laid_out([values], "BNSD"),
        actual_shared_prefix_len=[2],
        actual_seq_lengths_kv=[3, 1],
    )
    wanted = [
        expected(q, torch.cat((keys[:2], k[:length])), torch.cat((values[:2], v[:length])), rule(None, 0))
        for (q, k, v), length in zip(sequences, (3, 1), strict=True)
    ]
    assert_results(found, wanted, "BNSD")


def test_a_sink_and_no_log_sum_exp():
    one, sink = sequence(3, 3), randn(HEADS)
    lengths = {"actual_seq_lengths": [3], "actual_seq_lengths_kv": [3]}
    out, lse = second(*one, input_layout="TND", learnable_sink=sink, softmax_lse_flag=False, **lengths)
    torch.testing.assert_close(out, expected(*one, rule(None, 0), sink=sink)[0])
    assert (lse.shape, lse.dtype) == ((0,), torch.float32)
