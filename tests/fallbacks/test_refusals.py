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
K_CUT = GROUPED[0], GROUPED[1] | {"weight": [X[0]], "group_type": 2, "split_item": 3}
V2 = "npu_fusion_attention_v2", FUSION[1] | {"pse": torch.ones(1, 2, 4, 4)}
INFER = "npu_fused_infer_attention_score", QKV
DECODE = INFER[0], QKV | {"query": X[:, :1], "sparse_mode": 3, "atten_mask": torch.ones(2048, 2048).bool().triu(1)}
INFER_V2 = "npu_fused_infer_attention_score_v2", QKV | {"learnable_sink": ONE}
ORDER = torch.arange(4)
PERMUTE = "npu_moe_token_permute", {"tokens": X[0], "indices": ORDER}
UNPERMUTE = "npu_moe_token_unpermute", {"permuted_tokens": X[0], "sorted_indices": ORDER}
QUANT = "npu_dynamic_quant", {"input": X}
MATMUL = "npu_quant_matmul", {"x1": X.char(), "x2": X.char(), "scale": ONE, "output_dtype": torch.float16}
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
        (GROUPED, {"group_type": 1}, "group_type must be"),
        (GROUPED, {"output_dtype": 15}, "output_dtype"),
        (GROUPED, {"output_dtype": 290}, "dtype with the number 290"),
        (K_CUT, {"bias": [ONE]}, "no fallback for group_type 2 .*bias"),
        (K_CUT, {"split_item": 0}, "no fallback for group_type 2 .*one weight and several outputs"),
        (K_CUT, {"weight": [X]}, "two axes"),
        (K_CUT, {"x": [X[0, :, :3]]}, "must cover the 3 columns of x"),
        (K_CUT, {"group_list": None}, "needs a group_list"),
        (V2, {"pse_type": 2}, "no fallback for pse_type 2"),
        (V2, {"q_start_idx": [4]}, "no fallback for .*q_start_idx"),
        (V2, {"query_rope": X}, "given together"),
        (V2, {"query_rope": X, "key_rope": X[:, :2]}, "shapes of query and key"),
        (INFER, {"pse_shift": X}, "no fallback for .*pse_shift"),
        (INFER, {"key_antiquant_scale": ONE}, "no fallback for .*key_antiquant_scale"),
        (INFER, {"sparse_mode": 9}, "no fallback for sparse_mode 9"),
        (INFER, {"sparse_mode": 3}, "template"),
        (INFER, {"input_layout": "NSD"}, "input_layout 'NSD'"),
        (INFER, {"key_shared_prefix": X[:1]}, "given together"),
        (INFER, {"block_table": torch.tensor([[1], [0]]), "block_size": 4}, "needs the valid lengths"),
        (INFER, {"actual_seq_lengths_kv": [3], "kv_padding_size": torch.tensor([2])}, "add up to more"),
        (DECODE, {"sparse_mode": 4}, "no fallback for the template of sparse_mode 4"),
        (INFER_V2, {"return_softmax_lse": True}, "no fallback for .*learnable_sink"),
        (INFER_V2, {"quant_scale_out": ONE}, "no fallback for .*quant_scale_out"),
        (PERMUTE, {"padded_mode": True}, "no fallback for padded_mode"),
        (PERMUTE, {"indices": ORDER[:3]}, "tokens must have the shape"),
        (UNPERMUTE, {"padded_mode": True}, "no fallback for padded_mode"),
        (UNPERMUTE, {"probs": X[0]}, "probs of shape"),
        (UNPERMUTE, {"sorted_indices": -ORDER}, "negative"),
        (QUANT, {"dst_type": torch.float8_e4m3fn}, "no fallback for a dst_type"),
        (QUANT, {"dst_type": torch.quint4x2}, "multiple of 8"),
        (QUANT, {"quant_mode": "pergroup"}, "quant_mode 'pergroup'"),
        (QUANT, {"smooth_scales": ONE}, "smooth_scales must have the shape"),
        (QUANT, {"smooth_scales": X[0], "group_index": ORDER}, "cover all 8 rows"),
        (MATMUL, {"x2": X.int()}, "no fallback for operands of torch.int8 and torch.int32"),
        (MATMUL, {"x2": X[:, :3].char()}, "cannot be multiplied"),
        (MATMUL, {"scale": X[0]}, "no fallback for scales for blocks"),
        (MATMUL, {"group_sizes": [1, 1, 32]}, "no fallback for .*group_sizes"),
        (MATMUL, {"offset": ONE}, "no fallback for an offset"),
        (MATMUL, {"pertoken_scale": ONE}, "pertoken_scale must have the shape"),
        (("npu_trans_quant_param", {"scale": ONE}), {"round_mode": 1}, "round_mode 1"),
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
