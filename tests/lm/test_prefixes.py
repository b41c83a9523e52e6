"""A prefix that packed rows share runs once, with the results of the model's own padded forward."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastnlp_ds import lm
from fastnlp_ds.lm.shortcuts import prefixes
from tests.support import lm as tiny
from tests.support import toy
from tests.support.lm import FAST, OPENING, branching, gradients


def tokens_run(wrapper, batch):
    counts = []
    count = tiny.unnoticed(lambda _, ids, __: counts.append(ids[0].numel()))
    with wrapper.model.get_input_embeddings().register_forward_hook(count):
        outputs = wrapper.train_step(**batch)
    return counts[-1], outputs["loss"]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=7))
def test_each_prefix_runs_exactly_once(documents):
    starts = [tuple(each[: at + 1]) for each in documents for at in range(len(each))]
    sharing = prefixes.find(torch.tensor([[start[-1] for start in starts]]), [len(each) for each in documents])
    assert (sharing is None) == (len(set(starts)) > len(starts) * 15 / 16)
    if sharing:
        assert len(sharing.distinct) == len(set(starts))
        assert [starts[at] for at in sharing.distinct[sharing.sources]] == starts


@pytest.mark.parametrize("build", FAST)
def test_the_loss_and_gradients_are_the_models_own(build):
    model, rows = tiny.seeded(build).train(), branching()
    own, wrapper = model(**tiny.padded(rows)).loss, lm.CausalLM(model)
    count, loss = tokens_run(wrapper, lm.pack(rows))
    assert count == len(OPENING) + 6 + 3
    assert loss.item() == pytest.approx(own.item(), abs=1e-5)
    toy.assert_close(gradients(model, loss), gradients(model, own), 1e-5)
    with torch.no_grad():
        found = wrapper.eval().evaluate_step(**lm.pack(rows))["log_likelihood"]
        torch.testing.assert_close(found, tiny.log_likelihoods(model, tiny.padded(rows)), atol=1e-4, rtol=0)


def test_a_pair_runs_its_prompt_once():
    chosen, rejected = branching()[:2]
    pairs = [chosen | {f"rejected_{name}": value for name, value in rejected.items()}]
    model, frozen = tiny.seeded(tiny.tied), tiny.seeded(tiny.tied, 1)
    own = tiny.PlainDPO(model, frozen).train_step(**tiny.padded(pairs))["loss"]
    count, loss = tokens_run(lm.DPO(model, frozen), lm.pack(pairs))
    assert count == len(OPENING) + 4
    toy.assert_close(gradients(model, loss), gradients(model, own), 1e-5)


def test_with_dropout_each_row_has_its_own_although_a_new_adapter_hides_it():
    wrapper, batch = lm.CausalLM(tiny.lora(lora_dropout=0.1, init_lora_weights=True)), lm.pack(branching())
    assert tokens_run(wrapper.train(), batch)[0] == batch["input_ids"].numel()
    assert tokens_run(wrapper.eval(), batch)[0] < batch["input_ids"].numel()


def test_a_model_whose_tokens_see_later_ones_shares_nothing():
    model, rows = tiny.seeded(tiny.tied), branching()
    model.config.is_causal = False
    count, loss = tokens_run(lm.CausalLM(model), batch := lm.pack(rows))
    assert count >= batch["input_ids"].numel()
    assert loss.item() == pytest.approx(model(**tiny.padded(rows)).loss.item(), abs=1e-5)


def test_dropout_that_is_switched_on_later_differs_between_rows():
    wrapper, batch = lm.CausalLM(tiny.lora(lora_dropout=0.5)).eval(), lm.pack(branching()[:1] * 3)
    assert len(wrapper.evaluate_step(**batch)["log_likelihood"].unique()) == 1
    for module in wrapper.modules():
        module.training = isinstance(module, torch.nn.Dropout)
    assert len(wrapper.evaluate_step(**batch)["log_likelihood"].unique()) == 3


def test_noise_from_a_hook_is_not_shared():
    wrapper, batch = lm.CausalLM(tiny.tied()), lm.pack(branching())
    wrapper.model.get_input_embeddings().register_forward_hook(lambda _, __, out: out + 1e-9 * torch.randn_like(out))
    assert tokens_run(wrapper, batch)[0] == tiny.padded(branching())["input_ids"].numel()


def test_rounding_in_16_bits_does_not_hide_that_tokens_see_later_ones():
    model, batch = tiny.seeded(tiny.tied), lm.pack(branching())
    model.config.is_causal = False
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 1e-3
    assert tokens_run(lm.CausalLM(model.bfloat16()), batch)[0] >= batch["input_ids"].numel()


def test_an_embedding_that_counts_its_tokens_sees_them_all():
    model, rows = tiny.seeded(tiny.absolute), branching()
    model.get_input_embeddings().scale_grad_by_freq = True
    loss = lm.CausalLM(model).train_step(**lm.pack(rows))["loss"]
    toy.assert_close(gradients(model, loss), gradients(model, model(**tiny.padded(rows)).loss), 1e-5)
