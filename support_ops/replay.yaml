# What replay needs to know about particular ops; docs/check.md explains the method.
# Names carry no prefix, trailing underscore or `_foreach_` (see op_facts.base_name), and may hold `*`.

# Listed ops that are never called, under the reason why.
refused:
  touches files or runs code: [from_file, apply, map, map2, module_load, get_gradients]
  reads memory outside its arguments:
    [as_strided*, _reshape_alias*, set, set_data, slice_inverse, _resize_output, _unsafe_index*, _unsafe_masked_index*,
     _cummax_helper, _cummin_helper, _sobol_*, _*batch_dim, _make_dual*, _unpack_dual, _fw_primal*, _efficientzerotensor]
  works on sparse, nested, packed or quantised tensors:
    ["*sparse*", "*nested*", "*jagged*", "*quantiz*", _dyn_quant_*, "fbgemm_*", "*mkldnn*", "*int4pack*", "*int8pack*", _cslt_*,
     _convert_indices_*, _scaled_mm*, _scaled_grouped_mm*]
  belongs to one vendor's library: ["*cudnn*", "miopen_*", "*mps*", _triton_*, _nnpack_*]
  has several correct results, which differ in sign or order:
    ["*linalg_eig", "*linalg_eigh", "*linalg_eigvals", "*svd", linalg_qr, qr, geqrf]
  draws random numbers: [_philox_*]

# They work out positions in their own dtype, so in 16 bits a correct kernel may read or count a neighbour.
imprecise_positions: ["grid_sample*", histc]

# Their result depends on the dtype itself, so they are run in the recorded one. So is `view(dtype)`.
bit_level: [nextafter, nan_to_num, hash_tensor]

# Under autocast they may return float32, yet run some of their kernels in the lower dtype.
partly_autocast: [cross_entropy, cross_entropy_loss, linear_cross_entropy, bilinear, "gru*", "lstm*", "rnn_*", affine_grid,
  cov, corrcoef]

# Drops elements at random and scales the rest. The value says whether each element is drawn on its own.
dropouts: {dropout: true, dropout1d: false, dropout2d: false, dropout3d: false, feature_dropout: false}

# Ops that pick elements, and so may break ties either way: the slot and default of `dim`, or the pooled axes.
selections:
  argmax: &reduces {slot: "1", default: null}
  argmin: *reduces
  amax: *reduces
  amin: *reduces
  max: *reduces
  min: *reduces
  cummax: *reduces
  cummin: *reduces
  median: *reduces
  nanmedian: *reduces
  mode: {slot: "1", default: -1}
  sort: &orders {slot: "1", default: -1, distinct: true}
  argsort: *orders
  msort: {slot: "1", default: 0}
  kthvalue: {slot: "2", default: -1}
  topk: {slot: "2", default: -1, distinct: true, sorted_slot: "4"}
  "*max_pool1d*": {pooled: 1}
  "*max_pool2d*": {pooled: 2}
  "*max_pool3d*": {pooled: 3}

# How the kernels that an op is made of may round. A kernel that is not named here may round its operands and
# its intermediate values to the op's dtype.
kernels:
  # Moves, picks or compares elements. So do the views, indexing and casts of traits.yaml.
  exact: [_local_scalar_dense, _unique*, abs, all, amax, amin, aminmax, any, argmax, argmin, cat, ceil, clamp, clamp_max,
    clamp_min, constant_pad_nd, copy, copysign, count_nonzero, cummax, cummin, diag_embed, diagonal_backward, embedding,
    "*empty*", eq, eye, fill, flip, floor, fmax, fmin, full, full_like, ge, gt, hardtanh, hardtanh_backward, im2col,
    index_fill, isin, isinf, isnan, isneginf, isposinf, kthvalue, le, lift_fresh, "logical_*", lt, masked_fill,
    masked_scatter, max, "*max_pool?d", "max_pool?d_with_indices", maximum, median, min, minimum, mode, nan_to_num, ne, neg,
    new_full, new_ones, new_zeros, nonzero, ones, ones_like, pixel_shuffle, pixel_unshuffle, "re*_pad?d", relu, repeat,
    roll, scalar_tensor, scatter, searchsorted, select_backward, select_scatter, sgn, sign, signbit, slice_backward,
    slice_scatter, sort, stack, threshold, threshold_backward, topk, tril, triu, trunc, "unique*", "upsample_nearest?d",
    where, zero, zeros, zeros_like]

  # Computes in float32 or better, and rounds each result once.
  rounds_once: [add, addmm, addmv, baddbmm, bmm, convolution, convolution_backward, cos, cumsum, div, dot, erf,
    exp, gelu, gelu_backward, layer_norm, leaky_relu, leaky_relu_backward, linalg_vector_norm, log, mean, mm, mul, mv,
    reciprocal, rsub, sigmoid, sigmoid_backward, silu, silu_backward, sin, softmax, _softmax_backward_data, sqrt, sub, sum,
    tanh, tanh_backward]

  # Works element by element, though torch does not tag every form of it so.
  pointwise: [add, addcdiv, addcmul, div, elu, elu_backward, gelu, gelu_backward, leaky_relu, leaky_relu_backward, lerp,
    mul, rsub, silu, silu_backward, softplus, softplus_backward, sub]

  # Torch's own kernels add up these outputs in the op's dtype, with an error that grows with the number of terms.
  # For each output, what those terms are; kernels.py counts them.
  sums_in_dtype:
    convolution: [transposed_taps]
    convolution_backward: [taps, batch]
    native_layer_norm_backward: [null, rows, rows]
    embedding_dense_backward: &scattered [repeats]
    _embedding_bag_backward: *scattered
    index_add: *scattered
    scatter_add: *scattered
    scatter_reduce: *scattered
    "*max_pool?d*_backward": *scattered
    index_put: *scattered  # these three only with `accumulate`
    _index_put_impl: *scattered
    put: *scattered
    "*upsample_*_backward": &gathered [shrinkage]
    "re*_pad?d_backward": *gathered
    unfold_backward: *gathered
    col2im: [taps]
    "avg_pool?d_backward": [taps]

  # Adds a term to 1 or takes it from 1, so a result near zero is accurate only next to 1, or next to the
  # first argument, by which it is then multiplied.
  absolute_error:
    one: [log_softmax, logsumexp, _logcumsumexp, "binary_cross_entropy*", "log_sigmoid*", soft_margin_loss, _ctc_loss,
      elu, celu, lgamma, digamma]
    first: [gelu, gelu_backward, silu_backward, mish, mish_backward, softplus, hardswish, hardswish_backward]

  # May round float32 operands to TF32 when the run's settings allow it.
  matmuls: [addbmm, addmm, addmv, baddbmm, bmm, dot, mm, mv]
  convolutions: [convolution, convolution_backward]
