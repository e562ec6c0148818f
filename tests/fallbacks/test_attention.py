"""Attention against a formula that works one score at a time, in Python floats."""

import itertools
import math

import pytest
import torch

from probe import fallbacks
from probe.fallbacks import attention, masks

HEADS, KEY_HEADS, DIM, VALUE_DIM, SCALE = 4, 2, 3, 2, 0.7
TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
BOTH = pytest.mark.parametrize(
    "function", [fallbacks.npu_fusion_attention, fallbacks.gpu_fusion_attention], ids=["explicit", "fused"]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def sequence(rows, keys, value_dim=VALUE_DIM):
    """Query, key and value of one sequence, each [position, head, channel]."""
    return randn(rows, HEADS, DIM), randn(keys, KEY_HEADS, DIM), randn(keys, KEY_HEADS, value_dim)


def by_loops(q, k, v, sees, pse=None, sink=None):
    """Returns the result, the maximum and the sum, each [position, head, ...]."""
    out, largest, total = q.new_zeros(len(q), HEADS, v.shape[-1]), *q.new_zeros(2, len(q), HEADS)
    for i, h in itertools.product(range(len(q)), range(HEADS)):
        shared = h // (HEADS // KEY_HEADS)
        scores = {
            j: SCALE * (math.fsum((q[i, h] * k[j, shared]).tolist()) + (0 if pse is None else float(pse[h, i, j])))
            for j in range(len(k))
            if sees(h, i, j)
        }
        logits = [*scores.values(), *([] if sink is None else [float(sink[h])])]
        largest[i, h] = peak = max(logits, default=torch.finfo(torch.float64).min)
        total[i, h] = weight = math.fsum(math.exp(logit - peak) for logit in logits)
        for j, score in scores.items():
            out[i, h] += math.exp(score - peak) / weight * v[j, shared]
    return out, largest, total


def laid_out(sequences, layout):
    if layout == "TND":
        return torch.cat(sequences)
    bsnd = torch.stack(sequences)
    forms = {"BSND": bsnd, "BNSD": bsnd.transpose(1, 2), "BSH": bsnd.flatten(2), "SBH": bsnd.flatten(2).transpose(0, 1)}
    return forms[layout].contiguous()


def batch(sequences, layout):
    return [laid_out(parts, layout) for parts in zip(*sequences, strict=True)]


def rule(mode, shift, *, mask=None, pre=0, after=0, prefix=0):
    return {
        None: lambda h, i, j: True,
        0: lambda h, i, j: not mask[h, i, j],
        1: lambda h, i, j: not mask[h, i, j],
        2: lambda h, i, j: j <= i,
        3: lambda h, i, j: j <= i + shift,
        4: lambda h, i, j: -pre <= j - i - shift <= after,
        5: lambda h, i, j: j <= i + shift or j < prefix,
        6: lambda h, i, j: j <= i + shift or j < prefix,
    }[mode]


@BOTH
@pytest.mark.parametrize(
    ("settings", "out", "largest", "total"),
    [
        ({}, [[2.758256, 3.758256], [1.849579, 2.849579]], [1, 1], [1.974410, 1.503215]),
        ({"sparse_mode": 2}, [[1, 2], [1.537883, 2.537883]], [0.5, 1], [1, 1.367879]),
        ({"sparse_mode": 3}, [[2.244919, 3.244919], [1.849579, 2.849579]], [1, 1], [1.606531, 1.503215]),
        (
            {"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
            [[2.244919, 3.244919], [3.537883, 4.537883]],
            [1, 0],
            [1.606531, 1.367879],
        ),
        (
            {"sparse_mode": 3, "pse": torch.tensor([[[[0, 1, 0], [-2, 0, 4.0]]]], dtype=torch.float64)},
            [[2.462117, 3.462117], [3.728351, 4.728351]],
            [1.5, 1],
            [1.367879, 1.735759],
        ),
    ],
)
def test_worked_examples(function, settings, out, largest, total):
    rows = [[1, 0], [0, 2]], [[1, 1], [2, 0], [0, -1]], [[1, 2], [3, 4], [5, 6]]
    q, k, v = (torch.tensor([[one]], dtype=torch.float64) for one in rows)
    got = function(q, k, v, 1, "BNSD", atten_mask=TEMPLATE if settings else None, scale=0.5, **settings)
    for actual, expected in ((got[0][0, 0], out), (got[1][0, 0, :, 0], largest), (got[2][0, 0, :, 7], total)):
        torch.testing.assert_close(actual, torch.tensor(expected, dtype=torch.float64), atol=1e-6, rtol=0)
    assert (got[3].shape, got[4:]) == ((0,), (0, 0, 6))


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD"])
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4, 5, 6])
def test_every_layout_and_mode(layout, mode):
    for (rows, keys), (has_pse, has_sink) in zip(
        [(3, 5), (4, 4), (5, 3), (3, 5), (4, 4), (5, 3)], [(0, 0), (0, 0), (0, 0), (1, 0), (0, 1), (1, 1)], strict=True
    ):
        sequences, prefix = [sequence(rows, keys) for _ in range(2)], [keys, 2]
        pse, sink = randn(2, HEADS, rows, keys) if has_pse else None, randn(HEADS) if has_sink else None
        full = torch.rand(2, HEADS, rows, keys) < 0.4
        expected = [
            by_loops(*one, rule(mode, keys - rows, mask=full[b], pre=1, after=1, prefix=prefix[b]), bias, sink)
            for b, (one, bias) in enumerate(zip(sequences, [None, None] if pse is None else pse, strict=True))
        ]
        mask = None if mode is None else full.to(torch.uint8) if mode in (0, 1, 5) else TEMPLATE
        band = {} if mode == 0 else {"pre_tockens": 1, "next_tockens": 1}
        for function in (fallbacks.npu_fusion_attention, fallbacks.gpu_fusion_attention):
            out, largest, total, *_, count = function(
                *batch(sequences, layout),
                *(HEADS, layout.lower(), pse, None, mask, SCALE),
                **{"sparse_mode": 3 if mode is None else mode, "prefix": prefix, "sink": sink, **band},
            )
            torch.testing.assert_close(out, laid_out([one[0] for one in expected], layout))
            for index, actual in ((1, largest), (2, total)):
                wanted = torch.stack([one[index].T for one in expected])
                torch.testing.assert_close(actual, wanted[..., None].expand(-1, -1, -1, 8))
            assert out.is_contiguous() and count == 2 * HEADS * rows * keys


