"""Stage 3 keeps weights and gradients sharded while backward replays chunks, and changes no result."""

import functools

import pytest
import torch
from fastNLP import Callback
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import pack_padded_sequence

from fastnlp_ds.training.rows import recompute
from fastnlp_ds.training.setup import activation_checkpointing
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import OFFLOAD_3, STAGE_2, STAGE_3, Job, Toy

NUM_LAYERS = 6
SMALL = {"stage3_max_live_parameters": 10, "stage3_max_reuse_distance": 10, "stage3_param_persistence_threshold": 0}


class Experts(nn.Module):
    """A leaf, in which a row reaches only one expert."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(13, 13) for _ in range(3))

    def forward(self, hidden):
        return torch.stack([self.experts[int(row[:3].argmax())](row) for row in hidden])


class Recurrent(nn.Module):
    """Its weights are used once for each time step, and the ranks have different numbers of those."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(13, 13)

    def forward(self, hidden):
        lengths = hidden[:, :4].argmax(1).cpu() + 1
        return self.rnn(pack_padded_sequence(hidden.expand(4, -1, -1), lengths, enforce_sorted=False))[1][0]


class Chunked(Toy):
    """Its layers take an input that needs a gradient. The first is used twice in a chunk, and once outside."""

    cuts_its_batches = True

    def __init__(self, last=nn.Identity, step="plain", is_cut=True):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(13, 13), nn.Tanh()) for _ in range(NUM_LAYERS)]
        self.layers = nn.Sequential(*layers, last(), layers[0])
        self.step, self.is_cut = step, is_cut

    def encode(self, hidden):
        if not self.is_cut:
            return self.layers(hidden)
        return torch.cat([recompute.run(self.layers, self.layers, (row,), {}, row.device) for row in hidden.split(1)])

    def train_step(self, words, x, target):
        features = self.features(words, x)
        if self.step == "unused chunks":
            features = features + self.encode(features).detach()
        hidden = self.encode(self.layers[0](features))
        loss = nn.functional.cross_entropy(self.head(hidden), target)
        if self.step == "penalty":
            (slope,) = torch.autograd.grad(loss * len(x), features, create_graph=True)
            loss = loss + slope.square().mean()
        if self.step == "reads gradient":
            (slope,) = torch.autograd.grad(loss, self.layers[2][0].bias, retain_graph=True)
            self.slopes = [*getattr(self, "slopes", []), slope]
        return {"loss": loss, "loss_weight": len(x)}


class Again(Callback):
    """A second forward and backward pass, whose graph is run twice."""

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        loss = trainer.train_step(self.batch)["loss"]
        loss.backward(retain_graph=True)
        (0.5 * loss).backward()


def again(optimizer):
    return [Again()]


def job_for(*, is_cut=True, strategy=STAGE_3, options=None, callbacks=toy.no_callbacks, **model):
    zero = SMALL | {"leaf_module": {"classes": ["Experts"]}} if strategy != STAGE_2 else {}
    options = {"config": {"zero_optimization": zero, "fp16": {"initial_scale_power": 8}}} | (options or {})
    if not options.get("precision", "").startswith("fp16"):
        del options["config"]["fp16"]
    model = functools.partial(Chunked, is_cut=is_cut, **model)
    return Job(strategy=strategy, options=options, model=model, callbacks=callbacks, batch_size=3, n_epochs=1)


CASES = {
    "plain": {},
    "stage 2": {"strategy": STAGE_2, "last": Experts},
    "offload": {"strategy": OFFLOAD_3},
    "leaf": {"last": Experts},
    "recurrent": {"last": Recurrent},
    "penalty": {"step": "penalty"},
    "unused chunks": {"step": "unused chunks"},
    "second passes": {"callbacks": again},
    "recomputed blocks": {"options": {"activation_checkpointing": True}},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core("case", ["leaf"])
def test_chunks_train_as_the_whole_batch_does_in_one_process(ranks, case):
    toy.assert_like_script(ranks.run(2, toy.train, job_for(**CASES[case])), job_for(is_cut=False, **CASES[case]))


@pytest.mark.slow
def test_the_same_on_a_card(npu_ranks):
    toy.assert_like_script(npu_ranks.run(2, toy.train, job_for(last=Experts)), job_for(is_cut=False, last=Experts))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16-mixed"])
def test_16_bits_take_the_same_steps_but_for_rounding(ranks, precision):
    results = ranks.run(2, toy.train, job_for(options={"precision": precision}))
    toy.assert_like_script(results, job_for(is_cut=False), 2e-3 if precision == "fp16" else 1e-2)


@reusable
def slopes(is_cut):
    trainer = job_for(is_cut=is_cut, step="reads gradient").new_trainer()
    trainer.run()
    return trainer.model.slopes, toy.weights_of(trainer.model)


@pytest.mark.slow
def test_autograd_grad_gets_a_weights_gradient_of_all_chunks(ranks):
    toy.assert_close(ranks.run(2, slopes, True), ranks.run(2, slopes, False))


@reusable
def watch_memory():
    """The most weights of the layers that were whole at once, and in which replay each gradient was reduced."""
    trainer = job_for(last=Experts).new_trainer()
    layers, zero = trainer.model.layers, trainer.driver.runtime.zero.sharding.zero
    storages, whole, replays, reduced = [], [], [], []

    def note_weight(module, inputs, output):
        storages.append(StorageWeakRef(module.weight.untyped_storage()))
        whole.append(len({storage.cdata for storage in storages if not storage.expired()}))
        replays.extend([1] * (module is layers[1][0] and recompute.is_replaying()))

    def partition(parameters, *args, original=zero.partition_grads):
        for name, watched in (("plain", layers[3][0].weight), ("leaf", layers[NUM_LAYERS].experts[0].weight)):
            reduced.extend((name, len(replays)) for parameter in parameters if parameter is watched)
        return original(parameters, *args)

    for layer in layers[1:NUM_LAYERS]:
        layer[0].register_forward_hook(note_weight, prepend=True)
    zero.partition_grads = partition
    trainer.run()
    return max(whole), len(replays), reduced


def test_weights_are_freed_and_gradients_reduced_chunk_by_chunk(ranks):
    most_whole, num_replays, reduced = ranks.run(2, watch_memory)[0]
    assert most_whole <= 2 and num_replays == 12
    for kind in ("plain", "leaf"):
        moments = [replay for name, replay in reduced if name == kind]
        assert len(moments) == 12 and all(replay <= number + 1 for number, replay in enumerate(moments, start=1))


def test_a_chunk_keeps_no_input_of_its_recomputed_blocks_and_is_replayed_in_the_modes_that_it_had():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.5), nn.Tanh()) for _ in range(3))).eval()
    layers[0].requires_grad_(False)
    rows, inputs = torch.randn(4, 5, requires_grad=True), []
    (expected,) = torch.autograd.grad(layers(rows).sum(), rows)
    for block in layers:
        activation_checkpointing.apply(block, rows.device)
    layers[2].register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    output = recompute.run(layers, layers, (rows,), {}, rows.device)
    assert inputs[0].expired()
    layers.train().requires_grad_(True)
    output.sum().backward()
    assert torch.equal(rows.grad, expected) and layers[0][0].weight.grad is None and layers[1][1].training
