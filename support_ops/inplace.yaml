# Which arguments a call changes, by slot. Ops of torch.ops also declare theirs in their schemas.

# Any op whose name ends in one underscore, or that is called with this flag set, changes this slot.
underscore: "0"
flag: inplace
# Any op changes what it is given under this keyword.
destination: out

# Further slots, by an op's full name or else its name without the prefix. With `when`, only if that slot is
# set to something true; `default` stands in where it was not given.
ops:
  __setitem__: {slots: ["0"]}

  Functional.batch_norm: {slots: ["1", "2"], when: "5"}
  Functional.instance_norm: {slots: ["1", "2"], when: "5", default: true}
  batch_norm: {slots: ["3", "4"], when: "5"}
  instance_norm: {slots: ["3", "4"], when: "5"}
  native_batch_norm: {slots: ["3", "4"], when: "5"}
  _native_batch_norm_legit: {slots: ["3", "4"], when: "5"}
  _batch_norm_impl_index: {slots: ["3", "4"], when: "5"}
  cudnn_batch_norm: {slots: ["3", "4"], when: "5"}
  miopen_batch_norm: {slots: ["3", "4"], when: "5"}
  batch_norm_update_stats: {slots: ["1", "2"]}
  batch_norm_gather_stats: {slots: ["3", "4"]}
  batch_norm_gather_stats_with_counts: {slots: ["3", "4"]}
  fused_moving_avg_obs_fake_quant: {slots: ["3", "4", "5", "6"]}

  Functional.embedding: {slots: ["1"], when: "3"}  # max_norm
  Functional.embedding_bag: {slots: ["1"], when: "3"}

  _fused_adam_: {slots: ["1", "2", "3", "4"]}
  _fused_adamw_: {slots: ["1", "2", "3", "4"]}
  _fused_adagrad_: {slots: ["1", "2", "3"]}
  _fused_sgd_: {slots: ["1", "2"]}
  _amp_foreach_non_finite_check_and_unscale_: {slots: ["1"]}
  _amp_update_scale_: {slots: ["1"]}
