import json
import os
import time

import pytest
import torch
from fastNLP import TorchGradClipCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, default_collate

from fastnlp_ds.callbacks import ThroughputCallback
from tests.support import toy
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, Job


def slow_on_rank_1(samples):
    time.sleep(0.1 * int(os.environ["RANK"]))
    return default_collate(samples) | {"attention_mask": torch.tensor([[1, 1, 1, 0]] * len(samples))}


def loader(samples):
    return DataLoader(samples, 2, collate_fn=slow_on_rank_1)


def train(job, folder):
    recorder, throughput = toy.Recorder(), ThroughputCallback(2, jsonl=folder / "a/log.jsonl", tensorboard=folder)
    trainer = job.new_trainer(recorder, TorchGradClipCallback(0.05, "value"), throughput)
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches, throughput.latest


def check(ranks, folder, strategy):
    job = Job(strategy=strategy, loader=loader, n_epochs=1, trainer={"accumulation_steps": 2})
    results, norms = ranks.run(2, train, job, folder), []

    def before_step(model, *_):
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)

    toy.assert_like_plain(results, job, before_step=before_step)
    reports = [json.loads(line) for line in (folder / "a/log.jsonl").read_text().splitlines()]
    assert [report["step"] for report in reports] == [2, 3] and reports[-1] == results[0][2] == results[1][2]
    for report in reports:
        assert report["gradient_norm"] == pytest.approx(norms[report["step"] - 1], rel=1e-4)
        assert report["samples_per_second"] * report["step_seconds"] == pytest.approx(8)
        assert report["tokens_per_second"] == pytest.approx(3 * report["samples_per_second"])
        assert 0.2 <= report["data_seconds"] < report["step_seconds"]
        assert (report["learning_rate"], report["loss_scale"]) == (0.1, 1) and report["peak_memory_bytes"] > 1000
    assert reports[-1]["slowest_rank"] == 1
    assert [output.count("tokens/s") for output in ranks.outputs] == [2, 0]
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("throughput/step_seconds")] == [2, 3]


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2])
@pytest.mark.core("strategy", [STAGE_2])
@pytest.mark.repeats("deepspeed_stage_0")
def test_it_reports_what_happened_and_changes_nothing(ranks, tmp_path, strategy):
    check(ranks, tmp_path, strategy)


def test_on_a_card(npu_ranks, tmp_path):
    check(npu_ranks, tmp_path, STAGE_3)
