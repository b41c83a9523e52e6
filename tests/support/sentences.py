"""A script with sentences of unequal lengths, run on ranks and, with one batch for theirs, by fastNLP alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from fastNLP import Callback, Trainer
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.support import reference, toy
from tests.support.pool import reusable

NUM_TAGS = 5
STAGES_AND_RANKS = [(strategy, num_ranks) for strategy in toy.STAGES for num_ranks in (2, 3)]


def sentences(count, seed=0):
    """The second and the fourth of every twelve have no tag, so that a small batch may have none."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index in range(count):
        words = torch.randint(3, 23, (int(torch.randint(2, 10, (), generator=generator)),), generator=generator)
        is_untagged = (torch.rand(len(words), generator=generator) < 0.3) | (index % 12 in (1, 3, 5))
        tags = (words % NUM_TAGS).masked_fill(is_untagged, -100)
        samples.append({"index": index, "words": words, "tags": tags, "label": int(words[0]) % 3})
    return samples


def padded(samples):
    return {
        "index": torch.tensor([sample["index"] for sample in samples]),
        "words": pad_sequence([sample["words"] for sample in samples], batch_first=True),
        "tags": pad_sequence([sample["tags"] for sample in samples], batch_first=True, padding_value=-100),
        "label": torch.tensor([sample["label"] for sample in samples]),
    }


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(23, 10)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))

    def forward(self, words):
        hidden = self.embedding(words)
        mask = (words > 0)[..., None]
        for layer in self.layers:
            hidden = hidden + layer(hidden + (hidden * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True))
        return hidden


class Model(nn.Module):
    """`loss` gets the model and a `Pass`."""

    def __init__(self, loss, dropout=0.0):
        super().__init__()
        self.encoder = Encoder(dropout)
        self.tagger = nn.Linear(10, NUM_TAGS)
        self.classifier = nn.Linear(10, 3)
        self.loss = loss
        self.num_steps = 0

    def train_step(self, words, tags, label):
        self.num_steps += 1
        hidden = self.encoder(words)
        scores = self.tagger(hidden)
        classes = self.classifier(hidden[:, 0])
        loss = self.loss(self, Pass(words, tags, label, hidden, scores.float(), classes.float()))
        return loss if isinstance(loss, dict) else {"loss": loss}


@dataclass
class Pass:
    words: torch.Tensor
    tags: torch.Tensor
    label: torch.Tensor
    hidden: torch.Tensor
    scores: torch.Tensor
    classes: torch.Tensor

    @property
    def has_tag(self):
        return self.tags >= 0

    @property
    def of_tokens(self):
        """Each token's loss, and 0 where it has no tag."""
        return functional.cross_entropy(self.scores.transpose(1, 2), self.tags, reduction="none")

    @property
    def of_rows(self):
        return functional.cross_entropy(self.classes, self.label, reduction="none")


def tokens(model, p):
    return functional.cross_entropy(p.scores.flatten(0, 1), p.tags.flatten())


def samples(model, p):
    return functional.cross_entropy(p.classes, p.label)


def by_hand(model, p):
    is_real = p.words > 0
    return (-p.scores.log_softmax(2)[..., 0] * is_real).sum() / is_real.sum()


def summed(model, p):
    return 0.1 * p.of_tokens.sum()


def several(model, p):
    loss = tokens(model, p)
    loss += 0.5 * samples(model, p)
    return 1 + loss - 0.02 * p.of_rows.sum() + 0.01 * sum(w.square().sum() for w in model.tagger.parameters())


def clamped(model, p):
    return p.of_tokens.sum() / p.has_tag.sum().clamp(min=1)


def in_batch(model, p):
    return functional.cross_entropy(
        p.hidden[:, 0].float() @ p.hidden[:, 1].float().T / 5, torch.arange(len(p.words), device=p.words.device)
    )


def dice(model, p):
    found = p.scores[..., 0].sigmoid() * (p.words > 0)
    return 1 - 2 * (found * (p.tags == 0)).sum() / (found.sum() + (p.tags == 0).sum())


def switched_on(model, p):
    return samples(model, p) + in_batch(model, p) if model.num_steps > 2 else samples(model, p)


BOTH_WAYS = [(several, "WEIGHTS"), (in_batch, "ROWS")]


def in_order(samples, batch_size):
    return DataLoader(samples, batch_size, collate_fn=padded)


def padded_apart(samples, batch_size):
    return DataLoader([padded(each) for each in toy.chunks(samples, batch_size)], None)


