"""Any optimizer, any number of them, and parameters that have no gradient."""

import dataclasses
import math
from functools import partial

import pytest
import torch
import transformers
from fastNLP import Callback, LRSchedCallback, TorchGradClipCallback, TorchWarmupCallback
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds.config.optimizers import Lamb
from fastnlp_ds.zero.optimizer.state_view import own_state
from tests.support import spread, toy
from tests.support.models import Change, TwoTasks
from tests.support.optimizers import (
    ApartLars,
    ApartPositional,
    GlobalNorm,
    Lars,
    LateMixing,
    Lookahead,
    no_optimizer,
    without_the_head,
)
from tests.support.pool import reusable
from tests.support.refusals import refused_in_the_run
from tests.support.resuming import resumed, run_and_record
from tests.support.toy import NVME, OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Job, assert_like_script

MUON_TOLERANCE = 2e-3  # it rounds to bf16 inside, which turns a last digit of its input into 2**-8 of its update


def in_turns(optimizer):
    return [Change(())]


@pytest.mark.parametrize("where", [None, "torch_kwargs", "deepspeed_kwargs"])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, STAGE_3])
@pytest.mark.core(("strategy", "where"), [(STAGE_2, None), (STAGE_0, "torch_kwargs")])
@pytest.mark.keep(("strategy", "where"), [(STAGE_2, "torch_kwargs"), (STAGE_3, "deepspeed_kwargs")])
def test_a_parameter_is_skipped_when_it_would_have_no_gradient(ranks, tmp_path, strategy, where):
    job = Job(strategy=strategy, model=partial(TwoTasks, 3), optimizer=toy.adamw, callbacks=in_turns)
    job.trainer = {"torch_kwargs": {"set_grad_to_none": True}} if where == "torch_kwargs" else {}
    job.options = {"set_grad_to_none": True} if where == "deepspeed_kwargs" else {}
    weights, batches = resumed(ranks, tmp_path, job, STAGE_1)
    toy.assert_close(weights, toy.same_script(job, batches))
    assert torch.equal(weights["unused.weight"], job.new_model().unused.weight) and "Warning" not in ranks.outputs[0]


def matrices_and_rest(model):
    matrices = [model.hidden.weight, model.head.weight]
    return matrices, [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]


def sgd_and_adamw(model):
    rest = [p for name, p in model.named_parameters() if "embedding" not in name]
    groups = [{"params": rest[:3]}, {"params": rest[3:], "lr": 0.01}]
    return [torch.optim.SGD(model.embedding.parameters(), 0.5, 0.5), torch.optim.AdamW(groups, 0.02, eps=1e-4)]


def muon_and_adamw(model):
    matrices, rest = matrices_and_rest(model)
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, 0.02, eps=1e-4)]


def schedules(optimizers):
    decays = (torch.optim.lr_scheduler.ExponentialLR(each, 0.9 - 0.2 * at) for at, each in enumerate(optimizers))
    return [TorchGradClipCallback(0.6), *map(LRSchedCallback, decays)]


def warm_up(optimizers):
    return [TorchWarmupCallback(0.4), TorchGradClipCallback(0.6)]


@reusable
def train_and_count(job):
    recorder, steps = toy.Recorder(), []
    trainer = job.new_trainer(recorder)
    optimizers = trainer.optimizers if isinstance(trainer.optimizers, list) else [trainer.optimizers]
    assert trainer.driver.optimizers == optimizers
    for optimizer in optimizers:
        optimizer.register_step_pre_hook(lambda optimizer, *_: steps.append(optimizers.index(optimizer)))
    trainer.run()
    states = [own_state(optimizer).values() for optimizer in optimizers]
    held = [sum(torch.as_tensor(v).numel() for state in each for v in state.values()) for each in states]
    return toy.weights_of(trainer.model), recorder.batches, steps, held


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("optimizer", "callbacks"), [(sgd_and_adamw, warm_up), (muon_and_adamw, schedules)])
@pytest.mark.core(("strategy", "optimizer"), [(STAGE_3, sgd_and_adamw), (OFFLOAD_2, muon_and_adamw)])
def test_several_optimizers_take_one_step_each(ranks, strategy, optimizer, callbacks):
    options = {"config": {"zero_optimization": {"sub_group_size": 40}}} if strategy == STAGE_3 else {}
    job = Job(strategy=strategy, optimizer=optimizer, callbacks=callbacks, options=options)
    job.trainer = {"accumulation_steps": 2}
    results = ranks.run(2, train_and_count, job)
    assert_like_script(results, job, MUON_TOLERANCE if optimizer is muon_and_adamw else 1e-5)
    assert all(result[2] == [0, 1] * 6 for result in results) or strategy == NVME