@BOTH
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4, 6, 7, 8])
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_packed_sequences(function, mode, softmax_layout):
    lengths, prefix = [(3, 4), (0, 0), (1, 2), (4, 5)], [2, 0, 2, 3]
    sequences, full = [sequence(*pair) for pair in lengths], torch.rand(4, 5) < 0.4
    sink = randn(HEADS) if softmax_layout else None
    pre, after = {0: (9, 9), 7: (5, -1), 8: (4, 1)}.get(mode, (1, 0))
    modes = {7: [3, 3, 3, 4], 8: [4, 2, 2, 2]}.get(mode, [mode] * 4)
    expected = [
        by_loops(*one, rule(m, keys - rows, mask=full.expand(HEADS, 4, 5), pre=pre, after=after, prefix=p), sink=sink)
        for one, m, (rows, keys), p in zip(sequences, modes, lengths, prefix, strict=True)
    ]
    out, largest, *_, count = function(
        *batch(sequences, "TND"),
        *(HEADS, "TND", None, None, None if mode is None else full if mode < 2 else TEMPLATE, SCALE, 1.0, pre, after),
        *(0, prefix, [3, 3, 4, 8], [4, 4, 6, 11], mode or 0),
        softmax_layout=softmax_layout,
        sink=sink,
    )
    torch.testing.assert_close(out, torch.cat([one[0] for one in expected]))
    in_memory = torch.cat([(one[1] if softmax_layout else one[1].T).flatten() for one in expected])
    torch.testing.assert_close(largest, in_memory.view(8, HEADS, 1).expand(-1, -1, 8))
    assert count == HEADS * (12 + 2 + 20)


@BOTH
def test_trailing_zeros_switch_sequences_off(function):
    q, k, v = sequence(5, 5)
    settings = {"scale": SCALE, "actual_seq_qlen": [3, 0], "actual_seq_kvlen": [3, 0]}
    out = function(q, k, v, HEADS, "TND", **settings)[0]
    torch.testing.assert_close(out[:3], by_loops(q[:3], k[:3], v[:3], rule(None, 0))[0])
    undefined = fallbacks.undefined_elements("npu_fusion_attention", (q, k, v, HEADS, "TND"), settings)
    assert undefined.all(-1).all(-1).tolist() == [False, False, False, True, True]


