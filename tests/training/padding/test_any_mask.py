"""Seeded random masks and groups: the real tokens' states and all gradients are those of the padded call."""

import numpy as np
import pytest
import torch

from fastnlp_ds.hf.stacks import Call, stacks_in
from fastnlp_ds.training.attention import packing
from fastnlp_ds.training.padding.filling import Filling
from fastnlp_ds.training.padding.tokens import Tokens
from fastnlp_ds.training.padding.unpadding import Plan, Way
from tests.support import flash, padding


def drawn_mask(random, num_rows):
    width = random.integers(2, 12)
    ends = np.sort(random.integers(width, size=(2, num_rows, 1)), axis=0)
    real = (ends[0] * random.integers(2) <= np.arange(width)) & (np.arange(width) <= ends[1])
    real &= random.random(real.shape) > 0.2 * random.integers(2)
    real[np.arange(num_rows), ends[1, :, 0]] = True
    return real


@pytest.mark.parametrize(
    ("kind", "way"), [("Bert", Way.PACKED), ("Llama", Way.PACKED), ("T5", Way.PACKED), ("Bart", Way.GROUPS)]
)
def test_any_mask_in_any_groups(kind, way):
    check(kind, way)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["ModernBert", "Llama", "T5"])
def test_any_mask_in_groups_that_are_rounded_up(kind, implementation, monkeypatch):
    monkeypatch.setattr(packing, "rounded_shape", lambda num_rows, length, _: (num_rows + 1, length + 3))
    check(kind, Way.PACKED, attn_implementation=implementation)


@pytest.mark.parametrize(("kind", "has_kernel"), [("ModernBert", True), ("Llama", True), ("Bart", True), ("T5", False)])
def test_any_mask_in_the_simulated_kernel_of_cuda(kind, has_kernel):
    with flash.simulated() as calls:
        check(kind, Way.PACKED)
    assert len(calls) >= 12 if has_kernel else not calls


def check(kind, way, **settings):
    torch.manual_seed(0)
    stack = stacks_in(padding.backbone(kind, **settings))[-1]
    weights = list(stack.layers.parameters())
    for seed in range(8):
        random = np.random.default_rng(seed)
        num_rows = int(random.integers(1, 6))
        tokens = Tokens(
            drawn_mask(random, num_rows), Tokens(drawn_mask(random, num_rows)) if stack.is_decoder else None
        )
        mask = torch.from_numpy(tokens.real)
        given = {"input_ids": torch.randint(1, padding.NUM_WORDS, mask.shape), "attention_mask": mask.long()}
        if tokens.source:
            given["encoder_hidden_states"] = torch.randn(*tokens.source.real.shape, padding.WIDTH)
            given["encoder_attention_mask"] = torch.from_numpy(tokens.source.real).long()
        call = Call(stack.model.forward, given, 0)
        numbers = random.integers(3, size=num_rows)
        groups = [np.flatnonzero(numbers == number) for number in set(numbers)]
        filling = Filling()
        results = []
        for outputs in (call(), Plan(way, tokens, groups).run(stack, call, filling)):
            states = outputs[0][mask]
            results.append((states, torch.autograd.grad(states.sin().mean(), weights, retain_graph=True)))
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
        assert not filling.take_flag()
        outputs[0].sin().sum().backward()
        assert filling.take_flag() == (Plan(way, tokens, groups).num_places < mask.numel())
