# Fused ops of torch_npu. Any other op of torch.ops.npu is recorded too, as every custom op is.
[fast_gelu, npu_add_rms_norm, npu_apply_adam_w, npu_confusion_transpose, npu_fast_gelu, npu_fusion_attention,
 npu_geglu, npu_grouped_matmul, npu_incre_flash_attention, npu_linear, npu_moe_gating_top_k_softmax,
 npu_prompt_flash_attention, npu_rms_norm, npu_rotary_mul, npu_scaled_masked_softmax, npu_swiglu]
