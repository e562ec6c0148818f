"""Each refused call differs in one way from a call that works."""

import pytest
import torch

from probe import ProbeError, fallbacks

X, ONE = torch.ones(2, 4, 4), torch.ones(1)
MASK = torch.zeros(4, 4, dtype=torch.bool)
QKV = {"query": X, "key": X, "value": X}
FUSION = "npu_fusion_attention", QKV | {"head_num": 2, "input_layout": "BSH", "atten_mask": MASK}
PACKED = (
    "npu_fusion_attention",
    FUSION[1] | {"head_num": 4, "input_layout": "TND", "actual_seq_qlen": [1, 2], "actual_seq_kvlen": [1, 2]},
)
LONG = (
    "npu_fusion_attention",
    FUSION[1] | {"query": torch.ones(2, 1025, 4), "atten_mask": None, "pse": torch.ones(1, 2, 1025, 4)},
)
PROMPT = "npu_prompt_flash_attention", QKV | {"num_heads": 2}
INCRE = "npu_incre_flash_attention", QKV | {"query": X[:, :1], "actual_seq_lengths": [3]}
PAGED = INCRE[0], INCRE[1] | {"block_table": torch.tensor([[1], [0]]), "block_size": 4}
GROUPED = "npu_grouped_matmul", {"x": [X[0]], "weight": [X], "group_list": torch.tensor([1, 4]), "group_type": 0}
ROTARY = "npu_rotary_mul", {"input": X, "r1": X, "r2": X}
ADAM = (
    "npu_apply_adam_w",
    dict.fromkeys(("beta1_power", "beta2_power", "lr", "weight_decay", "beta1", "beta2", "epsilon"), 0.5)
    | {"grad": ONE, "max_grad_norm": None, "amsgrad": False, "maximize": False, "out": list(torch.ones(3, 1))},
)


@pytest.mark.parametrize(
    ("valid", "change", "message"),
    [
        (LONG, {"pse": torch.ones(1, 2, 1024, 4)}, "no fallback for a shortened pse"),
        (PACKED, {"pse": torch.ones(1, 4, 1, 1)}, "no fallback for .*pse in layout TND"),
        (FUSION, {"dropout_mask": ONE}, "no fallback for .*dropout_mask"),
        (FUSION, {"query": X.to(torch.int8)}, "no fallback for quantised input"),
        (FUSION, {"input_layout": "NSD"}, "input_layout 'NSD'"),
        (FUSION, {"input_layout": "BNSD"}, "must have 4 axes"),
        (FUSION, {"head_num": 3}, "cannot be split into 3 heads"),
        (FUSION, {"key": X[:1]}, "do not fit 2 heads"),
        (FUSION, {"sparse_mode": 9}, "sparse_mode 9"),
        (FUSION, {"sparse_mode": 7}, "only for layout TND"),
        (FUSION, {"sparse_mode": 5}, "needs a prefix"),
        (FUSION, {"keep_prob": 0.0}, "keep_prob"),
        (FUSION, {"sink": ONE}, "sink must have"),
        (FUSION, {"pse": torch.ones(1, 2, 3, 4)}, "pse of shape"),
        (FUSION, {"atten_mask": MASK.float()}, "bool or uint8"),
        (FUSION, {"atten_mask": MASK[:3]}, "does not fit"),
        (PACKED, {"head_num": 2}, "has 4 heads"),
        (PACKED, {"actual_seq_qlen": None}, "needs the ends"),
        (PACKED, {"actual_seq_qlen": [2, 1]}, "cumulative ends"),
        (PACKED, {"sparse_mode": 5}, "not for layout TND"),
        (PACKED, {"sparse_mode": 7}, "next_tockens <= 0"),
        (PACKED, {"sparse_mode": 8, "pre_tockens": 0}, "pre_tockens >= 1"),
        (PROMPT, {"quant_scale2": ONE}, r"no fallback for the quantised form \(quant_scale2\)"),
        (PROMPT, {"pse_shift": X}, "no fallback for .*pse_shift"),
        (PROMPT, {"sparse_mode": 3}, "template"),
        (PROMPT, {"sparse_mode": 5}, "sparse_mode 5"),
        (PROMPT, {"num_key_value_heads": 1}, "the key has 2 heads"),
        (PROMPT, {"actual_seq_lengths": [4, 8]}, "valid lengths"),
        (INCRE, {"antiquant_scale": ONE}, "no fallback for .*antiquant_scale"),
        (INCRE, {"pse_shift": X}, "no fallback for .*pse_shift"),
        (INCRE, {"query": X}, "one position"),
        (INCRE, {"kv_padding_size": torch.tensor([2])}, "valid lengths"),
        (PAGED, {"block_size": 2}, "pages hold 4"),
        (PAGED, {"actual_seq_lengths": None}, "without actual_seq_lengths"),
        (GROUPED, {"scale": [ONE]}, r"no fallback for the quantised form \(scale\)"),
        (GROUPED, {"weight": [X.to(torch.int8)]}, "quantised input"),
        (GROUPED, {"group_type": 2}, "no fallback for group_type 2"),
        (GROUPED, {"group_type": None}, "needs a group_type"),
        (GROUPED, {"group_list_type": 2}, "group_list_type 2"),
        (GROUPED, {"group_list": torch.tensor([1, 3])}, "must cover the 4 rows"),
        (GROUPED, {"group_list": torch.tensor([4])}, "needs one weight"),
        (GROUPED, {"act_type": 3}, "act_type 3"),
        (GROUPED, {"output_dtype": torch.int8}, "output_dtype"),
        (GROUPED, {"x": X[0]}, "lists of tensors"),
        (ROTARY, {"rotary_mode": "quarter"}, "rotary_mode 'quarter'"),
        (ADAM, {"out": None}, "needs out="),
        (ADAM, {"amsgrad": True}, "needs max_grad_norm"),
        (("npu_swiglu", {"input": X}), {"input": X[..., :3]}, "even size"),
        (("npu_geglu", {"input": X}), {"approximate": 2}, "approximate"),
        (("npu_rms_norm", {"input": X, "gamma": X[0]}), {"gamma": ONE}, "gamma's shape"),
        (("npu_moe_gating_top_k_softmax", {"x": X, "k": 4}), {"k": 5}, "k must be"),
        (("npu_scaled_masked_softmax", {"x": X, "mask": MASK}), {"fixed_triu_mask": True}, "fixed_triu_mask"),
    ],
)
def test_refusal(valid, change, message):
    name, arguments = valid
    result = fallbacks.reference(name)(**arguments)
    assert result[0].isfinite().all()
    with pytest.raises(ProbeError, match=f"^{name}.*{message}"):
        fallbacks.reference(name)(**arguments | change)
