# Where an op on DTensors computes each rank's result from that rank's shards alone.

# If all its tensors have one shape and one placement.
elementwise: [abs, add, addcdiv, addcmul, cos, div, elu, erf, exp, gelu, leaky_relu, lerp, log, mish, mul, neg, pow,
  reciprocal, relu, rsqrt, sigmoid, silu, sin, softplus, sqrt, square, sub, tanh]

# If, along each axis of the mesh, its tensors are placed as in one of these plans. A number is the axis that is
# sharded, counted from the end.
plans:
  linear:
    # By columns.
    - {"0": whole, "1": -2, "2": -1, out.0: -1, grad.out.0: -1, grad.0: partial, grad.1: -2, grad.2: -1}
    # By rows. With a bias, each rank adds only its share of it.
    - {"0": -1, "1": -1, out.0: partial, grad.out.0: whole, grad.0: -1, grad.1: -1}