WHOLE = {
    "AdamW8bit": lambda ps: pytest.importorskip("bitsandbytes").optim.AdamW8bit(ps, 0.02, eps=1e-3, min_8bit_size=200),
    "torch's Adafactor": lambda ps: torch.optim.Adafactor(ps, lr=0.05),
    "Transformers' Adafactor": lambda ps: transformers.Adafactor(ps, weight_decay=0.1),
    "LAMB": lambda ps: Lamb(ps, lr=0.02, eps=1e-4, weight_decay=0.01),
    "own": Lars,
    "apart": ApartLars,
    "mixing": lambda ps: GlobalNorm(ps, lr=0.1, momentum=0.5),
    "wrapping": lambda ps: Lookahead(torch.optim.Adam(ps, lr=0.02, eps=1e-4)),
}


def named(name, model):
    return WHOLE[name]([{"params": group} for group in matrices_and_rest(model)])


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, OFFLOAD_2, STAGE_3])
@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.core(("name", "strategy"), [("apart", STAGE_1), ("wrapping", OFFLOAD_2)])
def test_an_optimizer_that_needs_whole_tensors_across_a_resume(ranks, tmp_path, name, strategy):
    job = Job(strategy=strategy, optimizer=partial(named, name))
    weights, batches = resumed(ranks, tmp_path, job, STAGE_2)
    toy.assert_close(weights, toy.same_script(job, batches))


@pytest.mark.parametrize("strategy", [STAGE_2, NVME])
@pytest.mark.core("strategy", [STAGE_2])
def test_whole_state_is_spread_over_the_ranks(ranks, strategy):
    job = Job(strategy=strategy, optimizer=partial(named, "apart"), n_epochs=1)
    results = ranks.run(2, train_and_count, job)
    assert_like_script(results, job)
    sizes, held = [p.numel() for p in job.new_model().parameters()], [result[3][0] for result in results]
    assert sum(held) == sum(sizes) and max(held) <= max(*sizes, 0.55 * sum(sizes))


@pytest.mark.parametrize(
    ("strategy", "model"), [(NVME, toy.Toy), (STAGE_0, spread.Unbalanced), (STAGE_2, spread.Unbalanced)]
)
@pytest.mark.slow
def test_a_wrapper_resumes_on_disk_and_with_spread_experts(ranks, tmp_path, strategy, model):
    job = Job(strategy=strategy, model=model, optimizer=partial(named, "wrapping"), n_epochs=1)
    batches = toy.joined(ranks.run(2, run_and_record, job, tmp_path, 3))
    results = ranks.run(2, resume_and_gather, job, tmp_path)
    toy.assert_close(results[1][0], toy.same_script(job, batches + toy.joined(results)))


def resume_and_gather(job, folder):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder)
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint(folder))
    return spread.whole_weights(trainer), recorder.batches


class KeepsApart(ApartLars):
    def step(self):
        self.before = {p: p.data.clone() for group in self.param_groups for p in group["params"]}
        super().step()


def save_and_load(folder):
    trainer = Job(optimizer=lambda model: KeepsApart(model.parameters()), num_samples=4).new_trainer()
    trainer.run()
    trainer.save_checkpoint(folder)
    with pytest.raises(RuntimeError, match="KeepsApart keeps some of its state outside"):
        trainer.load_checkpoint(folder)


@pytest.mark.slow
def test_state_that_the_ranks_keep_apart_outside_the_state_is_refused(ranks, tmp_path):
    ranks.run(2, save_and_load, tmp_path)
    assert "cannot resume" in ranks.outputs[0]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_whole_tensors_of_spread_experts_in_bf16_and_fp32(ranks, size):
    options = {"model": spread.WithExperts, "model_kwargs": {"expert_parallel_size": 2}, "n_epochs": 1}
    job = Job(optimizer=partial(named, "apart"), **options)
    spread.assert_like_plain(ranks.run(size, spread.train, job), job)
    job = Job(optimizer=partial(named, "own" if size == 2 else "apart"), options={"precision": "bf16"}, n_epochs=1)
    assert_like_script(ranks.run(size, toy.train, job), job, 2e-2)


