"""What only a card feels, counted on the simulated one: the host's waits, copies to the host, and missing kernels."""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
from fastNLP import Callback, RawTextCallback, TorchGradClipCallback
from torch import nn
from torch.utils.data import DataLoader

from fastnlp_ds.callbacks import PreemptionCallback, ThroughputCallback
from fastnlp_ds.nn import MoE
from fastnlp_ds.zero import zeroing
from tests.support import spread, toy
from tests.support.callbacks import clip_twice, plain_clip_twice
from tests.support.cards import bounds_memory
from tests.support.operators import Operators
from tests.support.pool import reusable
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


def clip(optimizer):
    return [TorchGradClipCallback(0.1)]


class Deep(toy.Toy):
    """It has two parameters for each of its `depth` further layers."""

    def __init__(self, depth=1, states_weight=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(13, 13) for _ in range(depth))
        self.states_weight = states_weight

    def features(self, words, x):
        hidden = super().features(words, x)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return hidden

    def train_step(self, index, words, x, target):
        if self.states_weight:
            return toy.tagging_loss(self(words, x), index, words)
        return super().train_step(words, x, target)


def short_job(strategy, precision, num_ranks, *, clips=True, accumulation=1, **model_kwargs):
    """Seven steps, of which the sixth has no trial. Stage 3 keeps the small weights, as it does a large model's."""
    config = {"zero_optimization": {"stage3_param_persistence_threshold": 20} if "3" in strategy else {}}
    config |= {"fp16": {"initial_scale_power": 4}} if "fp16" in precision else {}
    job = Job(strategy=strategy, model=Deep, model_kwargs=model_kwargs, optimizer=toy.adamw, n_epochs=1)
    job.options, job.num_samples = {"precision": precision, "config": config}, 14 * num_ranks * accumulation
    job.callbacks, job.trainer = clip if clips else toy.no_callbacks, {"accumulation_steps": accumulation}
    return job


@reusable
def waits_of_a_step(job, folder):
    counting = Counting()
    logging = RawTextCallback(print_every=1), ThroughputCallback(jsonl=folder / "log.jsonl")
    trainer = job.new_trainer(counting, PreemptionCallback(folder), *logging, progress_bar=None)
    trainer.run()
    assert not trainer.driver.model.skipped_steps
    return [place for place in counting.steady(job.trainer["accumulation_steps"])[0] if not bounds_memory(place)]


@pytest.mark.parametrize("states_weight", [False, True])
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("num_ranks", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-mixed", "fp16-mixed"])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core(
    ("strategy", "precision", "num_ranks", "clips", "states_weight"),
    [(STAGE_0, "bf16", 1, True, True), (STAGE_2, "bf16", 2, True, False), (STAGE_3, "fp16", 2, False, True)],
)
def test_a_steady_step_waits_once(npu_ranks, tmp_path, strategy, precision, num_ranks, clips, states_weight):
    job = short_job(strategy, precision, num_ranks, clips=clips, states_weight=states_weight)
    for waits in npu_ranks.run(num_ranks, waits_of_a_step, job, tmp_path):
        assert len(waits) == 1, Counter(waits)


def as_a_tokenizer_would(samples):
    from transformers import BatchEncoding

    return DataLoader(samples, 2, collate_fn=lambda rows: BatchEncoding(torch.utils.data.default_collate(rows)))


@pytest.mark.slow
def test_a_tokenizers_output_goes_to_the_card_without_a_wait(npu_ranks, tmp_path):
    job = short_job(STAGE_0, "fp32", 1)
    job.loader = as_a_tokenizer_would
    assert len(npu_ranks.run(1, waits_of_a_step, job, tmp_path)[0]) == 1


@pytest.mark.parametrize(("strategy", "accumulation", "most"), [(OFFLOAD_2, 2, 4), (OFFLOAD_3, 1, 3)])
@pytest.mark.slow
def test_an_offloaded_step_waits_no_more_for_more_parameters(npu_ranks, tmp_path, strategy, accumulation, most):
    jobs = [short_job(strategy, "bf16", 2, accumulation=accumulation, depth=n, states_weight=True) for n in (1, 4)]
    few, many = (npu_ranks.run(2, waits_of_a_step, job, tmp_path)[0] for job in jobs)
    assert len(few) == len(many) <= most, (Counter(few), Counter(many))


class CountingOperators(Callback):
    """Counts those of the sixth batch."""

    def __init__(self):
        self.operators = Operators()

    def on_train_batch_begin(self, trainer, batch, indices):
        if trainer.global_forward_batches == 5:
            self.operators.__enter__()

    def on_train_batch_end(self, trainer):
        if trainer.global_forward_batches == 6:
            self.operators.__exit__(None, None, None)


