"""Each form of loss trains what fastNLP alone trains, by the cheapest way that is right."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.support.sentences import (
    STAGES_AND_RANKS,
    Model,
    Script,
    assert_like_alone,
    by_hand,
    clamped,
    dice,
    in_batch,
    samples,
    several,
    summed,
    switched_on,
    tokens,
)
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3


def by_hand_with_no_tag(model, p):
    return (p.scores.square().sum(2) * p.has_tag).sum() / p.has_tag.sum() + samples(model, p)


def selected(model, p):
    return p.scores[p.has_tag].square().mean() + p.of_rows.mean()


def class_weights(model, p):
    return functional.cross_entropy(p.classes, p.label, weight=p.classes.new_tensor([9.0, 1, 0.2]))


def smoothed(model, p):
    return functional.cross_entropy(
        p.scores.flatten(0, 1), p.words.flatten() % 5 - 100 * (p.words.flatten() == 0), label_smoothing=0.2
    )


def stacked(model, p):
    return torch.stack([by_hand(model, p), class_weights(model, p)]).mean()


def clamped_high(model, p):
    return p.of_tokens.sum() / p.has_tag.sum().float().clamp(min=12)


def clamped_in_python(model, p):
    return p.of_tokens.sum() / max(p.has_tag.sum().item(), 1) + p.of_tokens.square().sum() / max(p.has_tag.sum(), 1)


def by_reciprocal(model, p):
    return (p.scores[..., 0] * (p.words > 0)).square().sum() * (1 / int((p.words > 0).sum()))


def if_any(model, p):
    loss = samples(model, p)
    if p.has_tag.any():
        loss = loss + tokens(model, p)
    return loss


def head_if_any(model, p):
    if not p.has_tag.any():
        return samples(model, p)
    return samples(model, p) + model.tagger(p.hidden[p.has_tag]).square().mean()


def loop_over_rows(model, p):
    return sum(row[words > 0].square().mean() for row, words in zip(p.scores, p.words, strict=True)) / len(p.words)


def tied_in(model, p):
    return samples(model, p) + 0 * p.scores.sum()


def over_padding(model, p):
    return p.of_tokens.mean()


def ramp(model, p):
    return samples(model, p) + 0.2 * max(model.num_steps - 2, 0) * in_batch(model, p)


def replaced(model, p):
    scores = p.classes - p.classes.mean(0) if model.num_steps > 4 else p.classes
    return functional.cross_entropy(scores, p.label)


def hardest(model, p):
    losses = p.scores[p.words > 0].square().sum(1)
    return losses.topk(min(40, len(losses))).values.mean()


def flooded(model, p):
    return (samples(model, p) - 0.9).abs() + 0.9


def by_class(model, p):
    return sum(p.of_rows[p.label == label].mean() for label in set(p.label.tolist()))


def above_a_count(model, p):
    return samples(model, p) * (0.5 if (p.words > 0).sum().item() > 36 else 1)


def normalised(model, p):
    loss = by_hand(model, p)
    return loss / loss.detach()


def plus_one(model, p):
    return p.of_tokens.sum() / (p.has_tag.sum() + 1)


def neighbours(model, p):
    return (p.classes - p.classes.roll(1, 0)).square().mean() * 0.1 + samples(model, p)


def ramp_within_rows(model, p):
    pairs = (p.classes @ p.classes.T).logsumexp(1)
    return (p.of_rows + 0.1 * max(model.num_steps - 4, 0) * pairs).mean()


def forgetting(model, p):
    """Co-teaching: from the fifth step on, the rows with the largest loss are left out."""
    order = p.of_rows.detach().numpy().argsort()
    return p.of_rows[order[: max(len(order) - (model.num_steps > 4), 1)]].mean()


def without_outliers(model, p):
    losses = p.of_tokens[p.words > 0]
    return (losses * (losses <= losses.mean() + 2.5 * losses.std())).mean()


def first_rows(model, p):
    return p.classes[:5].square().mean()


def from_a_size(model, p):
    return samples(model, p) * (2 if len(p.words) > 4 else 1)


def with_another_divisor(model, p):
    return p.of_rows.sum() / (len(p.words) if model.num_steps < 3 else 4)


def hooked(model, p):
    p.hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return samples(model, p)


def squeezed(model, p):
    return functional.mse_loss(p.classes[:, :1].squeeze(), p.label.float().squeeze())


def adversarial(model, p):
    (gradient,) = torch.autograd.grad(samples(model, p), p.hidden, retain_graph=True)
    return functional.cross_entropy(model.classifier((p.hidden + gradient / gradient.norm())[:, 0]), p.label)


def gradient_penalty(model, p):
    (gradient,) = torch.autograd.grad(p.of_rows.sum(), p.hidden, create_graph=True)
    return samples(model, p) + gradient.square().sum((1, 2)).mean()


BY_WEIGHTS = [
    samples,
    tokens,
    by_hand,
    by_hand_with_no_tag,
    selected,
    class_weights,
    smoothed,
    summed,
    several,
    stacked,
]
BY_WEIGHTS += [
    clamped,
    clamped_high,
    clamped_in_python,
    by_reciprocal,
    if_any,
    loop_over_rows,
    tied_in,
    normalised,
]
BY_ROWS = [in_batch, dice, over_padding, ramp, switched_on, replaced, hardest, flooded, by_class, above_a_count]
BY_ROWS += [plus_one, neighbours, adversarial, gradient_penalty]
BY_ROWS += [ramp_within_rows, forgetting, without_outliers, first_rows, from_a_size, with_another_divisor, hooked]
BY_WEIGHTS += [squeezed]
BY_ROWS += [head_if_any]
FORMS = [*BY_WEIGHTS, *BY_ROWS]


@pytest.mark.parametrize(("strategy", "num_ranks"), STAGES_AND_RANKS)
@pytest.mark.parametrize("loss", FORMS)
@pytest.mark.core(
    ("loss", "strategy", "num_ranks"),
    [
        (several, STAGE_0, 2),
        (clamped, STAGE_1, 3),
        (switched_on, STAGE_2, 2),
        (hardest, STAGE_3, 2),
        (if_any, STAGE_3, 2),
    ],
)
def test_a_form_of_loss(ranks, loss, strategy, num_ranks):
    script = Script(
        model=partial(Model, loss), strategy=strategy, few_rows=num_ranks == 2, num_samples=29 if num_ranks == 3 else 25
    )
    by_weights = loss in BY_WEIGHTS and not (strategy == STAGE_3 and loss is if_any)
    assert_like_alone(ranks, num_ranks, script, "WEIGHTS" if by_weights else "ROWS")
