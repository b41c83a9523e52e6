"""The memory model, `fastnlp-ds plan`, and strategy="auto"."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fastnlp_ds
from fastnlp_ds.commands.cli import main
from fastnlp_ds.config import memory
from fastnlp_ds.training.setup import auto_strategy
from tests.support import hf, toy
from tests.support.pool import reusable
from tests.support.toy import OFFLOAD_2, OFFLOAD_3, STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job, Toy


def test_a_large_model_follows_the_zero_papers_arithmetic():
    """16 bytes a parameter, of which the stages split 12, 14 and 16."""
    estimates = fastnlp_ds.estimate_memory(10**12, devices=8, precision="bf16", accelerator="cuda")
    per_parameter = [estimates[strategy].device_bytes / 1e12 for strategy in (STAGE_1, STAGE_2, STAGE_3)]
    for estimate, least in zip(per_parameter, (4 + 12 / 8, 2 + 14 / 8, 16 / 8), strict=True):
        assert least <= estimate <= 1.25 * least
    assert estimates[toy.NVME].disk_bytes >= 14e12 / 8 > estimates[toy.NVME].host_bytes


@given(
    st.integers(10**6, 10**12), st.integers(1, 64), st.sampled_from(["fp32", "bf16"]), st.sampled_from(["cpu", "npu"])
)
def test_more_devices_never_need_more_memory(numel, devices, precision, kind):
    few, many = (
        fastnlp_ds.estimate_memory(numel, devices=n, precision=precision, accelerator=kind)
        for n in (devices, devices + 1)
    )
    assert all(many[name].device_bytes <= few[name].device_bytes for name in fastnlp_ds.STRATEGIES)


def test_plan_reads_counts_and_transformers_configs(tmp_path, capsys):
    assert main(["plan", "7B", "--devices", "8", "--memory", "32GB", "--precision", "bf16"]) == 0
    assert "7,000,000,000 parameters" in (output := capsys.readouterr().out) and "too large" in output
    assert f"would choose {OFFLOAD_2!r}" in output
    model = hf.gpt2()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path)]) == 0
    assert f"{model.num_parameters():,} parameters" in capsys.readouterr().out
    for arguments, message in ((["1T", "--memory", "1"], "No strategy fits"), (["0"], "number of parameters")):
        assert main(["plan", *arguments]) == 1 and message in capsys.readouterr().err


class Wide(Toy):
    """1.4M parameters, which is 5.5 MiB."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(13, 300), *(nn.Linear(300, 300) for _ in range(16)), nn.Linear(300, 13))

    def forward(self, words, x):
        features = self.features(words, x)
        return self.head(features + self.body(features))


SMALL = {
    "reduce_bucket_size": 10**5,
    "stage3_prefetch_bucket_size": 10**5,
    "stage3_max_reuse_distance": 10**5,
    "stage3_max_live_parameters": 10**5,
}


def train_on_cards_of(mib, job):
    os.environ["SIMULATED_NPU_MIB"] = str(mib[int(os.environ["RANK"])])
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder)
    trainer.run()
    peak = torch.npu.max_memory_allocated()
    return toy.weights_of(trainer.model), recorder.batches, trainer.driver.strategy, peak


@pytest.mark.parametrize(
    ("mib", "expected"), [((999, 999), STAGE_1), ((999, 30), STAGE_2), ((16, 999), OFFLOAD_2), ((5, 5), OFFLOAD_3)]
)
@pytest.mark.core("expected", [STAGE_2])
def test_auto_takes_the_fastest_that_fits_the_smallest_card_and_it_does_fit(npu_ranks, mib, expected):
    config = {"zero_optimization": SMALL}
    job = Job(strategy="auto", model=Wide, optimizer=toy.adamw, num_samples=8, n_epochs=1, options={"config": config})
    results = npu_ranks.run(2, train_on_cards_of, mib, job)
    assert [result[2] for result in results] == [expected] * 2
    assert [output.count(f"chose {expected!r}: the fastest that") for output in npu_ranks.outputs] == [1, 0]
    toy.assert_like_plain(results, job, 1e-4)


