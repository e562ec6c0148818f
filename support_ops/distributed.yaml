# Functions of torch.distributed.
[all_gather, all_gather_coalesced, all_gather_into_tensor, all_gather_single, all_reduce, all_reduce_coalesced,
 all_to_all, all_to_all_single, broadcast, gather, irecv, isend, recv, reduce, reduce_scatter,
 reduce_scatter_single, reduce_scatter_tensor, scatter, send]
