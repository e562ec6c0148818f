# The collectives of torch.distributed, under names that are the same in every release of torch.
#   pattern   how data moves between the ranks; by default, the op's own name
#   sends     the slot that other ranks get
#   receives  the slot that is written to
all_gather: {sends: "1", receives: "0"}
all_gather_coalesced: {pattern: all_gather, sends: "1", receives: "0"}
all_gather_into_tensor: {pattern: all_gather, sends: "1", receives: "0"}
all_reduce: {sends: "0", receives: "0"}
all_reduce_coalesced: {pattern: all_reduce, sends: "0", receives: "0"}
all_to_all: {sends: "1", receives: "0"}
all_to_all_single: {pattern: all_to_all, sends: "1", receives: "0"}
broadcast: {sends: "0", receives: "0"}
gather: {sends: "0", receives: "1"}
gather_into_tensor: {pattern: gather, sends: "1", receives: "0"}
irecv: {pattern: recv, receives: "0"}
isend: {pattern: send, sends: "0"}
recv: {receives: "0"}
reduce: {sends: "0", receives: "0"}
reduce_scatter: {sends: "1", receives: "0"}
reduce_scatter_tensor: {pattern: reduce_scatter, sends: "1", receives: "0"}
scatter: {sends: "1", receives: "0"}
send: {sends: "0"}

# DDP's averaging as a whole, by parameter. The all-reduces of its buckets have records of their own.
reduce_gradients: {pattern: all_reduce, sends: grad, receives: grad}

# These have no tensors. An object travels as pickled bytes, which are not kept.
barrier: {}
monitored_barrier: {pattern: barrier}
all_gather_object: {pattern: objects}
broadcast_object_list: {pattern: objects}
gather_object: {pattern: objects}
scatter_object_list: {pattern: objects}
recv_object_list: {pattern: recv}
send_object_list: {pattern: send}
