"""What only a card feels, counted on the simulated one: the host's waits, copies to the host, and missing kernels."""

import os
import sys
from collections import Counter
from itertools import pairwise

import deepspeed
import pytest
import torch
import torch.distributed as dist
from fastNLP import Callback, RawTextCallback, TorchGradClipCallback
from torch.utils.data import DataLoader

from fastnlp_ds.callbacks import PreemptionCallback, ThroughputCallback
from fastnlp_ds.nn import MoE
from tests.support import spread, toy
from tests.support.callbacks import clip_twice, plain_clip_twice
from tests.support.toy import OFFLOAD_2, OFFLOAD_3, STAGE_0, STAGE_2, STAGE_3, STAGES, Job


class Counting(Callback):
    """Notes the simulator's counts as each batch begins."""

    def __init__(self):
        self.marks = []

    def on_fetch_data_begin(self, trainer=None):
        simulator = sys.modules["torch_npu"]
        self.marks.append((len(simulator.streams.WAITS), Counter(simulator.copies.COPIED)))

    def steady(self, count=1):
        """The waits and the copied bytes of `count` batches, late in the run."""
        (start, before), (stop, after) = self.marks[-2 - count], self.marks[-2]
        return sys.modules["torch_npu"].streams.WAITS[start:stop], after - before


def waits_of_ours(job, folder):
    counting = Counting()
    logging = RawTextCallback(print_every=1), ThroughputCallback(jsonl=folder / "log.jsonl")
    trainer = job.new_trainer(counting, PreemptionCallback(folder), *logging, progress_bar=None)
    trainer.run()
    return counting.steady()[0], trainer.driver.config


def waits_of_bare_deepspeed(job, config):
    torch.npu.set_device(int(os.environ["RANK"]))
    dist.init_process_group("hccl")
    model, counting = job.new_model(), Counting()
    model.forward = lambda index, words, x, target: torch.nn.functional.cross_entropy(
        toy.Toy.forward(model, words, x.to(model.scale.dtype)), target
    )
    config = config | {"managed_gradient_accumulation": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=job.optimizer(model), config=config)
    for batch in DataLoader(toy.samples(24), 2):
        counting.on_fetch_data_begin()
        engine.backward(engine(**{key: value.to(engine.device, non_blocking=True) for key, value in batch.items()}))
        engine.step()
    return counting.steady()[0]


def clip(optimizer):
    return [TorchGradClipCallback(0.1)]


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("strategy", [*STAGES, OFFLOAD_2, OFFLOAD_3])
@pytest.mark.core(("strategy", "precision", "clips"), [(STAGE_2, "bf16", True)])
def test_a_steady_step_adds_at_most_one_wait_to_bare_deepspeeds(npu_ranks, tmp_path, strategy, precision, clips):
    job = Job(strategy=strategy, optimizer=toy.adamw, num_samples=48, n_epochs=1, options={"precision": precision})
    job.callbacks = clip if clips else toy.no_callbacks
    ours, config = npu_ranks.run(2, waits_of_ours, job, tmp_path)[0]
    bare = npu_ranks.run(2, waits_of_bare_deepspeed, job, config)[0]
    assert 0 < len(ours) <= len(bare) + 1, (Counter(ours), Counter(bare))


class Routed(toy.Toy):
    def __init__(self):
        super().__init__()
        self.moe, self.waits = MoE(32, 3, num_experts=4), []

    def features(self, words, x):
        waits, hidden = sys.modules["torch_npu"].streams.WAITS, super().features(words, x)
        wide, marks = torch.nn.functional.pad(hidden, (0, 19)), []

        def note(*_):
            marks.append(len(waits))

        self.waits.append(marks)
        note()
        mixed = self.moe(wide, mask=words[:, 0] >= 0).output
        note()
        for tensor in (wide, mixed) if mixed.requires_grad else ():
            tensor.register_hook(note)
        return hidden + mixed[:, :13]


def waits_of_experts(job):
    from torch_npu.operators import CALLS

    (trainer := job.new_trainer()).run()
    trained = trainer.model.waits[-1]
    trainer.driver.predict(DataLoader(toy.samples(8), 2))
    assert CALLS["npu_moe_distribute_dispatch_v2"]
    return [[stop - start for start, stop in pairwise(marks)] for marks in (trained, trainer.model.waits[-1])]


