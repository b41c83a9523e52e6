"""Work on many tensors at once gives what it gives on each."""

import random

import pytest
import torch

from fastnlp_ds.devices import foreach


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_types_and_shapes(seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes, dtypes = [(), (0,), (7,), (3, 5), (40, 90)], [torch.float32, torch.bfloat16, torch.float16]
    tensors = [(torch.randn(chance.choice(shapes), generator=generator) * 4000).t() for _ in range(20)]
    tensors = [tensor.to(chance.choice(dtypes)) for tensor in tensors]  # whose norms fp16 cannot hold
    before = [tensor.clone() for tensor in tensors]
    expected = sum(tensor.double().square().sum() for tensor in tensors)
    assert float(sum(foreach.squared_norms(tensors))) == pytest.approx(float(expected), rel=1e-5)

    foreach.zero_unless(tensors, torch.tensor(True))
    foreach.multiply(tensors, 0.5)
    foreach.multiply(tensors, torch.tensor(0.5))
    assert all(torch.equal(now, earlier / 4) for now, earlier in zip(tensors, before, strict=True))

    for tensor in tensors:
        tensor.fill_(chance.choice([torch.nan, torch.inf, -1.0]))
    foreach.zero_unless(tensors, torch.tensor(False))
    assert not any(tensor.any() for tensor in tensors)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float16, 2e-8), (torch.float16, 2e-6), (torch.bfloat16, 2.003e-3)]
)
def test_a_factor_is_not_rounded_to_16_bits(dtype, factor):
    values = torch.linspace(1e4, 6e4, 100).to(dtype)
    expected = (values.float() * factor).to(dtype)
    foreach.multiply([values], factor)
    assert torch.equal(values, expected)
