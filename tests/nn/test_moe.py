"""MoE against a dense sum over its experts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fastnlp_ds.nn import MoE
from tests.support import toy


@given(st.integers(0, 9), st.integers(1, 5), st.integers(0, 2), st.booleans(), st.booleans())
def test_the_layer_is_a_weighted_sum_of_its_experts(length, k, num_shared, normalize, masked):
    torch.manual_seed(length)
    layer = MoE(4, 3, num_experts=5, top_k=k, num_shared_experts=num_shared, normalize_weights=normalize).double()
    x = torch.randn(2, length, 4, dtype=torch.float64, requires_grad=True)
    mask = torch.rand(2, length) < (0.7 if masked else 1)
    found = layer(x, mask if masked else None)

    probabilities = (x @ layer.router.weight.T).softmax(-1)
    chosen = (probabilities >= probabilities.topk(k).values[..., -1:]) & mask[..., None]
    weights = probabilities * chosen
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30) if normalize and k > 1 else weights
    output = sum(expert(x) * weights[..., [number]] for number, expert in enumerate(layer.experts))
    output = output + sum(shared(x) for shared in layer.shared_experts) * mask[..., None]
    loss = 5 * (chosen[mask].double().mean(0) / k * probabilities[mask].mean(0)).sum() if mask.any() else output.sum()
    torch.testing.assert_close(tuple(found), (output, loss, chosen.sum((0, 1))))
    leaves = [x, *layer.parameters()]
    gradients = [torch.autograd.grad(out.square().sum() + aux, leaves) for out, aux in (found[:2], (output, loss))]
    torch.testing.assert_close(*gradients)


def test_autocast_and_compile_route_as_fp32_does():
    torch.manual_seed(0)
    layer, x = MoE(16, 8, num_experts=8), torch.randn(500, 16)
    with torch.autocast("cpu", torch.bfloat16):
        low = layer(x)
    assert torch.equal(low.tokens_per_expert, layer(x).tokens_per_expert)
    toy.assert_close(low.output, layer(x).output, 0.02)
    toy.assert_close(tuple(torch.compile(layer, backend="eager")(x)), tuple(layer(x)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MoE(4, num_experts=2), "either intermediate_size"),
        (lambda: MoE(4, num_experts=2, expert=nn.Linear(4, 4)), "a function that builds"),
        (lambda: MoE(4, 4, num_experts=2, top_k=3), "top_k must be"),
        (lambda: MoE(4, 4, num_experts=4, expert_parallel_size=3), "must divide"),
        (lambda: MoE(4, 4, num_experts=2)(torch.ones(2, 8)), r"takes \[..., 4\]"),
        (lambda: MoE(4, num_experts=2, expert=lambda: nn.Linear(4, 3))(torch.ones(2, 4)), "shape that it is given"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
