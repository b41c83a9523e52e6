"""Batches under a real limit on memory, and what "auto" costs when they fit."""

import resource
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
from fastNLP import Callback, Trainer
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from fastnlp_ds import overrides
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.meter import Meter, check_indices
from fastnlp_ds.training.trial.runs import Trial
from tests.support import chunks, reference, sentences, tiers, toy
from tests.support.chunks import Model
from tests.support.pool import reusable
from tests.support.sentences import Script
from tests.support.toy import STAGE_2, STAGE_3

CAP = 96 * 2**20  # that a rank may take once its Trainer is built
WIDTH = 32


class Deep(nn.Module):
    """Each layer keeps twelve vectors for each token, and costs little else."""

    def __init__(self, num_layers=4):
        super().__init__()
        self.embedding = nn.Embedding(23, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(num_layers))

    def forward(self, words):
        hidden = self.embedding(words)
        for layer in self.layers:
            inner = layer(hidden + hidden.mean(1, keepdim=True))
            for _ in range(11):
                inner = inner.sin()
            hidden = hidden + inner / len(self.layers)
        return hidden


class Tagger(nn.Module):
    def __init__(self, num_layers=8):
        super().__init__()
        self.encoder = Deep(num_layers)
        self.head = nn.Linear(WIDTH, 3)

    def train_step(self, words):
        tags = (words % 3).masked_fill(words > 17, -100)
        return {"loss": functional.cross_entropy(self.head(self.encoder(words)).flatten(0, 1), tags.flatten())}


class Pooled(Deep):
    def forward(self, words):
        return super().forward(words).mean(1)


class DualEncoder(nn.Module):
    def __init__(self, num_layers=4):
        super().__init__()
        self.encoder = Pooled(num_layers)

    def train_step(self, words):
        scores = self.encoder(words.flip(1) // 2) @ self.encoder(words).T
        return {"loss": functional.cross_entropy(scores, torch.arange(len(words)))}


def loader_of(lengths, num_rows):
    """A batch for each length."""
    generator = torch.Generator().manual_seed(0)
    rows = [row for length in lengths for row in torch.randint(23, (1024, length), generator=generator)]
    return DataLoader([{"words": row} for row in rows], num_rows)


def build(kind):
    torch.manual_seed(0)
    model = kind()
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def skip_on_cards(ranks):
    if ranks.num_cards:
        pytest.skip("ulimit -d does not limit a card")


def under_the_cap(kind, strategy, lengths, size="auto"):
    model, optimizer = build(kind)
    options = {"strategy": strategy, "micro_batch_size": size}
    trainer = Trainer(model, loader_of(lengths, 512), optimizer, n_epochs=1, deepspeed_kwargs=options)
    limit = psutil.Process().memory_info().data + CAP
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    trainer.run()
    return toy.weights_of(model)


def kept_bytes(model, words):
    sizes = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.setdefault(t.data_ptr(), t), lambda t: t):
        model.train_step(words)
    return sum(tensor.nbytes for tensor in sizes.values())


@pytest.mark.parametrize(
    ("kind", "strategy"), [(Tagger, STAGE_2), tiers.repeat(Tagger, STAGE_3), tiers.repeat(DualEncoder, STAGE_2)]
)
def test_a_late_batch_of_eight_times_the_cap_trains_to_the_same_weights(ranks, kind, strategy):
    skip_on_cards(ranks)
    lengths = [1, 128]
    model, optimizer = build(kind)
    assert 512 * kept_bytes(model, torch.ones(1, lengths[-1], dtype=torch.long)) > 8 * CAP
    reference.run(model, optimizer, loader_of(lengths, 1024), [], n_epochs=1)
    for weights in ranks.run(2, under_the_cap, kind, strategy, lengths):
        toy.assert_close(weights, toy.weights_of(model))


def under_a_whole_cap(kind, strategy, num_layers):
    """Each rank has 1,024 rows, which keep over eight times all that the process may have."""
    model, optimizer = build(partial(kind, num_layers))
    trainer = Trainer(
        model, loader_of([128, 128], 1024), optimizer, n_epochs=1, deepspeed_kwargs={"strategy": strategy}
    )
    limit = psutil.Process().memory_info().data + 256 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    trainer.run()
    return toy.weights_of(model), limit


def in_checkpointed_parts(forward, words):
    return torch.cat(
        [checkpoint(forward, part, use_reentrant=True) for part in words.float().requires_grad_().split(64)]
    )


