"""A small model, and backends and Inductor passes that miscompile one op. A factor of 1 makes them healthy."""

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.layers = nn.ModuleList([block(), block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def train(model):
    output = model(torch.randn(16, 8))
    output.square().mean().backward()
    return output.detach()


def path_of(node):
    """Of the innermost module that a node was traced in, such as "layers.1.mlp"."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("", None)}
    source = list(stack.values())[-1][0]
    return source.replace("._modules['", ".").replace("']", "")


def scale(graph, node, factor, multiply=aten.mul.Tensor):
    with graph.inserting_after(node):
        scaled = graph.call_function(multiply, (node, factor))
    node.replace_all_uses_with(scaled, delete_user_cb=lambda user: user is not scaled)
    scaled.meta.update(node.meta)


def scale_in(graph, target, place, factor, **more):
    for node in list(graph.nodes):
        if node.target == target and place in path_of(node):
            scale(graph, node, factor, **more)


def wrong_forward(place, factor):
    """Changes Dynamo's graph, and runs that as it is."""

    def backend(module, inputs):
        for part in module.modules():
            scale_in(part.graph, F.silu, place, factor, multiply=torch.mul)
            part.recompile()
        return module.forward

    return backend


def through_aot(forward=lambda graph: None, backward=lambda graph: None):
    def compiler(change):
        def compile_graph(module, inputs):
            change(module.graph)
            module.recompile()
            return make_boxed_func(module.forward)

        return compile_graph

    return aot_autograd(fw_compiler=compiler(forward), bw_compiler=compiler(backward))


def wrong_aot_forward(place, factor):
    return through_aot(forward=lambda graph: scale_in(graph, aten.silu.default, place, factor))


def wrong_backward(place, factor):
    return through_aot(backward=lambda graph: scale_in(graph, aten.silu_backward.default, place, factor))


def wrong_weight_gradient(place, factor):
    """Only the gradient of a linear layer's weight, which nothing else depends on."""

    def change(graph):
        for node in graph.output_node().args[0]:
            if node is not None and node.target == aten.t.default and path_of(node).endswith(place):
                scale(graph, node, factor)

    return through_aot(backward=change)


def wrong_fusion(place, factor):
    """A SiLU and the product after it, but only if nothing else reads the SiLU's result. A tap does."""

    def backend(module, inputs):
        for node in list(module.graph.nodes):
            if node.target is F.silu and place in path_of(node) and len(node.users) == 1:
                scale(module.graph, node, factor, multiply=torch.mul)
        module.recompile()
        return module.forward

    return backend


def wrong_inductor_pass(place, factor):
    """The options for Inductor. By then, a SiLU is a quotient or a product with a sigmoid."""

    def change(graph):
        for node in list(graph.nodes):
            is_forward = "nn_module_stack" in node.meta and node.meta.get("partitioner_tag") != "is_backward"
            if is_forward and node.target in (aten.sigmoid.default, aten.div.Tensor) and place in path_of(node):
                scale(graph, node, factor)

    return {"post_grad_custom_post_pass": change}
