# Public functions that are not recorded, under the reason why. Names may hold `*`.
# A function whose schemas show that it neither returns nor changes a tensor needs no entry.

torch:
  reads or sets a setting, and returns no tensor of the model's:
    [are_deterministic_algorithms_enabled, autocast_*, clear_autocast_cache, compiled_with_cxx11_abi, get_*,
     init_num_threads, initial_seed, is_*, manual_seed, prepare_multiprocessing_environment, profiler_allow_*,
     read_vitals, seed, set_*, thread_safe_generator, use_deterministic_algorithms, vitals_enabled]
  works on code, types or Python numbers:
    [broadcast_shapes, classproperty, compile, import_ir_module*, merge_type_from_type_comment, parse_*,
     sparse.as_sparse_gradcheck, sym_*, typename, unify_type_list]
  runs a function of the user's, whose ops are recorded: [cond, fork, vmap, wait, while_loop]
  wraps or loads memory and computes nothing; the tensor is recorded where an op reads it:
    [from_dlpack, from_numpy, frombuffer, load, save, to_dlpack]
  is built from ops that are recorded: [sparse.sum, sparse.to_sparse_semi_structured]
  is the same function as one that is listed: [dsmm, hsmm, saddmm, spmm]
  only raises: [align_tensors, eig, lstsq, matrix_rank, solve, symeig]
  exists for torch's own tests and tracing: [_functional_*, _test_*]

tensor:
  returns a Python value or raw memory:
    [const_data_ptr, data_ptr, dim_order, has_names, is_*, ndimension, nelement, numpy, storage, storage_type, tolist,
     untyped_storage]
  changes no element: [record_stream, register_hook, register_post_accumulate_grad_hook, retain_grad, share_memory_]
  starts a backward pass, whose ops are recorded: [backward]
  does not support __torch_function__, and computes nothing; the tensor is recorded where an op reads it:
    [as_subclass, set_]
  was removed from torch, and only raises: [eig, lstsq, reinforce, solve, symeig]

functional:
  is a helper that the module imports: [assert_int_or_pair, boolean_dispatch, handle_torch_function, has_torch_function*]
  only calls an op that is listed:
    [grouped_mm, quantize_tensor*, scaled_addmm*, scaled_grouped_mm, scaled_mm, sigmoid, tanh, upsample,
     upsample_bilinear, upsample_nearest]

aten:
  exists for torch's own tests and tracing: [_functional_*, _test_*]
  changes no element: [record_stream, retain_grad]