class Adversary(Callback):
    """FGM: a second pass, with the embeddings moved along their gradient."""

    def __init__(self, directly=False):
        self.directly = directly

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        weight = trainer.model.encoder.embedding.weight
        before = weight.data.clone()
        weight.data.add_(0.3 * weight.grad / (weight.grad.norm() + 1e-8))
        if self.directly:
            trainer.model.train_step(*(self.batch[key] for key in ("words", "tags", "label")))["loss"].backward()
        else:
            trainer.driver.backward(0.5 * trainer.train_step(self.batch)["loss"])
        weight.data.copy_(before)


def adversary(directly=False):
    return [Adversary(directly)]


def no_callbacks():
    return []


@dataclass(kw_only=True)
class Script:
    model: Callable
    strategy: str = toy.STAGE_2
    options: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    trainer_class: type = Trainer
    loader: Callable = in_order
    callbacks: Callable = no_callbacks
    num_samples: int = 25
    batch_size: int = 3
    n_epochs: int = 2
    learning_rate: float = 0.1
    few_rows: bool = False  # whether a trial takes as few rows as it does of a large model

    def new_model(self):
        torch.manual_seed(0)
        return self.model()

    def optimizer(self, model):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trained, lr=self.learning_rate, momentum=0.5, weight_decay=0.01)

    def new_trainer(self, *callbacks):
        from fastnlp_ds.training.trial import verdict

        verdict.CHEAP_BYTES = 0 if self.few_rows else 2**26
        if self.options.get("precision") == "fp16":
            toy.simulate_fp16()
        model = self.new_model()
        return self.trainer_class(
            model,
            self.loader(sentences(self.num_samples), self.batch_size),
            self.optimizer(model),
            driver="torch",
            callbacks=[*self.callbacks(), *callbacks],
            n_epochs=self.n_epochs,
            progress_bar=None,
            deepspeed_kwargs={"strategy": self.strategy} | self.options,
            **self.trainer,
        )


def script_of(loss, **settings):
    return Script(model=partial(Model, loss), **settings)


@dataclass
class Result:
    state: dict
    losses: list
    way: str = ""
    num_steps: int | None = None


def state_of(model):
    return toy.weights_of(model) | {name: buffer.detach().float().cpu() for name, buffer in model.named_buffers()}


@reusable
def on_ranks(script):
    """The losses are those that are shown, after each batch."""
    trainer = script.new_trainer()
    means = trainer.driver.loss_means
    reader = means.new_reader()
    losses = []
    end_batch = trainer.on_train_batch_end

    def note_loss():
        end_batch()
        means.collect()
        losses.append(reader.take().get("loss"))

    trainer.on_train_batch_end = note_loss
    trainer.run()
    exact = trainer._TrainerMixin__batches.loss
    way = f"{exact.ways.way.name}: {exact.ways.why}" if exact else ""
    with trainer.driver.weights():
        state = state_of(trainer.model)
    return Result(state, losses, way, getattr(trainer.model, "num_steps", None))


@reusable
def refusal(script):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        script.new_trainer().run()
    return str(caught.value)


class _Losses(Callback):
    def __init__(self):
        self.losses = []

    def on_before_backward(self, trainer, outputs):
        self.losses.append(outputs["loss"].item() if "loss" in outputs else None)


def alone(script, num_replicas):
    model = script.new_model()
    loader = script.loader(sentences(script.num_samples), script.batch_size * num_replicas)
    seen = _Losses()
    arguments = {"n_epochs": script.n_epochs, "trainer_class": script.trainer_class} | script.trainer
    reference.run(model, script.optimizer(model), loader, [*script.callbacks(), seen], **arguments)
    return Result(state_of(model), seen.losses, num_steps=getattr(model, "num_steps", None))


def assert_like_alone(ranks, num_ranks, script, way=None, *, tolerance=1e-5, num_replicas=None, losses=True):
    """Every rank ends with the weights and buffers of fastNLP alone, and has shown its losses."""
    expected = alone(script, num_replicas or num_ranks)
    first = state_of(script.new_model())
    assert max((expected.state[name] - first[name]).abs().max() for name in first) > 5 * tolerance
    results = ranks.run(num_ranks, on_ranks, script)
    for result in results:
        toy.assert_close(result.state, expected.state, tolerance)
        assert result.num_steps == expected.num_steps
        assert way is None or result.way.startswith(way), result.way
        for shown, wanted in zip(result.losses, expected.losses, strict=True) if losses else ():
            assert wanted != wanted or abs((shown or 0) - wanted) <= 3 * tolerance * (1 + abs(wanted)), result.losses
    return results
