"""Products and SiLUs that backward computes again."""

import contextlib
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastnlp_ds import lm
from fastnlp_ds.lm.shortcuts import activations
from fastnlp_ds.tensors import saving_hooks
from fastnlp_ds.training.rows import budget
from tests.support import lm as tiny


@pytest.fixture(autouse=True)
def wide_enough(monkeypatch):
    monkeypatch.setattr(activations, "_LEAST_SECONDS_ON_CPU", 0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", [tiny.tied, tiny.capped, tiny.windowed, tiny.absolute, tiny.experts, tiny.dora])
def test_the_gradients_stay_bit_for_bit(build, autocast, monkeypatch):
    found = []
    for block in (activations.fewer_kept, contextlib.nullcontext):
        monkeypatch.setattr(activations, "fewer_kept", block)
        model = tiny.seeded(build).train()
        with torch.autocast("cpu", enabled=autocast):
            loss = lm.CausalLM(model).train_step(**lm.pack(tiny.rows(4)))["loss"]
        found.append(torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad]))
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_the_outputs_of_norms_and_gates_are_freed_before_backward_and_the_rest_with_the_loss():
    model, seen = tiny.seeded(tiny.tied), {}
    layer = model.model.layers[1]
    for module in (layer.mlp.act_fn, layer.mlp.down_proj, layer.mlp.up_proj, layer.self_attn.q_proj):
        module.register_forward_pre_hook(lambda m, args: seen.update({m: StorageWeakRef(args[0].untyped_storage())}))
    loss = weakref.ref(kept := lm.CausalLM(model).train_step(**lm.pack(tiny.rows(3)))["loss"])
    assert [module for module, storage in seen.items() if not storage.expired()] == [layer.mlp.act_fn]
    del kept
    assert loss() is None and seen[layer.mlp.act_fn].expired()


def test_a_small_pass_has_no_hooks_unless_memory_is_tight(monkeypatch):
    monkeypatch.undo()
    model, hooks = lm.CausalLM(tiny.seeded(tiny.tied)), []
    model.model.model.norm.register_forward_hook(lambda *_: hooks.append(saving_hooks()))
    for is_tight in (False, True):
        monkeypatch.setattr(budget, "is_tight", lambda *_, is_tight=is_tight: is_tight)
        model.train_step(**lm.pack(tiny.rows(3)))
        assert (hooks[-1] is not None) == is_tight
    model.model.config.hidden_size = 4096
    assert activations.pays(model.model, 64, torch.device("cpu"))


def test_a_product_that_was_changed_in_place_is_kept():
    a, b, c = (torch.rand(3, requires_grad=True) for _ in range(3))
    with activations.fewer_kept():
        product = a * b
        product.detach().add_(1)
        loss = (product * c).sum()
    assert torch.equal(torch.autograd.grad(loss, c)[0], a * b + 1)


def test_changing_a_saved_tensor_is_still_an_error():
    with activations.fewer_kept():
        result = torch.rand(3, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.add_(1).sum().backward()


def test_a_users_own_hooks_still_get_the_saved_tensors():
    model, sizes = lm.CausalLM(tiny.seeded(tiny.tied)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape[-1:]) or t, lambda t: t):
        model.train_step(**lm.pack(tiny.rows(3)))
    assert (24,) in sizes
