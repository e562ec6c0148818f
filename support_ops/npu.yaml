# Fused ops of torch_npu. Any other op of torch.ops.npu is recorded too, as every custom op is.
#
# overloads:       the vendor's signatures. They define the op where torch_npu has not, so that slots are the same.
# ignored_outputs: slots that mean nothing across devices. `compare` and `check` leave them out.

fast_gelu:
  overloads: {default: "(Tensor input) -> Tensor"}

npu_add_rms_norm:
  overloads: {default: "(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)"}
  ignored_outputs: ["1"]  # rstd: no backward kernel reads it, and inference chips leave it meaningless

npu_apply_adam_w:
  overloads:
    default: >-
      (Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1, Scalar beta2,
      Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize) -> (Tensor, Tensor, Tensor)
    out: >-
      (Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1, Scalar beta2,
      Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize, *, Tensor[] out)
      -> (Tensor, Tensor, Tensor)

npu_confusion_transpose:
  overloads: {default: "(Tensor input, int[] perm, int[] shape, bool transpose_first) -> Tensor"}

npu_dynamic_quant:
  overloads:
    default: >-
      (Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None,
      str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)

npu_fast_gelu:
  overloads: {default: "(Tensor input) -> Tensor"}

npu_fused_infer_attention_score:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None,
      SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None,
      Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None,
      Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,
      Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None,
      Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None,
      Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None,
      Tensor? query_rope=None, Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1,
      float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",
      int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0,
      int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False) -> (Tensor, Tensor)
    out: >-
      (Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None,
      SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None,
      Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None,
      Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,
      Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None,
      Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None,
      Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None,
      Tensor? query_rope=None, Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1,
      float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",
      int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0,
      int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False, Tensor? workspace=None,
      Tensor[] out) -> (Tensor, Tensor)

npu_fused_infer_attention_score_v2:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None,
      Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None,
      Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? dequant_scale_key=None,
      Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None,
      Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, Tensor? quant_offset_out=None,
      Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0,
      float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",
      int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0,
      int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None,
      int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None,
      int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None,
      int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, int? out_dtype=None) -> (Tensor,
      Tensor)
    out: >-
      (Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None,
      Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None,
      Tensor? block_table=None, Tensor? dequant_scale_query=None, Tensor? dequant_scale_key=None,
      Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None,
      Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, Tensor? quant_offset_out=None,
      Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0,
      float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",
      int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0,
      int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None,
      int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None,
      int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None,
      int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, int? out_dtype=None,
      Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)

npu_fusion_attention:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,
      Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.0, float keep_prob=1.0,
      int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None,
      int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,
      bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)
      -> (Tensor, Tensor, Tensor, Tensor, int, int, int)
  # For its own backward kernel: the softmax's padded maximum and sum, a reserved tensor, and dropout's state.
  ignored_outputs: ["1", "2", "3", "4", "5", "6"]

npu_fusion_attention_v2:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *, Tensor? pse=None,
      Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? query_rope=None, Tensor? key_rope=None,
      float scale=1.0, float keep_prob=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, int inner_precise=0,
      int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0,
      bool gen_mask_parallel=True, bool sync=False, int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None,
      str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0) -> (Tensor, Tensor,
      Tensor, Tensor, int, int, int)
  ignored_outputs: ["1", "2", "3", "4", "5", "6"]

npu_fusion_attention_v3:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,
      Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.0, float keep_prob=1.0,
      int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, SymInt[]? prefix=None,
      Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,
      bool sync=False, str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
  ignored_outputs: ["1", "2", "3", "4", "5"]

npu_geglu:
  overloads: {default: "(Tensor input, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)"}

npu_grouped_matmul:
  overloads:
    default: >-
      (Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? offset=None,
      Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None,
      Tensor? group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,
      Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, int? group_list_type=0,
      int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None,
      int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]
    List: >-
      (Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? offset=None,
      Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None,
      int[]? group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,
      Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, int? group_list_type=0,
      int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]

npu_incre_flash_attention:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None, Tensor? atten_mask=None,
      Tensor? pse_shift=None, int[]? actual_seq_lengths=None, Tensor? antiquant_scale=None,
      Tensor? antiquant_offset=None, Tensor? block_table=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None,
      Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? kv_padding_size=None,
      int num_heads=1, float scale_value=1.0, str input_layout="BSH", int num_key_value_heads=0, int block_size=0,
      int inner_precise=1) -> Tensor

npu_linear:
  overloads: {default: "(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor"}

npu_moe_gating_top_k_softmax:
  overloads: {default: "(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)"}

npu_moe_token_permute:
  overloads:
    default: >-
      (Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) -> (Tensor, Tensor)

npu_moe_token_unpermute:
  overloads:
    default: >-
      (Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False,
      int[]? restore_shape=None) -> Tensor

npu_prompt_flash_attention:
  overloads:
    default: >-
      (Tensor query, Tensor key, Tensor value, *, Tensor? padding_mask=None, Tensor? atten_mask=None,
      Tensor? pse_shift=None, int[]? actual_seq_lengths=None, Tensor? deq_scale1=None, Tensor? quant_scale1=None,
      Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, int num_heads=1,
      float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, str input_layout="BSH",
      int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, int sparse_mode=0) -> Tensor

npu_quant_matmul:
  overloads:
    default: >-
      (Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? bias=None,
      int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None,
      int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor

npu_rms_norm:
  overloads: {default: "(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)"}

npu_rotary_mul:
  overloads: {default: '(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None) -> Tensor'}

npu_scaled_masked_softmax:
  overloads: {default: "(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor"}

npu_swiglu:
  overloads: {default: "(Tensor input, int dim=-1) -> Tensor"}

npu_trans_quant_param:
  overloads:
    default: >-
      (Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor
