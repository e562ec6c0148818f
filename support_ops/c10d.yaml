# The dispatcher's ops through which every collective passes, whether Python or C++ starts it.
#   op       its name in distributed.yaml
#   slots    that op's positional arguments, in terms of this one's; `x.0` is the only item of the list x
#   callers  functions of torch.distributed that are built on it, and give it their name
_allgather_base_: {op: all_gather_into_tensor, slots: [output_tensor, input_tensor], callers: [all_gather_object]}
_reduce_scatter_base_: {op: reduce_scatter_tensor, slots: [output_tensor, input_tensor, reduce]}
allgather_: {op: all_gather, slots: [output_tensors.0, input_tensors.0],
  callers: [all_gather_object, gather_object]}
allgather_coalesced_: {op: all_gather_coalesced, slots: [output_lists, input_list]}
allgather_into_tensor_coalesced_: {op: all_gather_into_tensor, slots: [outputs, inputs]}
allreduce_: {op: all_reduce, slots: [tensors.0, reduce]}
allreduce_coalesced_: {op: all_reduce_coalesced, slots: [tensors, reduce]}
alltoall_: {op: all_to_all, slots: [output_tensors, input_tensors]}
alltoall_base_: {op: all_to_all_single, slots: [output, input, output_split_sizes, input_split_sizes]}
barrier: {op: barrier, slots: []}
broadcast_: {op: broadcast, slots: [tensors.0, root], callers: [broadcast_object_list, scatter_object_list]}
gather_: {op: gather, slots: [input_tensors.0, output_tensors.0, root], callers: [gather_object]}
gather_into_tensor_: {op: gather_into_tensor, slots: [output_tensor, input_tensor, root]}
monitored_barrier_: {op: monitored_barrier, slots: []}
recv_: {op: irecv, slots: [tensors.0, peer], callers: [recv, recv_object_list]}
recv_any_source_: {op: irecv, slots: [tensors.0, peer], callers: [recv, recv_object_list]}
reduce_: {op: reduce, slots: [tensors.0, root, reduce]}
reduce_scatter_: {op: reduce_scatter, slots: [output_tensors.0, input_tensors.0, reduce]}
reduce_scatter_tensor_coalesced_: {op: reduce_scatter_tensor, slots: [outputs, inputs, reduce]}
scatter_: {op: scatter, slots: [output_tensors.0, input_tensors.0, root], callers: [scatter_object_list]}
send: {op: isend, slots: [tensors.0, peer], callers: [send, send_object_list]}
