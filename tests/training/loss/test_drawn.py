"""Losses that a seed puts together from reductions, masks, divisors, branches, loops and terms that mix rows."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.support import tiers
from tests.support.sentences import Model, Script, assert_like_alone
from tests.support.toy import STAGES

VALUES = {
    "entropy": lambda p: -p.scores.log_softmax(2).gather(2, p.words[..., None] % 5)[..., 0],
    "square": lambda p: (p.scores[..., 1].tanh() - p.words / 23).square(),
    "hinge": lambda p: (p.scores[..., 2] - p.scores[..., 3] + 0.2).relu(),
    "with the row's class": lambda p: (p.scores[..., 0] * p.classes[:, :1]).sigmoid(),
    "centred over the batch": lambda p: (p.scores[..., 0] - p.classes[:, 0].mean().detach()).tanh().square(),
    "with the next row": lambda p: (p.scores[..., 0] - p.classes[:, :1].roll(1, 0)).tanh().square(),
}
MASKS = {
    "real": lambda p: p.words > 0,
    "tagged": lambda p: p.has_tag,
    "rare": lambda p: p.tags == 2,
    "first": lambda p: (torch.arange(p.words.shape[1]) == 0).expand_as(p.words),
    "all": lambda p: torch.ones_like(p.has_tag),
}


def by_row(values, mask):
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


def hardest(values, mask):
    return values.masked_fill(~mask, 0).flatten().topk(min(25, values.numel())).values.mean()


REDUCTIONS = {
    "a sum": lambda v, m: 0.1 * (v * m).sum(),
    "by the mask": lambda v, m: (v * m).sum() / (m.sum() + 1e-8),
    "by a clamp": lambda v, m: torch.where(m, v, 0).sum() / m.sum().clamp(min=1),
    "by Python's max": lambda v, m: v[m].sum() / max(int(m.sum()), 1),
    "by the rows": lambda v, m: (v * m).sum() / len(v) / 4,
    "by another count": lambda v, m: (v * m).sum() / (v.detach() > -1).logical_and(m).any(1).sum().clamp(min=1) / 4,
    "by a root": lambda v, m: (v * m).sum() / (m.sum() + 1).sqrt() / 4,
    "over the padding": lambda v, m: (v * m).mean(),
    "of rows' means": lambda v, m: by_row(v, m).mean(),
    "if any": lambda v, m: v[m].mean() if m.any() else 0 * v.sum(),
    "in a loop": lambda v, m: sum(row[own].sum() for row, own in zip(v, m, strict=True)) / len(v) / 4,
    "in a loop that skips": lambda v, m: torch.stack(
        [row[own].mean() for row, own in zip(v, m, strict=True) if own.any()] or [0 * v.sum()]
    ).mean(),
    "the hardest": hardest,
    "the worst row": lambda v, m: by_row(v, m).max(),
    "against the others": lambda v, m: functional.cross_entropy(by_row(v, m)[None], torch.zeros(1, dtype=torch.long)),
}
COEFFICIENTS = {
    "constant": lambda model, p, term: 0.7 * term,
    "negative": lambda model, p, term: 1 - term / 50,
    "ramping": lambda model, p, term: min(max(model.num_steps - 2, 0) / 5, 0.7) * term,
    "on odd steps": lambda model, p, term: term if model.num_steps % 2 else 0,
    "late": lambda model, p, term: term if model.num_steps > 5 else 0,
    "if a class is there": lambda model, p, term: term if (p.label == 1).any() else 0,
    "by many tokens": lambda model, p, term: term if p.has_tag.sum() > 11 else 0.3 * term,
    "bent": lambda model, p, term: (term + 1).log(),
}
_USUAL = {"entropy", "square", "hinge", "real", "tagged", "constant", "negative"}


def draw(seed):
    """One to three terms. Plain values, masks and coefficients come more often, so that many losses split."""
    generator = random.Random(seed)

    def choose(table):
        return generator.choices(list(table), [4 if name in _USUAL else 1 for name in table])[0]

    return [
        tuple(map(choose, (VALUES, MASKS, REDUCTIONS, COEFFICIENTS))) for _ in range(generator.choice([1, 1, 2, 3]))
    ]


def drawn_loss(terms, model, p):
    loss = 0.05 * p.of_rows.mean()
    for value, mask, reduction, coefficient in terms:
        loss = loss + COEFFICIENTS[coefficient](model, p, REDUCTIONS[reduction](VALUES[value](p), MASKS[mask](p)))
    return loss


@pytest.mark.parametrize("seed", [*range(12), *map(tiers.repeat, range(12, 200))])
@pytest.mark.core("seed", [0, 1, 2])
def test_a_drawn_loss(ranks, seed):
    generator, terms = random.Random(-seed), draw(seed)
    script = Script(
        model=partial(Model, partial(drawn_loss, terms)),
        strategy=generator.choice(STAGES),
        batch_size=generator.choice([1, 2, 3, 5]),
        num_samples=generator.randrange(19, 30),
        few_rows=generator.random() < 0.5,
        learning_rate=0.05,
    )
    print(terms, script)
    assert_like_alone(ranks, 2 + (seed % 4 == 3), script)
