"""An evaluation leaves out the padding where its outputs stay the same, and calls `evaluate_step` once a batch."""

import pytest
import torch
from fastNLP import Evaluator

from tests.support import padding, sentences
from tests.support.pool import reusable
from tests.support.toy import STAGE_3


def first_token(model, p, outputs):
    return model.tagger(model.dropout(outputs[0])[:, 0])


def embedding(model, p, outputs):
    return outputs[0][:, 0][:, :8]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states):
        return states


def through_a_function(model, p, outputs):
    return Reversal.apply(outputs[0]).mean(1)


def out_of_a_function(model, p, outputs):
    return Reversal.apply(outputs[0])


def pooled(model, p, outputs):
    return model.tagger(outputs.pooler_output)


def masked_mean(model, p, outputs):
    return (model.tagger(outputs[0]).tanh() * p.mask[..., None]).sum(1) / p.mask.sum(1, keepdim=True)


def every_place(model, p, outputs):
    return model.tagger(outputs[0])


def best_place(model, p, outputs):
    return model.tagger(outputs[0])[..., 0].argmax(1)


def on_the_host(model, p, outputs):
    return torch.tensor(outputs[0][..., 0].tolist()).sum(1)


def through_a_view(model, p, outputs):
    outputs[0][:, 0].mul_(3)
    return outputs[0].mean(1)


def in_a_late_batch(model, p, outputs):
    return outputs[0][torch.arange(len(p.index)), torch.where(p.index == 17, 20, 0)]


def best_cosine(model, p, outputs):
    states = torch.nn.functional.normalize(outputs[0], dim=2)
    return (model.tagger.weight @ states.mT).amax(2)


def size(model, p, outputs):
    return outputs[0].square().mean(1)


def by_vmap(model, p, outputs):
    return torch.vmap(lambda row: row.mean(0))(outputs[0])


def late_maximum(model, p, outputs):
    scores = model.tagger(outputs[0])[..., 0]
    return scores.masked_fill((p.mask == 0) & (p.index != 17)[:, None], -9).amax(1)


class Model(padding.Model):
    def __init__(self, head, kind):
        super().__init__(None, kind)
        self.head, self.dropout = head, torch.nn.Dropout()
        self.calls = []

    def evaluate_step(self, index, words, mask, tags, label):
        self.calls.append(index.tolist())
        return {"pred": self.head(self, padding.Pass(index, words, mask, tags, label), self.encoder(words, mask))}


def set_up(head, kind, side):
    torch.manual_seed(0)
    return Model(head, kind).eval(), padding.loader(sentences.sentences(24), 4, side)


@reusable
def predicted(head, kind, side, options):
    model, loader = set_up(head, kind, side)
    evaluator = Evaluator(model, loader, driver="torch", progress_bar=None, deepspeed_kwargs=options)
    rows = evaluator.driver.predict(loader)
    ways = evaluator.driver.runtime.unpadding.ways_in_evaluation
    return [row["pred"] for row in rows], len(model.calls), {way and way.name for way in ways.values()}


READING = [every_place, best_place, on_the_host, through_a_view, through_a_function, out_of_a_function]
READING += [in_a_late_batch, late_maximum, best_cosine, size, by_vmap]
CASES = {head.__name__: (head, "Bert", "right", "PACKED") for head in (first_token, embedding, pooled, masked_mean)}
CASES |= {head.__name__: (head, "Bert", "right", None) for head in READING}
CASES["in groups"] = masked_mean, "DebertaV2", "right", "GROUPS"
CASES["a pooler on the padding"] = pooled, "Bert", "left", None


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core("case", ["masked_mean", "in_a_late_batch"])
def test_the_outputs_are_those_of_the_padded_model(ranks, case):
    head, kind, side, way = CASES[case]
    model, loader = set_up(head, kind, side)
    with torch.no_grad():
        expected = [row for batch in loader for row in model.evaluate_step(**batch)["pred"]]
    num_ranks, options = (2, {"strategy": STAGE_3}) if head is first_token else (1, {})
    for rows, num_calls, ways in ranks.run(num_ranks, predicted, head, kind, side, options):
        torch.testing.assert_close(rows, expected, atol=1e-5, rtol=1e-5)
        assert (num_calls, ways) == (6 // num_ranks, {way})
