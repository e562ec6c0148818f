"""Correct kernels pass, however they round, order their sums or break ties."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

from tests.support.kernel_faults import aten, backward, having, outcomes, randn, record

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def cancellation(dtype):
    x = randn(64, 128, dtype=dtype, grad=True)
    centred = x - x.mean(-1, keepdim=True)
    backward(centred.sum(-1))
    backward(F.layer_norm(x + 100, (128,)))
    backward(F.linear(torch.cat([x, -x], -1), torch.ones(4, 256, dtype=dtype)))
    backward(F.gelu(-x.abs() - 3))


def gradients_that_are_zero_in_theory(dtype):
    x = randn(32, 64, dtype=dtype, grad=True)
    x.softmax(-1).sum().backward()
    F.layer_norm(x, (64,)).sum().backward()
    image, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((4, 3, 8, 8), (5, 3, 3, 3), (5,)))
    backward(F.batch_norm(F.conv2d(image, weight, bias), None, None, training=True))


def confident_loss(dtype):
    labels = torch.arange(16)
    F.cross_entropy(randn(16, 50, dtype=dtype, grad=True) + 17 * F.one_hot(labels, 50), labels).backward()


def underflow_and_overflow(dtype):
    x = randn(32, 64, dtype=dtype, grad=True)
    backward((x * 1e-4) @ (x * 1e-4).T)
    (x * 20).softmax(-1).backward(randn(32, 64, dtype=dtype) * 1e-5)
    torch.exp(x * 40)


def masks(dtype):
    scores = randn(2, 16, 16, dtype=dtype, grad=True)
    for value in (-math.inf, torch.finfo(dtype).min, -1e4):
        backward((scores + torch.full((16, 16), value, dtype=dtype).triu(1)).softmax(-1))
    sees = torch.rand(16, 16) > 0.5
    sees[3] = False
    backward(F.scaled_dot_product_attention(scores[None], scores[None] * 2, scores[None] + 1, sees))


def scalars_on_an_edge(dtype):
    x = torch.tensor([0.1, 0.3, 0.7] * 20, dtype=dtype, requires_grad=True)
    backward(x.clamp(0.1, 0.7) * (x > 0.3) + (0.3 - x) * torch.tensor(0.123456))


def shared_inputs(dtype):
    x = randn(8, 8, dtype=dtype, grad=True)
    backward(x * x + x @ x + torch.cat([x, x, x])[4:12] + torch.addcmul(x, x, x) + torch.einsum("ij,kj->ik", x, x))


def views_and_writes(dtype):
    x = randn(6, 8, dtype=dtype, grad=True)
    y = x * 2
    y[1:3, ::2] = x[4:, :4]
    y.T[2].mul_(3)
    picked = y[torch.tensor([0, 0, 5]), None, ...].expand(3, 4, 8).relu()
    backward(picked.unflatten(-1, (2, 4)).to(torch.float64).float())
    torch.add(x.detach(), 1, alpha=2, out=torch.zeros(6, 8, dtype=dtype)).view(torch.int16)


def repeated_tokens(dtype):
    table = randn(8, 32, dtype=dtype, grad=True)
    backward(F.embedding(torch.randint(3, (400,)), table) + table[torch.randint(3, (400,))])


def small_terms_after_a_large_one(dtype):
    x, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((600, 32), (32,), (32,)))
    gradient = randn(32, dtype=dtype).repeat(600, 1) * torch.finfo(dtype).eps / 8
    gradient[0] = gradient[1].sign()
    F.layer_norm(x, (32,), weight, bias).backward(gradient)
    F.embedding(torch.zeros(600, dtype=torch.long), x).backward(gradient)


def equal_terms(dtype):
    image, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((3, 2, 90, 90), (4, 2, 1, 1), (4,)))
    F.conv2d(image, weight, bias).mean().backward()
    torch.full((4, 3000), 0.1, dtype=dtype) @ torch.full((3000, 4), 0.7, dtype=dtype)


def equal_terms_in_a_batch_norm(dtype):
    image, _, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((3, 2, 90, 90), (4, 2, 1, 1), (4,)))
    F.batch_norm(image, None, None, bias[:2], bias[2:], training=True).mean().backward()


def underflow_in_a_sum(dtype):
    for size in (3, 7):
        image, weight = randn(2, 4, 12, 12, dtype=dtype, grad=True), randn(4, 1, size, size, dtype=dtype) / 50
        output = F.conv2d(image, weight, groups=4)
        output.backward(torch.randn_like(output) * 3e-6)


def spectra(dtype):
    x = randn(4, 64, grad=True)
    backward(torch.fft.ifft(x.to(dtype).float()))  # a conjugated view of the forward transform


def recurrent(dtype):
    backward(nn.LSTM(8, 12, 2, dtype=dtype)(randn(10, 3, 8, dtype=dtype))[0])


def checkpointed(dtype):
    x = randn(8, 16, dtype=dtype, grad=True)
    backward(torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x, 0.2).tanh() * x, x, use_reentrant=False) + 1)


def grouped(dtype):
    x, weight = randn(32, 16, dtype=dtype, grad=True), randn(3, 16, 8, dtype=dtype, grad=True)
    if not hasattr(F, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm for the CPU")
    backward(F.grouped_mm(x, weight, offs=torch.tensor([8, 8, 32], dtype=torch.int32)))


PROGRAMS = [
    cancellation,
    gradients_that_are_zero_in_theory,
    confident_loss,
    underflow_and_overflow,
    masks,
    scalars_on_an_edge,
    shared_inputs,
    views_and_writes,
    repeated_tokens,
    small_terms_after_a_large_one,
    equal_terms,
    equal_terms_in_a_batch_norm,
    underflow_in_a_sum,
    spectra,
    recurrent,
    checkpointed,
    grouped,
]


def assert_quiet(dump):
    found = outcomes(dump)
    assert having("passed", found)
    harmless = ("it draws random numbers", "it returns uninitialised memory", "it did not return")
    assert {name: o.reason for name, o in found.items() if o.status != "passed" and o.reason not in harmless} == {}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_hard_cases_pass(tmp_path, request, program, dtype):
    if program is equal_terms_in_a_batch_norm and dtype.itemsize == 2 and torch.__version__ >= "2.16":
        request.applymarker(pytest.mark.xfail(reason="this release's kernel is far less exact, and `check` says so"))
    assert_quiet(record(tmp_path, lambda: program(dtype)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_sum_taken_one_term_at_a_time_passes(tmp_path, dtype):
    def mm(_, left, right):
        total = torch.zeros(len(left), right.size(1))
        for column, row in zip(left.float().T, right.float(), strict=True):
            total += column[:, None] * row
        return total.to(dtype)

    def program():
        backward(randn(8, 2048, dtype=dtype, grad=True) @ randn(2048, 8, dtype=dtype))
        return randn(8, 2048, dtype=dtype).abs() @ randn(2048, 8, dtype=dtype).abs()

    assert_quiet(record(tmp_path, program, {aten.mm: mm}))


@pytest.mark.parametrize("sharpness", [1, 8])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_attention_that_rounds_its_probabilities_passes(tmp_path, dtype, sharpness):
    def flash(kernel, query, key, value, *args, **kwargs):
        probabilities = (query.float() @ key.float().mT / 4).softmax(-1).to(dtype)
        return (probabilities.float() @ value.float()).to(dtype), kernel(query, key, value, *args, **kwargs)[1]

    def program():
        query, key, value = (randn(2, 2, 48, 16, dtype=dtype, grad=True) for _ in range(3))
        backward(F.scaled_dot_product_attention(query * sharpness, key, value + 3))

    assert_quiet(record(tmp_path, program, {aten._scaled_dot_product_flash_attention_for_cpu: flash}))


def last_wins(kernel, tensor, *args, **kwargs):
    """For ops along the last axis."""
    result = kernel(tensor.flip(-1), *args, **kwargs)
    last = tensor.size(-1) - 1
    return last - result if isinstance(result, torch.Tensor) else (result[0], last - result[1])


def last_wins_in_pooling(kernel, tensor, *args):
    values, indices = kernel(tensor.flip(-2, -1), *args)
    return values.flip(-2, -1), tensor[0, 0].numel() - 1 - indices.flip(-2, -1)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("op", "kernel", "variant"),
    [
        (lambda x: x.max(-1).values, aten.max, last_wins),
        (lambda x: x.topk(3).values, aten.topk, last_wins),
        (lambda x: x.topk(3, sorted=False).values, aten.topk, last_wins),
        (lambda x: x.sort().values, aten.sort, last_wins),
        (lambda x: x.gather(-1, x.argmax(-1, keepdim=True)), aten.argmax, last_wins),
        (lambda x: F.max_pool2d(x, 2), aten.max_pool2d_with_indices, last_wins_in_pooling),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[0], aten.max_pool2d_with_indices, last_wins_in_pooling),
    ],
)
def test_ties_may_be_broken_either_way(tmp_path, op, kernel, variant, dtype):
    gradients = []

    def program():
        x = torch.randint(4, (2, 3, 8, 16)).to(dtype).requires_grad_()
        backward(op(x))
        gradients.append(x.grad)

    assert_quiet(record(tmp_path / "first", program))
    assert_quiet(record(tmp_path / "last", program, {kernel: variant}))
    assert not torch.equal(*gradients)


def test_a_stable_sort_must_keep_the_order_of_ties(tmp_path):
    dump = record(tmp_path, lambda: torch.randint(4, (3, 16)).sort(stable=True), {aten.sort: last_wins})
    assert having("failed", outcomes(dump)) == ["Tensor.sort.0.forward"]


def test_a_gradient_penalty_raises_no_alarm(tmp_path):
    def program():
        x, layer = randn(8, 16, grad=True), nn.Linear(16, 4)
        (gradient,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        gradient.square().sum().backward()

    found = outcomes(record(tmp_path, program))
    assert found["Functional.linear.0.backward"].status == "passed"
    assert having("failed", found) == []


def test_an_inherited_nan_is_not_blamed_on_the_op_that_receives_it(tmp_path):
    def program():
        x = torch.tensor([[1.0, math.nan, 2.0], [1.0, math.inf, 3.0], [1.0, 2.0, 4.0]], requires_grad=True)
        backward(F.layer_norm(x, (3,)).softmax(-1) @ x)

    assert having("failed", outcomes(record(tmp_path, program))) == []