def estimated_and_measured(strategy, precision):
    job = Job(
        strategy=strategy, model=Wide, optimizer=toy.adamw, num_samples=12, n_epochs=1, options={"precision": precision}
    )
    estimate = fastnlp_ds.estimate_memory(job.new_model(), devices=2, precision=precision)[strategy]
    return estimate.device_bytes, train_on_cards_of((999, 999), job)[3]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, OFFLOAD_2, STAGE_3])
@pytest.mark.core(("strategy", "precision"), [(STAGE_1, "bf16")])
@pytest.mark.keep("precision", ["bf16"])
def test_the_estimate_is_near_the_bytes_that_a_simulated_card_counts(npu_ranks, strategy, precision):
    estimate, measured = npu_ranks.run(2, estimated_and_measured, strategy, precision)[0]
    assert estimate == pytest.approx(measured, rel=0.15)


def test_when_nothing_fits_or_memory_runs_out_the_error_says_what_to_try(npu_ranks):
    for outcome in npu_ranks.attempt(2, train_on_cards_of, (1, 999), Job(strategy="auto", model=Wide)):
        assert "No strategy fits this model" in outcome.error and "Use more devices" in outcome.error
    for mib, batch_size in ((4, 2), (40, 2000)):  # in the set-up, and in a forward pass
        uncut = {"micro_batch_size": batch_size}
        job = Job(model=Wide, batch_size=batch_size, num_samples=2 * batch_size, options=uncut)
        for outcome in npu_ranks.attempt(2, train_on_cards_of, (mib, mib), job):
            assert "'activation_checkpointing': True" in outcome.error and "'deepspeed_stage_3'" in outcome.error


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


@reusable
def train_automatically(job):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder)
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches, trainer.driver.config["zero_optimization"]["stage"]


@pytest.mark.parametrize(
    ("size", "changes", "stage"),
    [
        (1, {}, 0),
        (2, {}, 1),
        (2, {"optimizer": adafactor}, 1),
        (2, {"options": {"config": {"zero_optimization": {"stage": 3}}}}, 3),
    ],
)
@pytest.mark.core("stage", [0, 3])
def test_auto_respects_the_optimizer_and_the_config(ranks, size, changes, stage):
    job = Job(strategy="auto", n_epochs=1, **changes)
    results = ranks.run(size, train_automatically, job)
    assert results[0][2] == stage
    toy.assert_like_plain(results, job)


def pinned_and_estimated(strategy, precision):
    from torch_npu.copies import PINNED

    job = Job(strategy=strategy, model=Wide, optimizer=toy.grouped, num_samples=4, options={"precision": precision})
    (trainer := job.new_trainer()).run()
    runtime = trainer.driver.runtime
    size = memory.measure(trainer.model, runtime.optimizer.param_groups)
    estimate = auto_strategy.estimate(size, runtime.optimizer, runtime.config, runtime.job)
    return sum(PINNED), estimate.host_bytes - 8 * size.numel / 2  # Adam's state is not pinned


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("strategy", [OFFLOAD_2, OFFLOAD_3])
@pytest.mark.core(("strategy", "precision"), [(OFFLOAD_2, "bf16")])
def test_the_estimate_counts_pinned_blocks_as_torch_rounds_them(npu_ranks, strategy, precision):
    pinned, estimate = npu_ranks.run(2, pinned_and_estimated, strategy, precision)[0]
    assert estimate == pytest.approx(pinned, rel=0.03)


def train_on_a_host_of(host_mib, job):
    from torch_npu.copies import PINNED

    auto_strategy.free_host_bytes = lambda: host_mib * 2**20
    return *train_on_cards_of((16, 16), job), sum(PINNED)


@pytest.mark.parametrize(("host_mib", "pins"), [(999, True), (28, False)])
@pytest.mark.core("pins", [False])
def test_auto_does_not_pin_what_fits_only_unpinned(npu_ranks, host_mib, pins):
    config = {"zero_optimization": SMALL}
    job = Job(strategy="auto", model=Wide, optimizer=toy.adamw, num_samples=8, n_epochs=1, options={"config": config})
    results = npu_ranks.run(2, train_on_a_host_of, host_mib, job)
    assert (results[0][2], results[0][4] > 2**20, "not pinned" not in npu_ranks.outputs[0]) == (OFFLOAD_2, pins, pins)
    toy.assert_like_plain(results, job, 1e-4)
