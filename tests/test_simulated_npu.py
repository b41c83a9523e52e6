"""The real Trainer and DeepSpeed's own NPU accelerator, on the simulated Ascend host in tests/support/simulated."""

import dataclasses
import os
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fastNLP import Accuracy, Callback, LoadBestModelCallback, Metric
from torch.utils.data import DataLoader

from tests.support import evaluation, toy
from tests.support.callbacks import clip_twice, plain_clip_twice
from tests.support.pool import reusable
from tests.support.regression import Regressor, priced, train_regressor
from tests.support.resuming import run, warm_up_and_clip, with_layout
from tests.support.toy import NVME, STAGE_1, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job

CARRIED = [strategy for strategy in STRATEGIES if strategy != NVME]  # whose operators compile against CANN


def misuse_the_device():
    torch.npu.set_device(int(os.environ["RANK"]) + 3)
    dist.init_process_group("hccl")
    own = torch.ones(2, device="npu")
    assert own.device.index == dist.get_rank() + 3 and own.double().dtype == torch.float32
    for call, message in [
        (lambda: own + torch.ones(2), "same device"),
        (lambda: own + own.to("npu:0"), "same device"),
        (lambda: dist.all_reduce(torch.ones(2)), "device type cpu"),
        (lambda: dist.all_reduce(own.to("npu:0")), "a tensor on npu:0"),
        (lambda: dist.all_reduce(torch.ones(2, dtype=torch.float64).to("npu")), "unsupported data type"),
        (lambda: torch.npu.set_device(8), "Invalid device"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    dist.all_reduce(own)
    return own.tolist()


def test_the_simulator_refuses_what_an_npu_refuses(npu_ranks):
    assert npu_ranks.run(2, misuse_the_device) == [[2, 2]] * 2


def train_and_evaluate(job, device):
    recorder = toy.Recorder()
    arguments = {"evaluate_dataloaders": evaluation.loaders(), "metrics": evaluation.metrics(), "device": device}
    trainer = job.new_trainer(recorder, **arguments)
    trainer.run(num_eval_sanity_batch=0)
    used = [index for index in range(8) if torch.npu.max_memory_allocated(index)]
    return toy.weights_of(trainer.model), recorder.batches, trainer.evaluator.run(), (dist.get_backend(), used)


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
@pytest.mark.parametrize("strategy", CARRIED)
@pytest.mark.core("strategy", [STAGE_2])
@pytest.mark.repeats("deepspeed_stage_1")
def test_every_strategy_on_the_cards_given_with_metrics_and_callbacks(npu_ranks, strategy):
    job = Job(
        strategy=strategy, model=evaluation.Scored, callbacks=clip_twice, n_epochs=1, trainer={"accumulation_steps": 2}
    )
    results = npu_ranks.run(2, train_and_evaluate, job, [5, 2])
    toy.assert_like_plain(results, job, before_step=plain_clip_twice)
    assert [result[3] for result in results] == [("hccl", [5]), ("hccl", [2])]
    model = job.new_model()
    model.load_state_dict(results[0][0])
    evaluation.assert_same_results([result[2] for result in results], model)


def clip_by_norm(optimizer):
    return clip_twice(optimizer)[:1]


@pytest.mark.parametrize("strategy", CARRIED)
@pytest.mark.core("strategy", ["deepspeed_stage_2_offload"])
def test_bf16_with_the_engines_own_clipping(npu_ranks, strategy):
    job = Job(strategy=strategy, options={"precision": "bf16"}, callbacks=clip_by_norm, n_epochs=1)
    results = npu_ranks.run(2, toy.train, job)
    toy.assert_like_plain(
        results, job, 0.02, before_step=lambda m, *_: torch.nn.utils.clip_grad_norm_(m.parameters(), 0.8)
    )


class Overflow(Callback):
    """On rank 1 alone, in the second batch."""

    def on_before_backward(self, trainer, outputs):
        if (trainer.global_forward_batches, trainer.driver.global_rank) == (1, 1):
            outputs["loss"] = outputs["loss"] * 1e9


def train_through_an_overflow(job):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, Overflow())
    trainer.run()
    counts = trainer.driver.model.skipped_steps, trainer.driver.runtime.zero.loss_scale
    return toy.weights_of(trainer.model), recorder.batches[:1] + recorder.batches[2:], counts


@pytest.mark.parametrize("strategy", CARRIED)
@pytest.mark.core("strategy", [STAGE_3])
@pytest.mark.repeats("deepspeed_stage_1", "deepspeed_stage_3_offload")
def test_fp16_skips_the_step_that_overflows(npu_ranks, strategy):
    config = {"fp16": {"initial_scale_power": 8, "hysteresis": 1}}
    job = Job(strategy=strategy, options={"precision": "fp16", "config": config}, n_epochs=1)
    results = npu_ranks.run(2, train_through_an_overflow, job)
    assert [result[2] for result in results] == [(1, 128)] * 2
    toy.assert_like_plain(results, job, 5e-3)


class OnTheHost(Metric):
    """It gathers tensors itself: of unequal lengths, in float64, and on the host."""

    def reset(self):
        self.seen = []

    def update(self, index):
        self.seen += index.tolist()

    def get_metric(self):
        return {"sum": torch.cat(self.all_gather_object(torch.tensor(self.seen, dtype=torch.float64))).sum().item()}


def keep_best(job):
    metrics = {"host": OnTheHost(), "acc": Accuracy()}
    best = LoadBestModelCallback(monitor="acc#acc")
    trainer = job.new_trainer(best, evaluate_dataloaders=DataLoader(toy.samples(9), 2), metrics=metrics)
    trainer.run()
    gathered = trainer.driver.all_gather(torch.tensor([trainer.driver.global_rank]))
    return trainer.evaluator.run(), best.monitor_value, gathered


@pytest.mark.slow
def test_host_tensors_in_metrics_and_the_best_model(npu_ranks):
    for results, best, gathered in npu_ranks.run(2, keep_best, Job(strategy=STAGE_3)):
        assert results == {"sum#host": 36, "acc#acc": best} and gathered == [0, 1]


@pytest.mark.parametrize("strategy", [STAGE_1, "deepspeed_stage_2_offload", STAGE_3])
@pytest.mark.core("strategy", ["deepspeed_stage_2_offload"])
@pytest.mark.repeats("deepspeed_stage_1")
def test_a_resume_restores_the_cards_generator(npu_ranks, tmp_path, strategy):
    job = Job(strategy=strategy, model_kwargs={"dropout": 0.3}, optimizer=toy.adamw, n_epochs=1)
    npu_ranks.run(2, run, job, tmp_path, stop=3)
    toy.assert_close(npu_ranks.run(2, run, job, tmp_path)[0][0], npu_ranks.run(2, run, job, None)[0][0], 0)


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.slow
@pytest.mark.repeats("deepspeed_stage_1", "deepspeed_stage_0")
def test_cpu_ranks_resume_what_npus_saved_and_npus_theirs(npu_ranks, cpu_ranks, tmp_path, strategy):
    job = Job(optimizer=toy.grouped, callbacks=warm_up_and_clip, num_samples=36)
    expected = cpu_ranks.run(1, run, with_layout(job, STAGE_2, 1, 2), None)[0][0]
    npu_ranks.run(2, run, with_layout(job, strategy, 2, 2), tmp_path, stop=4)
    cpu_ranks.run(3, run, with_layout(job, STAGE_2, 3, 1), tmp_path, stop=4)
    last = dataclasses.replace(with_layout(job, strategy, 2, 1), seed=9)
    toy.assert_close(npu_ranks.run(2, run, last, tmp_path)[0][0], expected)


def train_on(accelerator, environment=None, launcher=True, **kwargs):
    os.environ.update(environment or {})
    for name in (
        () if launcher else ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE")
    ):
        del os.environ[name]
    recorder = toy.Recorder()
    trainer = Job(n_epochs=1, options=accelerator).new_trainer(recorder, **kwargs)
    trainer.run()
    return (
        toy.weights_of(trainer.model),
        recorder.batches,
        (dist.get_backend(), str(next(trainer.model.parameters()).device)),
    )


@pytest.mark.parametrize(
    ("options", "device", "launcher", "placed", "warning"),
    [
        ({}, "cpu", True, ("hccl", "npu:0"), ""),
        ({"accelerator": "cpu"}, [0], True, ("gloo", "cpu"), ""),
        ({}, "npu:3", False, ("hccl", "npu:3"), ""),
        ({"accelerator": "npu"}, "cpu", False, ("hccl", "npu:0"), ""),
        ({}, "cpu", False, ("gloo", "cpu"), "Training on the CPU although this host has npu devices. Pass device=0"),
    ],
)
@pytest.mark.core("device", ["npu:3"])
def test_where_training_runs(npu_ranks, options, device, launcher, placed, warning):
    results = npu_ranks.run(1, train_on, options, launcher=launcher, device=device)
    toy.assert_like_plain(results, Job())
    assert results[0][2] == placed
    assert warning in npu_ranks.outputs[0] and ("Training on the CPU" in npu_ranks.outputs[0]) == bool(warning)


@pytest.mark.parametrize(
    ("options", "environment", "device", "message"),
    [
        ({}, {"ASCEND_RT_VISIBLE_DEVICES": "4,6"}, [0, 2], "npu:2 is not there: 2 are visible"),
        ({}, {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, [0], "must be indices in ascending order"),
        ({}, {"SIMULATED_NPU_BROKEN": "3"}, 3, "npu:3 is there, but cannot be used: NPU function error"),
        ({"accelerator": "cuda"}, {"CUDA_VISIBLE_DEVICES": ""}, 0, "No cuda device is available"),
        ({"precision": "bf16"}, {"SIMULATED_NPU_NO_BF16": "1"}, 0, "npu device has no bf16. Use precision 'fp32' or"),
        ({"strategy": NVME}, {"ASCEND_HOME_PATH": ""}, 0, "compiles against CANN. Run `source"),
    ],
)
def test_what_is_not_there_or_unusable_is_refused(npu_ranks, options, environment, device, message):
    (outcome,) = npu_ranks.attempt(1, train_on, options, environment, launcher=False, device=device)
    assert message in outcome.error


def change_accelerator():
    train_on({})
    with pytest.raises(RuntimeError, match="already runs on npu:0, npu:1"):
        train_on({"accelerator": "cpu"})
    return train_on({})


def test_the_choice_holds_for_the_process(npu_ranks):
    toy.assert_like_plain(npu_ranks.run(2, change_accelerator), Job())


def train_on_mixed_hosts():
    with pytest.raises(RuntimeError, match="Rank 0 runs on npu, but rank 1 on cpu"):
        train_on({}, {"ASCEND_RT_VISIBLE_DEVICES": ""} if os.environ["RANK"] == "1" else {})


def test_ranks_on_different_accelerators_are_refused(npu_ranks):
    npu_ranks.run(2, train_on_mixed_hosts)


def test_doctor_reports_although_torch_cannot_be_imported(npu_script):
    job = npu_script.start("-m", "fastnlp_ds", "doctor", env={"ASCEND_HOME_PATH": ""})
    assert job.finish() == 1
    assert f"torch:       {metadata.version('torch')}\n" in job.output and "cannot load Ascend's CANN" in job.output


@pytest.mark.slow
def test_doctor_starts_two_ranks_on_the_visible_cards(npu_script):
    output = npu_script.run("-m", "fastnlp_ds", "doctor", env={"ASCEND_RT_VISIBLE_DEVICES": "2,5,6"})
    assert "npu, with hccl" in output and output.count("Ascend910B3") == 3 and "fp32, bf16, fp16" in output
    assert output.count("on 2 rank(s) ends") == output.count("from plain PyTorch: ok") == 2
    assert output.count("npu_rms_norm") == output.count("size 4096): ok") == 3 and "FAILED" not in output


def threads_of_backward(job):
    trainer, seen = job.new_trainer(device=[5, 2]), set()
    trainer.model.head.weight.register_hook(lambda _: seen.add(Path("/proc/thread-self/comm").read_text().strip()))
    trainer.run()
    return seen


def test_backward_runs_on_each_cards_own_thread(npu_ranks):
    assert npu_ranks.run(2, threads_of_backward, Job(n_epochs=1)) == [{"pt_autograd_5"}, {"pt_autograd_2"}]


@pytest.mark.parametrize(("strategy", "precision"), [(STAGE_2, "bf16"), (STAGE_3, "fp16")])
def test_fp32_features_reach_the_lstm_of_torch_npu_in_16_bits(npu_ranks, strategy, precision):
    job = Job(strategy=strategy, model=Regressor, loader=priced, options={"precision": precision})
    npu_ranks.run(2, train_regressor, job)


@reusable
def save_and_load(folder):
    Job(seed=1).new_trainer().save_model(folder)
    trainer = Job().new_trainer()
    trainer.load_model(folder)
    return toy.weights_of(trainer.model)


def test_load_model_reads_through_the_torch_load_of_torch_npu(npu_ranks, tmp_path):
    toy.assert_close(npu_ranks.run(2, save_and_load, tmp_path)[1], toy.weights_of(Job(seed=1).new_model()), 0)