@pytest.mark.parametrize(
    ("section", "same", "tolerance"),
    [
        ({"type": "Muon", "params": {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-4}}, muon_and_adamw, MUON_TOLERANCE),
        ({"type": "Lamb", "params": {"lr": 0.02, "eps": 1e-4, "weight_decay": 0.01}}, partial(named, "LAMB"), 1e-5),
    ],
    ids=["Muon", "Lamb"],
)
def test_a_config_names_muon_or_lamb(ranks, section, same, tolerance):
    def optimizers(model):
        built = same(model)
        if same is muon_and_adamw:
            built[1].param_groups[0]["weight_decay"] = 0.1
        return built

    job = Job(optimizer=no_optimizer, options={"config": {"optimizer": section}}, n_epochs=1)
    assert_like_script(ranks.run(2, toy.train, job), dataclasses.replace(job, optimizer=optimizers), tolerance)


def test_lamb_takes_a_step_of_its_rate_times_the_weights_norm():
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([1.0, -1.0])
    Lamb([weight], lr=0.1, bias_correction=False).step()
    toy.assert_close(weight.data, torch.tensor([3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5]))


def test_the_estimate_counts_an_owners_whole_tensors():
    sgd, muon = (fastnlp_ds.estimate_memory(10**9, devices=4, optimizer=name) for name in ("sgd_momentum", "muon"))
    assert muon[STAGE_0] == sgd[STAGE_0] and muon[STAGE_2].device_bytes - sgd[STAGE_2].device_bytes == 8 * 10**9 // 4


@pytest.mark.parametrize("strategy", [STAGE_2, NVME])
@pytest.mark.core("strategy", [STAGE_2])
def test_groups_keep_their_places_and_names_and_a_shared_count_is_resumed(ranks, tmp_path, strategy):
    options = {"config": {"zero_optimization": {"sub_group_size": 40}}} if strategy == NVME else {}
    weights, batches = resumed(
        ranks, tmp_path, job := Job(strategy=strategy, optimizer=ApartPositional, options=options)
    )
    toy.assert_close(weights, toy.same_script(job, batches))


def clips_in_a_hook(model, declared=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) * 0 or None)
    optimizer.mixes_parameters = declared
    return optimizer


def mixes_late(model):
    return LateMixing(model.parameters(), 0.1)


@pytest.mark.parametrize("optimizer", [partial(clips_in_a_hook, declared=True), mixes_late])
def test_mixing_is_declared_for_a_known_class_and_assumed_for_any_other(ranks, optimizer):
    job = Job(strategy=STAGE_2, optimizer=optimizer, n_epochs=4)
    assert_like_script(ranks.run(2, toy.train, job), job)


def test_a_hooks_edit_of_one_ranks_part_is_refused(ranks):
    job = Job(strategy=STAGE_2, optimizer=clips_in_a_hook)
    ranks.run(2, refused_in_the_run, job, Callback(), "mixes_parameters = True")


class OnOwnLoss(Callback):
    def on_before_backward(self, trainer, outputs):
        if not hasattr(self, "plateau"):
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizers, patience=0)
        trend = trainer.global_forward_batches * (9 if trainer.driver.global_rank else -9)  # rank 1's data get harder
        self.plateau.step(outputs["loss"].item() + trend)


class StepsTheHead(Callback):
    def on_after_optimizers_step(self, trainer, optimizers):
        torch.optim.SGD(trainer.model.head.parameters(), 0.1).step()


@pytest.mark.parametrize(
    ("callback", "message"),
    [(OnOwnLoss(), r"lr of group 0 \(SGD\) is .* Give ReduceLROnPlateau"), (StepsTheHead(), r"optimizers=\[first")],
)
def test_different_settings_and_an_optimizer_on_the_side_are_refused(ranks, callback, message):
    ranks.run(2, refused_in_the_run, Job(strategy=STAGE_0, optimizer=without_the_head), callback, message)


def one_nan(data):
    return DataLoader(
        [sample | {"x": sample["x"] * math.nan} if sample["index"] == 5 else sample for sample in data], 2
    )


def test_stage_0_skips_a_step_that_is_not_finite(ranks):
    job = Job(strategy=STAGE_0, loader=one_nan, n_epochs=1)
    results = ranks.run(2, toy.train, job)
    assert_like_script([(weights, batches[:1] + batches[2:]) for weights, batches in results], job)
    assert "Step 2 was skipped" in ranks.outputs[0]
