"""Attention over packed documents: in groups, in the simulated kernel of CUDA, and in flash and flex attention."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils, modeling_flash_attention_utils
from transformers.integrations import flex_attention as transformers_flex

from fastnlp_ds import lm, messages
from fastnlp_ds.devices.fused import attention
from fastnlp_ds.devices.fused.attention import CAUSAL, Band, Lengths, PackedAttention, Settings
from fastnlp_ds.devices.fused.proof import fault_of
from fastnlp_ds.hf.masks import band_of
from fastnlp_ds.training.attention import groups, packing
from tests.support import flash, toy
from tests.support import lm as tiny
from tests.support.lm import branching, gradients
from tests.support.operators import Operators

CPU = torch.device("cpu")


def assert_like_the_models_own(model, rows):
    own = model(**tiny.padded(rows)).loss
    loss = lm.CausalLM(model).train_step(**lm.pack(rows))["loss"]
    assert loss.item() == pytest.approx(own.item(), abs=1e-5)
    toy.assert_close(gradients(model, loss), gradients(model, own), 1e-5)


def bidirectional():
    model = tiny.half_windowed()
    model.config.is_causal = False
    return model


def chunked():
    sizes = {"intermediate_size": 24, "intermediate_size_mlp": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    settings = {"attention_chunk_size": 4, "attn_temperature_tuning": False, "num_local_experts": 2, "head_dim": 8}
    return tiny._built("llama4_text", **sizes, **settings)


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(messages, "warn_once", lines.append)
    monkeypatch.setattr(messages, "alert", lines.append)
    return lines


@pytest.mark.parametrize("rows", [tiny.rows(6), branching(), tiny.rows(1) * 2], ids=["apart", "sharing", "even"])
@pytest.mark.parametrize("build", [tiny.half_windowed, tiny.capped, bidirectional, chunked])
def test_many_groups_that_are_rounded_up(build, rows, monkeypatch, said):
    monkeypatch.setattr(groups, "CALLS_OF_GROUP", 0)
    monkeypatch.setattr(packing, "rounded_shape", lambda num_rows, length, _: (num_rows + 1, length + 3))
    assert_like_the_models_own(tiny.seeded(build), rows)
    assert not said


def test_a_mask_without_padding_may_still_be_changed_by_a_hook():
    model, rows = tiny.seeded(tiny.tied), tiny.rows(1)

    def hide(module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].index_fill(1, torch.tensor(1), 0)}

    wrapper = lm.CausalLM(model)
    before = wrapper.train_step(**tiny.padded(rows))["loss"].item()
    model.model.register_forward_pre_hook(hide, with_kwargs=True)
    own = model(**tiny.padded(rows)).loss.item()
    assert wrapper.train_step(**tiny.padded(rows))["loss"].item() == pytest.approx(own, abs=1e-5) != before


def test_the_operators_do_not_grow_with_the_documents():
    model, counts = lm.CausalLM(tiny.seeded(tiny.tied)), []
    for count in (4, 400, 1600):  # the first has the trial
        rows = [row | {"labels": torch.full_like(row["labels"], -100)} for row in tiny.rows(count)]
        with Operators() as operators:
            model.train_step(**lm.pack(rows))["loss"].backward()
        counts.append(operators.counts)
    assert counts[2]["aten::_scaled_dot_product_flash_attention_for_cpu"] <= 2 * groups.MOST_GROUPS
    assert counts[2].total() < counts[1].total() + 30


@pytest.mark.parametrize("rows", [tiny.rows(6), branching()], ids=["apart", "sharing"])
@pytest.mark.parametrize(
    ("build", "has_kernel"), [(tiny.half_windowed, True), (bidirectional, True), (tiny.capped, False), (chunked, False)]
)
def test_cudas_kernel_is_called_once_in_each_layer(build, has_kernel, rows, said):
    with flash.simulated() as calls:
        assert_like_the_models_own(tiny.seeded(build), rows)
    assert calls.count(len(rows)) == 2 * has_kernel
    assert not said


def _raising(named):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("change", "why"),
    [(lambda named: named | {"window_size_left": -1}, "differs from the plain way"), (_raising, "no kernel image")],
)
def test_a_kernel_that_fails_is_left_aside(change, why, said):
    with flash.simulated(change):
        assert_like_the_models_own(tiny.seeded(tiny.half_windowed), tiny.rows(6))
    assert said and all(why in line and "plain way is taken" in line for line in said)
    assert len(said) == len(set(said))


def test_a_proof_within_a_checkpoint_leaves_no_trace():
    lengths = Lengths([3, 6], CPU)
    settings = Settings(queries=lengths, keys=lengths, band=CAUSAL, scale=0.3, dropout=0.5)

    def attend(states):
        assert attention.can_attend([states] * 3, states.dtype, settings)
        return attention.attend([states.sin()] * 3, settings)

    found = []
    with flash.simulated():
        for run in (functools.partial(checkpoint, attend, use_reentrant=False), attend):
            torch.manual_seed(0)
            states = torch.randn(9, 2, 8, requires_grad=True)
            found.append(torch.autograd.grad(run(states).sum(), states))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_proof_tells_rounding_from_a_wrong_dropout(dtype, monkeypatch):
    kernel = PackedAttention(device=CPU, dtype=dtype, head_size=64, band=CAUSAL, has_dropout=True)
    with flash.simulated():
        assert fault_of(kernel) is None
        right = flash._attend
        monkeypatch.setattr(flash, "_attend", lambda *args, **named: right(*args[:7], 0.75, *args[8:], **named))
        assert "another share" in fault_of(kernel)


@pytest.mark.parametrize(
    ("head_size", "num_rows", "fits"), [(8, 2**16 - 1, True), (8, 2**16, False), (12, 2, False), (264, 2, False)]
)
def test_cudas_limits_are_checked_at_each_call(head_size, num_rows, fits, said):
    lengths = Lengths([1] * num_rows, CPU)
    settings = Settings(queries=lengths, keys=lengths, band=CAUSAL, scale=1.0, dropout=0.0)
    with flash.simulated():
        assert attention.can_attend([torch.empty(num_rows, 1, head_size)] * 3, torch.bfloat16, settings) == fits
    assert not said


@pytest.mark.parametrize(
    ("function", "band"),
    [
        (masking_utils.causal_mask_function, CAUSAL),
        (masking_utils.bidirectional_mask_function, Band()),
        (masking_utils.sliding_window_causal_mask_function(5), Band(4, 0)),
        (masking_utils.sliding_window_bidirectional_mask_function(5), Band(5, 5)),
        (masking_utils.chunked_causal_mask_function(5, torch.zeros(1)), None),
        (masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function), None),
        (masking_utils.and_masks(masking_utils.causal_mask_function, lambda row, head, query, key: key > 0), None),
    ],
)
def test_only_a_mask_that_goes_by_distance_is_a_band(function, band):
    assert band_of(function) == band


@pytest.fixture
def flash_attention(monkeypatch):
    """Transformers' own code for flash attention, over a simulated library. It gives each call's cumulative lengths."""
    given = []

    def dense(query, key, value, **_):
        states = (each.transpose(-3, -2) for each in (query, key, value))
        return functional.scaled_dot_product_attention(*states, is_causal=True, enable_gqa=True).transpose(-3, -2)

    def varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, **_):
        given.append((cu_seqlens_q, max_seqlen_q))
        parts = (each.split(cu_seqlens_q.diff().tolist()) for each in (query, key, value))
        return torch.cat([dense(*own) for own in zip(*parts, strict=True)])

    def settings(max_seqlen_q=None, **_):
        return {"max_seqlen_q": max_seqlen_q}

    utils = modeling_flash_attention_utils
    is_paged = "process_paged_kwargs_fn" in utils._flash_attention_forward.__code__.co_varnames  # in later releases
    loaded = (dense, varlen, None, None, None), (settings, None) if is_paged else settings
    monkeypatch.setattr(utils, "lazy_import_flash_attention", lambda *_, **__: loaded)
    monkeypatch.setattr(utils, "_prepare_from_posids", None)  # which waits for a card
    return given


def test_flash_attention_gets_its_cumulative_lengths(flash_attention, said):
    model, rows = tiny.seeded(tiny.tied).bfloat16(), tiny.rows(3)
    own = model(**tiny.padded(rows)).loss
    model.config._attn_implementation = "flash_attention_2"
    loss = lm.CausalLM(model).train_step(**lm.pack(rows))["loss"]
    lengths = [len(row["input_ids"]) for row in rows]
    bounds, longest = flash_attention[-1]
    assert (bounds.dtype, bounds.diff().tolist(), longest, type(longest)) == (torch.int32, lengths, max(lengths), int)
    assert loss.item() == pytest.approx(own.item(), rel=2e-3) and not said


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("build", "packs"), [(tiny.half_windowed, True), (tiny.convolving, False)])
def test_flex_attention_packs(build, packs, monkeypatch, said):
    """Uncompiled, as the compiler would take a minute. Either way it lets NaN through a mask."""
    monkeypatch.setattr(transformers_flex, "compile_friendly_flex_attention", _flex)
    monkeypatch.setattr(masking_utils, "create_block_mask", _block_mask)
    model, rows = tiny.seeded(build).eval(), tiny.rows(4)
    with torch.no_grad():
        own = tiny.log_likelihoods(model, tiny.padded(rows))
        model.config._attn_implementation = "flex_attention"
        found = lm.CausalLM(model).evaluate_step(**lm.pack(rows))["log_likelihood"]
    torch.testing.assert_close(found, own, atol=1e-4, rtol=0)
    assert len(said) == (not packs)


def _flex(*args, training=False, **kwargs):
    return flex_attention.flex_attention(*args, **kwargs)


def _block_mask(_compile, **kwargs):
    return flex_attention.create_block_mask(**kwargs)