@BOTH
@pytest.mark.parametrize("shape", [(2, HEADS, 1, 5), (1, HEADS, 3, 5)])
def test_pse_and_masks_broadcast(function, shape):
    tensors, pse = batch([sequence(3, 5), sequence(3, 5)], "BNSD"), randn(*shape)
    for mask in (torch.rand(size) < 0.3 for size in [(3, 5), (1, 1, 3, 5), (2, 1, 3, 5)]):
        expanded = pse.expand(2, HEADS, 3, 5), None, mask.expand(2, HEADS, 3, 5)
        expected = fallbacks.npu_fusion_attention(*tensors, HEADS, "BNSD", *expanded)[0]
        torch.testing.assert_close(function(*tensors, HEADS, "BNSD", pse, None, mask)[0], expected)


@BOTH
@pytest.mark.parametrize("mode", [1, 2, 3, 4, 6])
def test_gradients(function, mode):
    """With more rows than keys, some modes hide rows wholly."""
    tensors = [t.requires_grad_() for t in (*batch([sequence(3, 2)], "BSH"), randn(1, HEADS, 3, 2), randn(HEADS))]
    mask = torch.tensor([[True, True], [False, True], [False, False]]) if mode == 1 else TEMPLATE

    def attend(q, k, v, pse=None, sink=None):
        return function(q, k, v, HEADS, "BSH", pse, None, mask, SCALE, 1.0, 1, 0, 0, [1], sparse_mode=mode, sink=sink)[
            0
        ]

    assert torch.autograd.gradcheck(attend, tensors, fast_mode=True)
    assert torch.autograd.gradcheck(attend, tensors[:3], fast_mode=True)


@BOTH
def test_gradients_of_packed_sequences(function):
    def attend(*tensors):
        ends = {"actual_seq_qlen": [1, 1, 3], "actual_seq_kvlen": [2, 2, 4]}
        return function(*tensors, HEADS, "TND", atten_mask=TEMPLATE, sparse_mode=3, **ends)[0]

    assert torch.autograd.gradcheck(attend, [t.requires_grad_() for t in sequence(3, 4)], fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_pse", [False, True])
def test_the_fused_form_is_within_rounding_of_the_reference(dtype, has_pse):
    tensors = [t.to(dtype) for t in batch([sequence(33, 40, DIM)] * 2, "BSND")]
    tensors += [randn(2, HEADS, 33, 40).mul(8).to(dtype)] * has_pse
    gradient = randn(2, 33, HEADS, DIM).to(dtype)

    def run(function, leaves):
        q, k, v, *pse = leaves = [leaf.requires_grad_() for leaf in leaves]
        results = function(q, k, v, HEADS, "BSND", *pse, atten_mask=TEMPLATE, scale=SCALE, sparse_mode=3)
        return [*results[:3], *torch.autograd.grad(results[0], leaves, gradient.to(q.dtype))]

    expected = run(fallbacks.reference("npu_fusion_attention"), [t.double() for t in tensors])
    got = run(fallbacks.gpu_fusion_attention, tensors)
    assert [t.dtype for t in got[:3]] == [dtype, torch.float32, torch.float32]
    for actual, wanted in zip(got, expected, strict=True):
        assert (actual - wanted).norm() / wanted.norm() < 4 * torch.finfo(dtype).eps


def test_statistics_do_not_depend_on_how_many_rows_are_taken_at_once(monkeypatch):
    arguments = (*batch([sequence(7, 5)], "BNSD"), HEADS, "BNSD", randn(1, HEADS, 1, 5), None, torch.rand(7, 5) < 0.3)
    whole = fallbacks.gpu_fusion_attention(*arguments)
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 2 * HEADS * 5)
    torch.testing.assert_close(fallbacks.gpu_fusion_attention(*arguments)[1:3], whole[1:3])


@BOTH
def test_dropout_keeps_the_expected_value(function):
    q, values = torch.zeros(1, 1, 400, 1), torch.ones(1, 1, 400, 1)
    out = function(q, q, values, 1, "BNSD", keep_prob=0.8)[0]
    assert out.mean() == pytest.approx(1, abs=0.01)
    assert out.std() == pytest.approx(math.sqrt(0.2 / 0.8 / 400), rel=0.2)