@pytest.mark.soak
@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.parametrize(("kind", "num_layers"), [(Tagger, 34), (DualEncoder, 17)])
def test_a_batch_of_eight_times_the_whole_ulimit_trains_to_the_same_weights(ranks, kind, num_layers, strategy):
    skip_on_cards(ranks)
    model, optimizer = build(partial(kind, num_layers))
    first = toy.weights_of(model)
    kept = 1024 * kept_bytes(model, torch.ones(1, 128, dtype=torch.long))
    encode = model.encoder.forward
    model.encoder.forward = partial(in_checkpointed_parts, lambda words: encode(words.long()))
    reference.run(model, optimizer, loader_of([128, 128], 2048), [], n_epochs=1)
    expected = toy.weights_of(model)
    moved = max(float((expected[name] - first[name]).abs().max()) for name in first)
    for weights, limit in ranks.run(2, under_a_whole_cap, kind, strategy, num_layers, timeout=900):
        gap = max(float((expected[name] - weights[name]).abs().max()) for name in first)
        print(f"{strategy}: {kept >> 20} MiB kept under {limit >> 20} MiB, {gap:.1e} off a move of {moved:.1e}")
        assert kept > 8 * limit and gap < min(1e-5, 1e-3 * moved)


def fails_under_the_cap():
    with pytest.raises(RuntimeError, match="allocate memory") as caught:
        under_the_cap(Tagger, STAGE_2, [128], size=512)
    return f"{caught.value} {getattr(caught.value, '__notes__', '')}"


@pytest.mark.slow
def test_a_chunk_that_does_not_fit_says_what_to_try(ranks):
    skip_on_cards(ranks)
    assert "Memory ran out at ZeRO stage 2. Try, in this order: " in ranks.run(1, fails_under_the_cap)[0]


@reusable
def trials_and_weights(script, num_bytes):
    runs = []

    def run(*args, own=Trial.run, **kwargs):
        runs.append(None)
        return own(*args, **kwargs)

    with overrides.attribute(Trial, "run", run):
        result = chunks.on_ranks(script, num_bytes)
    return len(runs), result


def test_auto_leaves_a_batch_that_fits_as_it_is(ranks):
    script = Script(model=partial(Model, dropout=0.3), batch_size=12)
    (ample, plain), (tight, measured) = (ranks.run(1, trials_and_weights, script, n)[0] for n in (2**30, 2**17))
    assert (ample, tight) == (0, 1)
    assert plain.rows == measured.rows == [12, 12, 1] * 2 and "at a time" not in measured.line
    toy.assert_close(measured.state, plain.state, 0)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
def test_a_cut_batch_costs_one_more_forward_pass(ranks, strategy):
    script = Script(model=Model, strategy=strategy, batch_size=12, num_samples=48, options={"micro_batch_size": 5})
    for result in ranks.run(2, chunks.on_ranks, script):
        assert result.rows == [4] * (2 * 3 * 4)  # forward and backward, for three chunks of four batches


def test_the_share_of_attention_is_measured_and_grows_with_the_length():
    layer = nn.TransformerEncoderLayer(24, 4, 48, batch_first=True)

    def measured(length):
        rows = torch.randn(2, length, 24)
        with Meter({length}) as meter:
            layer(rows)
        return meter.total.cost(Size.of(rows)), Size.of(rows)

    (short, _), (long, size) = measured(20), measured(200)
    assert 0.75 < short.of(size) / long.of(size) < 1.5
    assert Cost.bound_for(layer).of(size) > long.of(size)


def test_an_index_is_checked_before_a_card_gets_it():
    class OnCard(torch.Tensor):
        device = torch.device("cuda")

    table = torch.zeros(2, 3)
    index = torch.tensor([0, 2]).as_subclass(OnCard)
    check_indices("index_select", (table, 1, index))
    check_indices("index", (table, [None, index]))
    for name, args in {
        "index_select": (table, 0, index),
        "index": (table, [index]),
        "embedding": (table, index),
    }.items():
        with pytest.raises(IndexError):
            check_indices(name, args)


class Waits(Callback):
    def __init__(self):
        self.marks = []

    def on_fetch_data_begin(self, trainer):
        self.marks.append(len(sys.modules["torch_npu"].streams.WAITS))


def waits_of_a_step(script, num_bytes):
    waits = Waits()
    with chunks.little_room(num_bytes):
        trainer = script.new_trainer(waits)
        trainer.run()
    found = Counter(sys.modules["torch_npu"].streams.WAITS[slice(*waits.marks[4:6])])
    with trainer.driver.weights():
        return sentences.state_of(trainer.model), found, max(chunks.rows_seen())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [STAGE_2, tiers.repeat(STAGE_3)])
def test_on_a_simulated_card_chunks_add_no_wait(npu_ranks, strategy):
    script = Script(model=Model, strategy=strategy, batch_size=8, num_samples=112, n_epochs=1)
    by_number = replace(script, options={"micro_batch_size": 3})
    _, usual, _ = npu_ranks.run(2, waits_of_a_step, script, None)[0]
    for each, num_bytes in ((script, 2**14), (by_number, None)):
        state, waits, most_rows = npu_ranks.run(2, waits_of_a_step, each, num_bytes)[0]
        toy.assert_close(state, sentences.alone(script, 2).state)
        # Stage 3 gathers and reduces for each chunk, and itself limits how many of those are under way.
        added = [place for place in waits - usual if strategy == STAGE_2 or "/deepspeed/runtime/zero/" not in place]
        assert most_rows < 8 and not added, (waits, usual)
