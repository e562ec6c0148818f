"""An imitation of `torch_npu.distributed.distributed_c10d`, on gloo, in which CPU tensors count as the NPU's.

It takes the same routes as torch_npu 2.6.0.post5, 2.7.1.post11, 2.10.0 and 2.13.0, under the same names and
parameters. It works only as that module: see hccl.py.

    ROUTE        batch_isend_irecv, uneven collectives       gather
    "direct"     the backend's methods                       a broadcast of shapes, then the backend's all-gather
    "custom op"  the same, through `npu_custom_dist` ops     the same
    "coalesced"  a batch is torch's isend and irecv          the backend's gather
"""

import itertools

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support import coalescing

ROUTE = "direct"
DAMAGE = None  # called with each tensor that the backend has received into

_library = torch.library.Library("npu_custom_dist", "FRAGMENT")
_library.define("wrap_inner(Tensor[] tensors, int launch) -> ()")
_library.impl("wrap_inner", lambda tensors, launch: _launches[launch](), "CPU")
_launches, _numbers = {}, itertools.count()


class _Backend:
    """ProcessGroupHCCL. Like its C++, it is out of sight of function modes and of the `c10d` ops."""

    def __init__(self, group):
        self.gloo = (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
        self.rank, self.size = self.gloo.rank(), self.gloo.size()

    def batch_isend_irecv(self, op_type, tensors, remote_rank_list):
        items = list(zip(op_type, tensors, remote_rank_list, strict=True))

        def start():  # HCCL has no tags
            return [(self.gloo.send if op == "isend" else self.gloo.recv)([t], peer, 0) for op, t, peer in items]

        return _launch(start, [t for op, t, _ in items if op == "irecv"], tensors)

    def allgather(self, outputs, inputs):
        return _launch(lambda: [self.gloo.allgather(outputs, inputs)], outputs[0])

    def gather(self, outputs, inputs, options):
        return _launch(lambda: [self.gloo.gather(outputs, inputs, options)], outputs[0] if outputs else [])

    def all_gather_into_tensor_uneven(self, output, input, sizes):
        sizes = sizes or [len(output) // self.size] * self.size

        def start():
            return [self.gloo.alltoall_base(output, torch.cat([input] * self.size), sizes, [len(input)] * self.size)]

        return _launch(start, [output], [output, input])

    def reduce_scatter_tensor_uneven(self, output, input, sizes, options):
        with torch._C.DisableTorchFunction():
            total = input.clone()
            own = total.split(sizes or len(input) // self.size)[self.rank]

        def start():
            return [self.gloo.allreduce([total], options.reduceOp)]

        return _launch(start, [output], [output, input], lambda: output.copy_(own))

    def alltoallvc(self, output, input, counts):
        sent, received = counts[self.rank * self.size :][: self.size], counts[self.rank :: self.size]
        return _launch(
            lambda: [self.gloo.alltoall_base(output.view(-1), input.view(-1), received, sent)], [output], [input]
        )


def _launch(start, received, op_inputs=None, finish=lambda: None):
    works = []
    with torch._C.DisableTorchFunction():
        if op_inputs and ROUTE != "direct":
            _launches[number := next(_numbers)] = lambda: works.extend(start())
            torch.ops.npu_custom_dist.wrap_inner(op_inputs, number)
            del _launches[number]
        else:
            works = start()

    def land():
        finish()
        for tensor in received if DAMAGE else ():
            DAMAGE(tensor)

    return coalescing.one_work(works, land)


def _finish(work, async_op):
    if async_op:
        return work
    work.wait()
    return None


def _batch_isend_irecv(p2p_op_list):
    group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
    if ROUTE == "coalesced":
        with c10d._coalescing_manager(group=group, device=device, async_ops=True) as manager:
            for item in p2p_op_list:
                item.op(item.tensor, item.peer, item.group, item.tag)
        return manager.works
    names, tensors = [item.op.__name__ for item in p2p_op_list], [item.tensor for item in p2p_op_list]
    peers = [dist.get_group_rank(group, item.peer) for item in p2p_op_list]
    return [_Backend(group).batch_isend_irecv(names, tensors, peers)]


def _gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
    if c10d._rank_not_in_group(group):
        return None
    is_root = dist.get_rank() == dst
    c10d._validate_output_list_for_rank(dist.get_rank(), dst, gather_list)
    if ROUTE == "coalesced":
        options = c10d.GatherOptions()
        options.rootRank = dist.get_group_rank(group or dist.group.WORLD, dst)
        return _finish(_Backend(group).gather([gather_list] if is_root else [], [tensor], options), async_op)
    shapes = [piece.size() for piece in gather_list] if is_root else [None] * dist.get_world_size(group)
    dist.broadcast_object_list(shapes, dst, group)
    if not is_root:
        gather_list = [torch.empty(shape, dtype=tensor.dtype).clone() for shape in shapes]  # for `.npu()`
    return _finish(_Backend(group).allgather([gather_list], [tensor]), async_op)


def _gather_object(obj, object_gather_list=None, dst=0, group=None):
    data, length = c10d._object_to_tensor(obj, "cpu", group)
    count, is_root = dist.get_world_size(group), dist.get_rank() == dst
    all_lengths = torch.zeros(count, dtype=torch.long)
    lengths = [all_lengths[at].unsqueeze(dim=0) for at in range(count)]
    c10d.all_gather(lengths, length, group=group)
    longest = int(max(lengths).item())
    data.resize_(longest)
    pieces = None
    if is_root:
        whole = torch.empty(longest * count, dtype=torch.uint8)
        pieces = [whole[longest * at : longest * (at + 1)] for at in range(count)]
    _gather(data, gather_list=pieces, dst=dst, group=group)
    for at, piece in enumerate(pieces or ()):
        object_gather_list[at] = c10d._tensor_to_object(piece.type(torch.uint8), lengths[at], group)


def _reduce_scatter_tensor_uneven(
    output, input, input_split_sizes=None, op=dist.ReduceOp.SUM, group=None, async_op=False
):
    options = c10d.ReduceScatterOptions()
    options.reduceOp = op
    return _finish(_Backend(group).reduce_scatter_tensor_uneven(output, input, input_split_sizes, options), async_op)


def _all_gather_into_tensor_uneven(output, input, output_split_sizes=None, group=None, async_op=False):
    return _finish(_Backend(group).all_gather_into_tensor_uneven(output, input, output_split_sizes), async_op)


def _all_to_all_vc(output, input, send_count_matrix, group=None, async_op=False):
    counts = [int(count) for row in send_count_matrix for count in row]
    return _finish(_Backend(group).alltoallvc(output, input, counts), async_op)