def test_a_mask_that_disagrees_with_its_band_is_reported(caplog):
    masks._warn_of_band.cache_clear()
    arguments = (*batch([sequence(4, 4)], "BNSD"), HEADS, "BNSD")
    fallbacks.npu_fusion_attention(*arguments, atten_mask=TEMPLATE[:4, :4], next_tockens=0)
    assert not caplog.text
    fallbacks.npu_fusion_attention(*arguments, atten_mask=TEMPLATE[:4, :4], next_tockens=0, pre_tockens=1)
    assert "suspect attention call" in caplog.text


def test_wholly_hidden_rows_are_the_undefined_ones():
    q, k, v = batch([sequence(5, 3)], "BSH")
    settings = {"key": k, "value": v, "head_num": HEADS, "input_layout": "BSH", "atten_mask": TEMPLATE}
    undefined = fallbacks.undefined_elements("npu_fusion_attention", (q,), settings | {"sparse_mode": 3})
    assert undefined[0].sum(-1).tolist() == [HEADS * VALUE_DIM] * 2 + [0] * 3
    assert fallbacks.undefined_elements("npu_fusion_attention", (q,), settings | {"sparse_mode": 2}) is None
    assert fallbacks.undefined_elements("npu_swiglu", (q,), {}) is None


INFERENCE = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "scale_value": SCALE}


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "TND"])
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4, 13])
def test_prompt_attention(layout, mode):
    lengths, full = [(2, 5), (3, 4)], torch.rand(3, 5) < 0.3
    sequences = [sequence(*(pair if layout == "TND" else (3, 5)), DIM) for pair in lengths]
    expected = []
    for (q, k, v), (rows, keys) in zip(sequences, lengths, strict=True):
        sees = rule(mode and mode % 10, keys - rows, mask=full.expand(HEADS, 3, 5), pre=1)
        expected.append(torch.zeros_like(q))
        expected[-1][:rows] = by_loops(q[:rows], k[:keys], v[:keys], sees)[0]
    out = fallbacks.npu_prompt_flash_attention(
        *batch(sequences, layout[:4]),
        atten_mask=None if mode is None else full if mode < 2 else TEMPLATE,
        actual_seq_lengths=[2, 5] if layout == "TND" else [2, 3],
        actual_seq_lengths_kv=[5, 9] if layout == "TND" else [5, 4],
        input_layout=layout,
        sparse_mode=mode or 0,
        **({"pre_tokens": 9, "next_tokens": 9} if mode == 0 else {"pre_tokens": 1}),
        **INFERENCE,
    )
    torch.testing.assert_close(out, laid_out(expected, layout[-4:]))


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD"])
@pytest.mark.parametrize("padding", [None, 1])
def test_incremental_attention(layout, padding):
    sequences, lengths, mask = [sequence(1, 6, DIM) for _ in range(2)], [4, 2], torch.zeros(2, 1, 1, 6).bool()
    mask[0, ..., 2] = True
    expected = []
    for b, (q, k, v) in enumerate(sequences):
        valid = range(lengths[b]) if padding is None else range(6 - padding - lengths[b], 6 - padding)
        expected.append(by_loops(q, k, v, lambda h, i, j, b=b, valid=valid: j in valid and not mask[b, 0, 0, j])[0])
        v[[j for j in range(6) if j not in valid]] = math.nan
    out = fallbacks.npu_incre_flash_attention(
        *batch(sequences, layout),
        atten_mask=mask,
        actual_seq_lengths=lengths,
        kv_padding_size=None if padding is None else torch.tensor([padding]),
        input_layout=layout,
        **INFERENCE,
    )
    torch.testing.assert_close(out, laid_out(expected, layout))


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
def test_incremental_attention_over_pages(layout):
    queries, pools = randn(2, 1, HEADS, DIM), randn(2, 5, 2, KEY_HEADS, DIM)
    table, lengths = torch.tensor([[3, 0, 4], [1, -1, 99]], dtype=torch.int32), [5, 2]
    expected = []
    for b, length in enumerate(lengths):
        k, v = (torch.stack([pool[table[b, t // 2], t % 2] for t in range(length)]) for pool in pools)
        expected.append(by_loops(queries[b], k, v, rule(None, 0))[0])
    out = fallbacks.npu_incre_flash_attention(
        *(laid_out(list(tensor), layout) for tensor in (queries, *pools)),
        block_table=table,
        block_size=2,
        actual_seq_lengths=lengths,
        input_layout=layout,
        **INFERENCE,
    )
    torch.testing.assert_close(out, laid_out(expected, layout))
