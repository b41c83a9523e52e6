"""Unpadding on the simulated card: it never leaves that idle, and a batch that is too small stays padded."""

import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from fastNLP import Callback

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.devices.fused import ascend, attention
from fastnlp_ds.hf.stacks import stacks_in
from fastnlp_ds.training.padding.prices import Prices
from fastnlp_ds.training.padding.tokens import Tokens
from tests.support import padding, sentences, toy
from tests.support.padding import of_tags, script_of


class Waits(Callback):
    def __init__(self):
        self.marks = []

    def on_fetch_data_begin(self, trainer=None):
        self.marks.append(len(sys.modules["torch_npu"].streams.WAITS))


def on_a_slow_card(script):
    """The waits of the last batch, with the rates of a CPU."""
    rates = Accelerator("cpu").nominal_rates(4)
    Accelerator.nominal_rates = lambda *_: rates
    waits = Waits()
    trainer = script.new_trainer(waits)
    trainer.run()
    last = sys.modules["torch_npu"].streams.WAITS[waits.marks[-2] : waits.marks[-1]]
    return Counter(last), trainer.driver.runtime.unpadding.counts["left out"], sentences.state_of(trainer.model)


def from_the_words(model, p):
    return model.encoder(p.words, p.words.ne(0))[0]


def from_the_lengths(model, p):
    is_real = torch.arange(p.words.shape[1]).to(p.words)[None] < p.mask.sum(1).unsqueeze(1)
    return model.encoder(p.words, attention_mask=is_real.long())[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "encode"), [("Bert", padding.plainly), ("DebertaV2", from_the_words), ("fastNLPBert", from_the_lengths)]
)
def test_unpadding_adds_no_wait_that_leaves_the_card_idle(npu_ranks, kind, encode):
    (waits, left_out, state), (padded_waits, _, expected) = (
        npu_ranks.run(1, on_a_slow_card, script_of(of_tags, kind, encode, options={"unpad": unpad}))[0]
        for unpad in (True, False)
    )
    assert left_out > 0
    checks = sum(count for place, count in waits.items() if "devices/accelerator.py" in place)
    assert checks <= 1  # of the padding's gradient, for which the card need only have begun the stack's backward pass
    assert waits.total() - checks <= padded_waits.total(), (waits, padded_waits)
    toy.assert_close(state, expected)


def with_ascends_kernel(script):
    attention._HALF_DTYPES += (torch.float32,)  # which the operator takes too
    return on_a_slow_card(script)[2], sys.modules["torch_npu"].operators.CALLS["npu_fusion_attention"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [partial(padding.Model, of_tags, "ModernBert"), partial(padding.Seq2Seq, "Bart")])
def test_an_encoder_trains_alike_with_ascends_kernel(npu_ranks, model):
    script = padding.Script(model=model, num_samples=12)
    ((state, num_calls),) = npu_ranks.run(1, with_ascends_kernel, script)
    toy.assert_close(state, sentences.alone(script, 1).state, 1e-5)
    assert num_calls >= 6 and "plain way" not in npu_ranks.outputs[0]


@pytest.mark.parametrize(
    ("width", "num_rows", "num_places", "pays"), [(384, 32, 64, False), (768, 32, 64, False), (1024, 64, 256, True)]
)
def test_a_card_unpads_only_passes_that_keep_it_busy(width, num_rows, num_places, pays, monkeypatch):
    monkeypatch.setattr(ascend, "chip_of", lambda device: "A2")
    with torch.device("meta"):
        (stack,) = stacks_in(padding.backbone("Bert", hidden_size=width, intermediate_size=4 * width))
    lengths = np.append(np.full(num_rows - 1, num_places // 3), num_places)
    tokens = Tokens(np.arange(num_places) < lengths[:, None])
    card = type("Device", (), {"type": "npu"})
    assert (Prices.of(stack, card, torch.bfloat16).for_packing(tokens) is not None) == pays
    assert Prices.of(stack, torch.device("cpu"), torch.float32).for_packing(tokens) is not None
