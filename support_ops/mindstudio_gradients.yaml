# mindstudio-probe's backward record of an op shows the last autograd node that the call made, whose gradients are
# those of the op's inputs only if the call made no other node. These are the ops for which that is so. Names are base
# names (see op_facts.base_name).

# The node has a gradient for each tensor among the inputs, in their order.
in_order: [abs, add, avg_pool2d, avg_pool3d, bmm, cat, celu, clamp, conv1d, conv2d, conv3d, conv_transpose2d, cos, cumsum,
  div, elu, erf, exp, gelu, hardsigmoid, hardswish, hardtanh, leaky_relu, log, log1p, log_softmax, max_pool2d, maximum,
  mean, minimum, mish, mm, mse_loss, mul, neg, pow, reciprocal, relu, relu6, rsqrt, sigmoid, silu, sin, softmax, softplus,
  sqrt, square, stack, sub, sum, tanh, addmm]

# The slot of each of the node's gradients.
by_slot:
  Functional.batch_norm: ["0", "3", "4"]
  Functional.dropout: ["0"]
  Functional.embedding: ["1"]
  Functional.group_norm: ["0", "2", "3"]
  Functional.layer_norm: ["0", "2", "3"]
  Tensor.masked_fill: ["0"]

# The same, but only for matrices. A trailing T marks a gradient that the node has transposed. The first list of the
# right length applies.
for_matrices:
  linear: [["2", "0", "1T"], ["0", "1T"]]
  matmul: [["0", "1"]]
