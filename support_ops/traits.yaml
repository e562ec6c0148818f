# What kind of thing an op is. Names carry no prefix, trailing underscore or `_foreach_`; see op_facts.base_name.

# Shows the same memory in another shape, or copies it unchanged. risk_level FOCUS leaves out these, `index` and `cast`.
view: [H, T, _reshape_alias, _unsafe_view, adjoint, alias, as_strided, atleast_1d, atleast_2d, atleast_3d,
  broadcast_tensors, broadcast_to, chunk, clone, contiguous, data, detach, diagonal, dsplit, expand, expand_as, flatten,
  hsplit, imag, mH, mT, moveaxis, movedim, narrow, permute, pin_memory, ravel, real, requires_grad, reshape, reshape_as,
  resolve_conj, resolve_neg, select, slice, split, split_with_sizes, squeeze, t, tensor_split, transpose, unbind,
  unflatten, unfold, unsafe_chunk, unsafe_split, unsqueeze, view, view_as, view_as_complex, view_as_real, vsplit]

index: [__getitem__, __setitem__, gather, index, index_copy, index_put, index_select, masked_select, take,
  take_along_dim]

cast: [bfloat16, bool, byte, cdouble, cfloat, chalf, char, cpu, cuda, double, float, half, int, long, npu, short, to,
  type, type_as, xpu]

# Heavy computation. risk_level CORE keeps these and the collectives.
core: [__rmatmul__, _fused_adagrad, _fused_adam, _fused_adamw, _fused_sgd, _grouped_mm, _native_multi_head_attention,
  _scaled_mm, _transformer_encoder_layer_fwd, addbmm, addmm, addmv, baddbmm, batch_norm, bilinear, binary_cross_entropy,
  binary_cross_entropy_with_logits, bmm, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d,
  convolution, cross_entropy, ctc_loss, einsum, embedding, embedding_bag, group_norm, grouped_mm, gru, gru_cell,
  instance_norm, kl_div, layer_norm, linalg_matmul, linear, log_softmax, lstm, lstm_cell, matmul, mm, mse_loss,
  multi_head_attention_forward, mv, nll_loss, npu_add_rms_norm, npu_apply_adam_w, npu_fused_infer_attention_score,
  npu_fused_infer_attention_score_v2, npu_fusion_attention, npu_fusion_attention_v2, npu_fusion_attention_v3,
  npu_grouped_matmul, npu_incre_flash_attention, npu_linear, npu_prompt_flash_attention, npu_quant_matmul, npu_rms_norm,
  npu_scaled_masked_softmax, rms_norm, rnn_relu, rnn_tanh, scaled_dot_product_attention, softmax, tensordot]

# Written in Python out of other ops, which are recorded too.
composite: [multi_head_attention_forward]

# Returns memory that nothing has written yet.
uninitialised: [empty, empty_like, empty_permuted, empty_strided, new, new_empty, new_empty_strided, resize, resize_as]

# Never reads the elements of its first argument: it is a destination, or gives only a shape.
ignores_first: [all_gather, all_gather_coalesced, all_gather_into_tensor, all_to_all,
  all_to_all_single, cauchy, copy, empty_like, exponential, fill, full_like, gather_into_tensor, geometric, irecv,
  log_normal, new, new_empty, new_empty_strided, new_full, new_ones, new_tensor, new_zeros, ones_like, rand_like,
  randint_like, randn_like, random, recv, reduce_scatter, reduce_scatter_tensor, uniform, zero, zeros_like]

# Writes to a part of a buffer that it is given, and returns the whole of it too.
fills_a_part: [Aten.fsdp.all_gather_copy_in]

# Writes whole parameters, from the shards of all ranks.
gathers_parameters: [Aten.fsdp.split_with_sizes_copy]

# Never reads the elements of its second argument.
ignores_second: [expand_as, reshape_as, resize_as, to, type_as, view_as]

# Draws random numbers on every call. Ops that do so only for some arguments are in random.yaml.
random: [_sample_dirichlet, _standard_gamma, bernoulli, binomial, cauchy, exponential, fractional_max_pool2d,
  fractional_max_pool2d_with_indices, fractional_max_pool3d, fractional_max_pool3d_with_indices, geometric,
  gumbel_softmax, lobpcg, log_normal, multinomial, normal, pca_lowrank, poisson, rand, rand_like, randint, randint_like,
  randn, randn_like, random, randperm, svd_lowrank, uniform]

# Brings data in from Python.
data_source: [as_tensor, asarray, new_tensor, scalar_tensor, tensor]

# Takes an angle, whose rounding error grows with its size.
periodic: [cos, polar, sin]

# May be given a mask's -inf on purpose, to pass it on or to turn it into a weight of zero.
takes_masks: [_native_multi_head_attention, _transformer_encoder_layer_fwd, add, baddbmm, cat, clamp, copy, exp, fill,
  log_softmax, logsumexp, masked_fill, max, maximum, min, minimum, mul, multi_head_attention_forward,
  npu_fusion_attention, npu_fusion_attention_v2, npu_fusion_attention_v3, pad, repeat, scaled_dot_product_attention,
  softmax, stack, sub, topk, tril, triu, where]

# Can drop a NaN or an Inf that the program expects, or gives the right limit for it.
discards: [__getitem__, __setitem__, clamp, clamp_max, clamp_min, isfinite, isinf, isnan, masked_fill, masked_select,
  nan_to_num, nanmean, nansum, sigmoid, tanh, where]

# Of those, the ones that can put the dtype's largest value in the place of an Inf.
saturates: [clamp, clamp_max, clamp_min, nan_to_num]

# Returns the indices of some elements. The margins of these choices are recorded, and those of comparisons.
chooses: [argmax, argmin, argsort, max, min, multinomial, sort, topk]
compares: [ge, gt, le, lt]

# Rounds to integers. A value half way between two may go to either, even from equal inputs.
quantises: [npu_dynamic_quant, npu_quant_matmul]

logarithm: [log, log10, log2]

# The shape of its result depends on the values that it is given.
counts_values: [argwhere, nonzero, unique, unique_consecutive, where]
