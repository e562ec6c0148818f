# How an op passes on the errors of its inputs. Each heading is a rule of probe/analysis/tolerances.py.
# Names are base names (see op_facts.base_name); capitalised ones are module classes, for dumps without ops.
# Views and casts follow `linear`, and whatever is not named here follows `unknown`.

linear: [__reversed__, __rsub__, add, cat, column_stack, conj, constant_pad_nd, copy, diag, diag_embed, dropout, dropout1d,
  dropout2d, dropout3d, dstack, fill, flip, hstack, lerp, masked_fill, masked_scatter, neg, npu_confusion_transpose, pad,
  pixel_shuffle, pixel_unshuffle, positive, repeat, roll, rsub, select_scatter, slice_scatter, stack, sub, tile, tril,
  triu, vstack, where, __setitem__, Dropout, Flatten, Identity, Aten.fsdp.all_gather_copy_in, Aten.fsdp.chunk_cat,
  Aten.fsdp.split_with_sizes_copy]

gather: [__getitem__, embedding, embedding_bag, fold, gather, im2col, index, index_add, index_copy, index_put,
  index_select, interpolate, masked_select, npu_moe_token_permute, repeat_interleave, scatter, scatter_add, take,
  take_along_dim, Embedding]

sum: [all_reduce, cumsum, nansum, sum, sum_to_size, trace]
mean: [adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, avg_pool1d, avg_pool2d, avg_pool3d, mean, nanmean,
  AdaptiveAvgPool2d, AvgPool2d]

elementwise_product: [_amp_foreach_non_finite_check_and_unscale, mul, outer, square]
elementwise_product_added: [addcmul]
matrix_product: [bmm, dot, inner, linalg_matmul, linear, matmul, mm, mv, npu_linear, Conv1D, Linear]
matrix_product_added: [addbmm, addmm, addmv, baddbmm]
convolution: [conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, convolution, Conv1d, Conv2d,
  Conv3d]
contraction: [__rmatmul__, _grouped_mm, bilinear, einsum, npu_grouped_matmul, tensordot]

# Slope and curvature are at most about 1.
smooth: [asinh, atan, celu, cos, elu, erf, erfc, fast_gelu, gelu, logsigmoid, mish, npu_fast_gelu, sigmoid, silu, sin,
  softplus, softsign, tanh, tanhshrink, GELU, SiLU, Sigmoid, Tanh]

# Continuous, but the gradient jumps where two values tie.
rectifier: [leaky_relu, prelu, relu, relu6, LeakyReLU, ReLU, ReLU6]
kinked: [abs, adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d, amax, amin, aminmax, clamp, clamp_max,
  clamp_min, cummax, cummin, hardsigmoid, hardswish, hardtanh, max, max_pool1d, max_pool1d_with_indices, max_pool2d,
  max_pool2d_with_indices, max_pool3d, max_pool3d_with_indices, maximum, min, minimum, selu, softshrink, MaxPool2d]
ranking: [kthvalue, median, msort, sort, topk]

# The value itself jumps.
stepped: [argmax, argmin, argsort, bucketize, ceil, eq, fake_quantize_per_channel_affine,
  fake_quantize_per_tensor_affine, floor, floor_divide, fmod, frac, ge, gt, hardshrink, heaviside, histc, le, lt, ne,
  npu_dynamic_quant, remainder, round, searchsorted, sgn, sign, threshold, trunc]

exponential: [__rpow__, cosh, exp, exp2, expm1, sinh]
power: [pow]
quotient: [div]
quotient_added: [addcdiv]
singular: [__rtruediv__, reciprocal, rsqrt]
root: [sqrt]
logarithm: [log, log10, log1p, log2]

# Nothing in a summary bounds how much these amplify, so they are judged only on inputs that agree bit for bit.
ill_conditioned: [_fused_adagrad, _fused_adam, _fused_adamw, acos, acosh, angle, asin, atan2, atanh, cholesky, cumprod,
  det, erfinv, inverse, linalg_cholesky, linalg_det, linalg_eig, linalg_eigh, linalg_inv, linalg_lstsq, linalg_pinv,
  linalg_qr, linalg_slogdet, linalg_solve, linalg_solve_triangular, linalg_svd, logdet, logit, npu_apply_adam_w,
  pinverse, prod, qr, slogdet, svd, tan]

softmax: [log_softmax, logsumexp, npu_scaled_masked_softmax, softmax, softmin, LogSoftmax, Softmax]
normalisation: [layer_norm, normalize, npu_add_rms_norm, npu_rms_norm, rms_norm, LayerNorm, RMSNorm]
channel_normalisation: [batch_norm, group_norm, instance_norm, BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm]
attention: [npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2, npu_fusion_attention,
  npu_fusion_attention_v2, npu_fusion_attention_v3, npu_incre_flash_attention, npu_prompt_flash_attention,
  scaled_dot_product_attention]
loss: [binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, mse_loss, nll_loss,
  smooth_l1_loss, BCEWithLogitsLoss, CrossEntropyLoss, MSELoss]
