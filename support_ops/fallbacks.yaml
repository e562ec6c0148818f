# What runs in place of each fused op of torch_npu under `npu_fallback`. The config key `npu_fallback_map` takes
# entries of the same form, which add to these or replace them.

fast_gelu: probe.fallbacks.fast_gelu
npu_add_rms_norm: probe.fallbacks.npu_add_rms_norm
npu_apply_adam_w: probe.fallbacks.npu_apply_adam_w
npu_confusion_transpose: probe.fallbacks.npu_confusion_transpose
npu_dynamic_quant: probe.fallbacks.npu_dynamic_quant
npu_fast_gelu: probe.fallbacks.npu_fast_gelu
npu_fused_infer_attention_score: probe.fallbacks.npu_fused_infer_attention_score
npu_fused_infer_attention_score_v2: probe.fallbacks.npu_fused_infer_attention_score_v2
npu_fusion_attention: probe.fallbacks.gpu_fusion_attention
npu_fusion_attention_v2: probe.fallbacks.gpu_fusion_attention_v2
npu_fusion_attention_v3: probe.fallbacks.gpu_fusion_attention_v3
npu_geglu: probe.fallbacks.npu_geglu
npu_grouped_matmul: probe.fallbacks.npu_grouped_matmul
npu_incre_flash_attention: probe.fallbacks.npu_incre_flash_attention
npu_linear: probe.fallbacks.npu_linear
npu_moe_gating_top_k_softmax: probe.fallbacks.npu_moe_gating_top_k_softmax
npu_moe_token_permute: probe.fallbacks.npu_moe_token_permute
npu_moe_token_unpermute: probe.fallbacks.npu_moe_token_unpermute
npu_prompt_flash_attention: probe.fallbacks.npu_prompt_flash_attention
npu_quant_matmul: probe.fallbacks.npu_quant_matmul
npu_rms_norm: probe.fallbacks.npu_rms_norm
npu_rotary_mul: probe.fallbacks.npu_rotary_mul
npu_scaled_masked_softmax: probe.fallbacks.npu_scaled_masked_softmax
npu_swiglu: probe.fallbacks.npu_swiglu
npu_trans_quant_param: probe.fallbacks.npu_trans_quant_param