@pytest.mark.slow
def test_a_layer_of_experts_waits_at_most_twice_in_a_pass(npu_ranks):
    job = Job(model=Routed, n_epochs=1, options={"precision": "bf16"})
    for (forward, _, backward), (fused,) in npu_ranks.run(2, waits_of_experts, job):
        assert (forward, backward, fused) == (2, 0, 2)  # one is for the mask


def copied_in_a_step(job):
    counting, recorder = Counting(), toy.Recorder()
    (trainer := job.new_trainer(counting, recorder)).run()
    pieces = trainer.driver.runtime.sharding.pieces.values()
    copied = counting.steady(job.trainer["accumulation_steps"])[1]
    return toy.weights_of(trainer.model), recorder.batches, copied, sum(piece.stop - piece.start for piece in pieces)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.core(("count", "overlap"), [(2, True)])
def test_an_offloaded_gradient_goes_down_once_and_is_whole_when_it_is_clipped(npu_ranks, count, overlap):
    options = {"config": {"zero_optimization": {"overlap_comm": overlap}}}
    job = Job(strategy=OFFLOAD_2, model_kwargs={"rows": 2300}, callbacks=clip_twice, options=options, n_epochs=1)
    job.trainer, job.num_samples = {"accumulation_steps": count}, 48  # so that it ends with no trial
    results = npu_ranks.run(2, copied_in_a_step, job)
    toy.assert_like_plain(results, job, before_step=plain_clip_twice)
    for *_, copied, numel in results:  # what goes up is the new weights, and the sum so far for a later micro-batch
        assert [copied["down"] / numel, copied["up"] / numel] == pytest.approx([4 * count] * 2, abs=0.08)


@pytest.mark.parametrize("callbacks", [toy.no_callbacks, clip])
@pytest.mark.slow
def test_an_offloaded_sum_of_16_bits_travels_in_16_bits(npu_ranks, callbacks):
    job = Job(strategy=OFFLOAD_2, model_kwargs={"rows": 2300}, optimizer=toy.sgd, callbacks=callbacks, n_epochs=1)
    job.options, job.trainer, job.num_samples = {"precision": "bf16"}, {"accumulation_steps": 4}, 64
    (weights, _, copied, numel), _ = npu_ranks.run(2, copied_in_a_step, job)
    assert [copied["down"] / numel, copied["up"] / numel] == pytest.approx([8, 8], abs=0.2)
    job.strategy = STAGE_2
    torch.testing.assert_close(weights, npu_ranks.run(2, copied_in_a_step, job)[0][0], atol=2e-3, rtol=2**-7)


def fused_kinds():
    makers = {
        "AdamW": torch.optim.AdamW,
        "AdamW with a tensor for its rate": lambda parameters: torch.optim.AdamW(parameters, torch.tensor(0.01)),
        "Adam": torch.optim.Adam,
        "SGD": torch.optim.SGD,
        "Adagrad": torch.optim.Adagrad,
    }
    fused = []
    for strategy, model in ((STAGE_3, toy.Toy), (OFFLOAD_2, spread.WithTable)):
        for name, make in makers.items():
            job = Job(strategy=strategy, model=model, optimizer=lambda m, make=make: make(m.parameters()), n_epochs=1)
            (trainer := job.new_trainer(n_batches=2)).run()
            fused += [name] * bool(trainer.driver.optimizers[0].defaults["fused"])
    return fused, list(makers)


@pytest.mark.slow
def test_no_optimizer_falls_back_to_the_cpu(npu_ranks):
    ((fused, under_offload),) = npu_ranks.run(1, fused_kinds)
    assert fused == ["AdamW", *under_offload]
    assert "fall back" not in npu_ranks.outputs[0]


@pytest.mark.parametrize("timeout", [20, 1000])
@pytest.mark.slow
def test_hccl_times_out_before_the_watchdog(npu_ranks, timeout):
    npu_ranks.run(1, toy.train.__call__, Job(n_epochs=1, options={"timeout": timeout}))
    assert "watchdog" not in npu_ranks.outputs[0]


class Tempered(toy.Toy):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(1.5))

    def features(self, words, x):
        return super().features(words, x) * self.temperature


@pytest.mark.slow
def test_a_card_clips_a_parameter_without_dimensions(npu_ranks):
    job = Job(strategy=STAGE_0, model=Tempered, callbacks=clip_twice, n_epochs=1)
    toy.assert_like_plain(npu_ranks.run(2, toy.train, job), job, before_step=plain_clip_twice)
