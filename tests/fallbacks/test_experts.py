"""Sorting tokens by expert and back, and the weight gradient of the grouped matmul."""

import pytest
import torch

from probe import fallbacks as ops


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_vendors_example_of_permuting():
    tokens, experts = torch.tensor([[1.0], [2], [3], [0]]), torch.tensor([[0, 4], [4, 3], [4, 2], [1, 1]])
    permuted, rows = ops.npu_moe_token_permute(tokens, experts, experts.numel())
    assert permuted.flatten().tolist() == [1, 0, 0, 3, 2, 1, 2, 3]
    assert (rows.tolist(), rows.dtype) == ([0, 5, 6, 4, 7, 3, 1, 2], torch.int32)
    assert torch.equal(ops.npu_moe_token_unpermute(permuted, rows, torch.full((4, 2), 0.5)), tokens)


@pytest.mark.parametrize("kept", [None, 0, 7, -2, 100])
@pytest.mark.parametrize("shape", [(9,), (9, 3)])
def test_permuting_and_back_by_loops(kept, shape):
    tokens, experts = torch.randn(9, 4), torch.randint(4, shape)
    probs = torch.rand(9, experts.numel() // 9)
    copies = sorted((int(e), t, k) for t in range(9) for k, e in enumerate(experts[t].reshape(-1)))[: kept or None]
    permuted, rows = ops.npu_moe_token_permute(tokens, experts, kept)
    assert torch.equal(permuted, torch.stack([tokens[t] for _, t, _ in copies]))

    processed, merged, apart = torch.randn_like(permuted), torch.zeros(9, 4), torch.zeros(*probs.shape, 4)
    for row, (_, t, k) in zip(processed, copies, strict=True):
        merged[t] += probs[t, k] * row
        apart[t, k] = row
    torch.testing.assert_close(ops.npu_moe_token_unpermute(processed, rows, probs), merged)
    assert torch.equal(ops.npu_moe_token_unpermute(processed, rows), apart.flatten(0, 1))


def test_the_gradients_of_a_tokens_copies_are_rounded_once():
    tokens = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    ops.npu_moe_token_permute(tokens, torch.arange(5).view(1, 5))[0].backward(
        torch.tensor([[256.0], [1], [1], [1], [1]]).bfloat16()
    )
    assert tokens.grad.item() == 260


@pytest.mark.parametrize(("group_list", "list_type"), [([2, 2, 7], 0), ([2, 0, 5], 1)])
def test_cutting_the_summed_axis_gives_the_weight_gradient(group_list, list_type):
    x, weight, arriving = torch.randn(7, 3), torch.randn(3, 3, 4, requires_grad=True), torch.randn(7, 4)
    torch.einsum("tk,tkn->tn", x, weight[[0, 0, 2, 2, 2, 2, 2]]).backward(arriving)
    groups = {"group_list": torch.tensor(group_list), "group_list_type": list_type, "group_type": 2}
    (found,) = ops.npu_grouped_matmul([x.T], [arriving], split_item=3, **groups)
    torch.testing.assert_close(found, weight.grad)
    apart = ops.npu_grouped_matmul([x.T], list(arriving.split([2, 0, 5])), **groups)
    torch.testing.assert_close(torch.stack(apart), weight.grad)
