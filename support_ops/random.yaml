# Ops that draw random numbers only for some arguments: the position and keyword of their rate, and the rate
# at which they draw none.

# `seed_all(rm_dropout=True)` sets these rates to `off`.
builtins:
  alpha_dropout: &plain {position: 1, keyword: p, "off": 0.0}
  alpha_dropout_: *plain
  dropout: *plain
  dropout_: *plain
  feature_alpha_dropout: *plain
  feature_alpha_dropout_: *plain
  feature_dropout: *plain
  feature_dropout_: *plain
  native_dropout: *plain
  scaled_dot_product_attention: {position: 4, keyword: dropout_p, "off": 0.0}
  npu_fusion_attention: &kept {position: 9, keyword: keep_prob, "off": 1.0}
  npu_fusion_attention_v2: {position: 11, keyword: keep_prob, "off": 1.0}
  npu_fusion_attention_v3: *kept
  gru: &recurrent {position: 5, keyword: dropout, "off": 0.0, shifts_when_packed: true}
  lstm: *recurrent
  rnn_relu: *recurrent
  rnn_tanh: *recurrent

# Python functions built on those.
functions:
  dropout1d: *plain
  dropout2d: *plain
  dropout3d: *plain
  multi_head_attention_forward: {position: 10, keyword: dropout_p, "off": 0.0}
  rrelu: {position: 3, keyword: training, "off": false}