@reusable
def operators_beside_the_models(job):
    counting, model = CountingOperators(), job.new_model()
    with Operators() as own:
        model.train_step(**toy.collate(toy.samples(2), [0, 1]))["loss"].backward()
    job.new_trainer(counting).run()
    return counting.operators.counts.total() - own.counts.total()


@pytest.mark.parametrize("num_ranks", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("strategy", STAGES[:3])
@pytest.mark.core(("strategy", "precision", "num_ranks"), [(STAGE_0, "bf16", 1), (STAGE_2, "fp32", 2)])
def test_a_step_has_no_operator_for_each_parameter(cpu_ranks, strategy, precision, num_ranks):
    """Stage 3 gathers each module's weights, and so has some."""
    jobs = [short_job(strategy, precision, num_ranks, depth=depth) for depth in (2, 22)]
    few, many = (cpu_ranks.run(num_ranks, operators_beside_the_models, job)[0] for job in jobs)
    assert 0 < few < 200
    assert many - few <= 8  # for 40 more parameters. Other ranks own other slices, and another step may be clipped


@reusable
def train_in_small_parts(job):
    with mock.patch.object(zeroing, "_WAITING_NUMEL", 100):
        return toy.train(job)


@pytest.mark.parametrize(
    ("strategy", "precision"), [*((each, "fp32") for each in (*STAGES, OFFLOAD_2)), (STAGE_0, "fp16")]
)
@pytest.mark.core(("strategy", "precision"), [(STAGE_0, "fp16"), (STAGE_2, "fp32")])
def test_a_weight_of_zero_on_the_card_leaves_no_nan(npu_ranks, strategy, precision):
    """Samples 0 to 3 have no labels, in a first micro-batch and in a later one. fp16 rescales the sum at each."""
    order = [0, 4, 1, 5, 6, 2, 7, 3, *range(8, 24)]
    options = {"precision": precision, "config": {"zero_optimization": {"reduce_bucket_size": 230}}}
    options["config"]["fp16"] = {"loss_scale": 64}
    job = Job(strategy=strategy, model=toy.Tagger, options=options, n_epochs=1, callbacks=clip)
    job.loader, job.trainer = partial(picked, order), {"accumulation_steps": 3}
    results = npu_ranks.run(2, train_in_small_parts, job)
    assert (results[0][1][0], results[1][1][1]) == ([0, 1], [2, 3])
    toy.assert_like_big_batches(results, job, toy.chunks(order, 12), 1e-5 if precision == "fp32" else 1e-3)


def picked(order, samples):
    return DataLoader([samples[index] for index in order], 2)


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


class Penalised(toy.Toy):
    """It reads each weight before its module runs, and so while stage 3 is still fetching it."""

    def train_step(self, words, x, target):
        penalty = sum(parameter.square().sum() for parameter in self.parameters()).sqrt()
        return {"loss": super().train_step(words, x, target)["loss"] + 0.01 * penalty}


@pytest.mark.slow
def test_a_weight_that_is_on_its_way_to_the_card_is_waited_for(npu_ranks):
    zero = {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 10000}
    job = Job(strategy=OFFLOAD_3, model=Penalised, n_epochs=1, num_samples=12)
    job.options = {"config": {"zero_optimization": zero}}
    toy.assert_like_script(npu_ranks.run(1, toy.train, job), job)


class OnTwoStreams(toy.Toy):
    """As autograd does for a layer that ran on another stream, it gives one gradient there, and not yet finished."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3))
        self.stream = None

    def forward(self, words, x):
        if x.device.type == "npu" and self.stream is None:
            self.stream, block = torch.npu.Stream(), ExitStack()

            def begin(gradient):
                on_host = gradient.cpu().pin_memory()
                self.stream.wait_stream(torch.npu.current_stream())
                block.enter_context(torch.npu.stream(self.stream))
                return on_host.to(gradient.device, non_blocking=True)

            self.shift.register_hook(begin)
            self.shift.register_post_accumulate_grad_hook(lambda _: block.close())
        return super().forward(words, x) + self.shift


@pytest.mark.slow
def test_a_gradient_from_another_stream_is_waited_for(npu_ranks):
    job = Job(strategy=STAGE_2, model=OnTwoStreams, n_epochs=1, num_samples=8)
    toy.assert_like_script(npu_ranks.run(1, toy.train, job), job)
