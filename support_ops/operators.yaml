# Python's operators on tensors.

# Recorded under the name of the method that does the same.
renamed:
  __abs__: abs
  __add__: add
  __and__: bitwise_and
  __div__: div
  __eq__: eq
  __floordiv__: floor_divide
  __ge__: ge
  __gt__: gt
  __iadd__: add_
  __iand__: bitwise_and_
  __idiv__: div_
  __ifloordiv__: floor_divide_
  __ilshift__: bitwise_left_shift_
  __imod__: remainder_
  __imul__: mul_
  __invert__: bitwise_not
  __ior__: bitwise_or_
  __ipow__: pow_
  __irshift__: bitwise_right_shift_
  __isub__: sub_
  __itruediv__: div_
  __ixor__: bitwise_xor_
  __le__: le
  __lshift__: bitwise_left_shift
  __lt__: lt
  __matmul__: matmul
  __mod__: remainder
  __mul__: mul
  __ne__: ne
  __neg__: neg
  __or__: bitwise_or
  __pos__: positive
  __pow__: pow
  __radd__: add
  __rmul__: mul
  __rshift__: bitwise_right_shift
  __sub__: sub
  __truediv__: div
  __xor__: bitwise_xor

# No method takes the same arguments in the same order.
kept: [__getitem__, __setitem__, __rand__, __rfloordiv__, __rlshift__, __rmatmul__, __rmod__, __ror__, __rpow__,
  __rrshift__, __rsub__, __rtruediv__, __rxor__, __reversed__]

# Attributes that make a view.
properties: [H, T, data, imag, mH, mT, real]

# Other names for one computation. Alignment pairs them, and the other tables need only the name on the right.
synonyms:
  _log_softmax: log_softmax
  _safe_softmax: softmax
  _softmax: softmax
  _to_copy: to
  absolute: abs
  clip: clamp
  concat: cat
  concatenate: cat
  divide: div
  expit: sigmoid
  multiply: mul
  native_batch_norm: batch_norm
  native_dropout: dropout
  native_group_norm: group_norm
  native_layer_norm: layer_norm
  negative: neg
  nn_init_constant: fill
  nn_init_kaiming_uniform: uniform
  nn_init_normal: normal
  nn_init_uniform: uniform
  subtract: sub
  swapaxes: transpose
  swapdims: transpose
  true_divide: div
