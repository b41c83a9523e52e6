"""Products and SiLUs that backward computes again."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fastnlp_ds import lm
from fastnlp_ds.lm.shortcuts import activations
from fastnlp_ds.tensors import saving_hooks
from fastnlp_ds.training.rows import budget
from tests.support import lm as tiny
from tests.support.pool import reusable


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
        module.register_forward_pre_hook(
            tiny.unnoticed(lambda m, args: seen.update({m: StorageWeakRef(args[0].untyped_storage())}))
        )
    loss = weakref.ref(kept := lm.CausalLM(model).train_step(**lm.pack(tiny.rows(3)))["loss"])
    assert [module for module, storage in seen.items() if not storage.expired()] == [layer.mlp.act_fn]
    del kept
    assert loss() is None and seen[layer.mlp.act_fn].expired()


@reusable
def has_hooks(room, batch_size, options):
    model, hooks = lm.CausalLM(tiny.seeded(tiny.tied)), []
    model.model.get_input_embeddings().register_forward_hook(lambda *_: hooks.append(saving_hooks()))
    with mock.patch.object(budget.room, "for_training", lambda runtime: room):
        tiny.trainer_for(model, tiny.rows(4), options, batch_size).run()
    return hooks[-1] is not None


@pytest.mark.parametrize(("batch_size", "options"), [(1, {}), (2, {"micro_batch_size": 2})])
def test_a_small_pass_has_no_hooks_unless_memory_is_tight(ranks, batch_size, options):
    assert [ranks.run(1, has_hooks, room, batch_size, options)[0] for room in (2**32, 1000)] == [False, True]


def test_the_hooks_pay_on_a_card_once_a_layer_keeps_it_busy():
    with torch.device("meta"):
        model = tiny._built("llama", hidden_size=2048, num_hidden_layers=1).bfloat16()
    card = type("Device", (), {"type": "npu"})
    with mock.patch.object(activations, "computing_dtype", lambda *_: torch.bfloat16):
        assert [activations.pays(model, num_tokens, card) for num_tokens in (512, 4096)] == [False, True]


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
