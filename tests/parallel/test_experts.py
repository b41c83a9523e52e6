"""MoE through the Trainer, against one process."""

import dataclasses
import functools

import pytest
import torch
from fastNLP import Callback, Evaluator, LRSchedCallback
from torch import nn

from fastnlp_ds import estimate_memory
from fastnlp_ds.nn import MoE
from tests.support import evaluation, spread, toy
from tests.support.callbacks import Overflow
from tests.support.resuming import with_layout
from tests.support.spread import (
    SMALL_BUCKETS,
    WithExperts,
    assert_files_hold,
    assert_like_plain,
    decay,
    resume,
    train,
    two_trainers,
)
from tests.support.toy import NVME, OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job

pytestmark = pytest.mark.filterwarnings("ignore:No (positive|negative) samples")


@pytest.mark.parametrize(
    ("strategy", "size", "parallel"),
    [
        (STAGE_2, 1, None),
        (STAGE_0, 2, None),
        (STAGE_1, 2, None),
        (STAGE_2, 2, None),
        (OFFLOAD_2, 2, None),
        (STAGE_3, 2, None),
        (NVME, 2, None),
        (STAGE_0, 4, 2),
        (STAGE_1, 4, 2),
        (STAGE_2, 4, 2),
        (STAGE_2, 4, 4),
    ],
)
@pytest.mark.core(("strategy", "size", "parallel"), [(STAGE_0, 2, None), (STAGE_3, 2, None)])
@pytest.mark.repeats("deepspeed_stage_1-4-2", "deepspeed_stage_1-2-None")
def test_clipping_accumulation_an_idle_expert_and_uneven_evaluation(ranks, strategy, size, parallel):
    job = Job(
        strategy=strategy,
        model=WithExperts,
        model_kwargs={"expert_parallel_size": parallel},
        options=SMALL_BUCKETS,
        callbacks=spread.clip,
        num_samples=8 * size,
        n_epochs=1,
        trainer={"accumulation_steps": 2},
    )
    results = ranks.run(size, train, job, evaluate=True)
    assert_like_plain(results, job, before_step=spread.plain_clip)
    whole = sum(weight.numel() for weight in results[0][0].values())
    experts = sum(weight.numel() for name, weight in results[0][0].items() if ".experts." in name)
    assert "stage_3" in strategy or results[0][3] == whole - experts + experts // (parallel or size)


def experts_apart(model):
    experts = list(model.first.experts.parameters())
    rest = [p for p in model.parameters() if all(p is not other for other in experts)]
    return torch.optim.AdamW([{"params": experts, "lr": 0.005, "name": "mine"}, {"params": rest}], 0.02, eps=1e-4)


class EditGradients(Callback):
    def on_before_optimizers_step(self, trainer, optimizers):
        with trainer.driver.gradients() as gradients:
            edit(gradients)


def edit(gradients):
    gradients["second.experts.0.weight"].add_(gradients["second.experts.3.weight"].T)


def schedule_and_edit(optimizer):
    return [LRSchedCallback(decay(optimizer), "batch"), EditGradients()]


@pytest.mark.parametrize(("strategy", "recompute"), [(STAGE_0, False), (STAGE_2, [MoE])])
@pytest.mark.core("strategy", [STAGE_2])
def test_the_users_groups_schedule_and_gradient_edits_under_recomputation(ranks, strategy, recompute):
    options = {"activation_checkpointing": recompute} | SMALL_BUCKETS
    job = Job(
        strategy=strategy,
        model=WithExperts,
        optimizer=experts_apart,
        callbacks=schedule_and_edit,
        options=options,
        n_epochs=1,
    )
    assert_like_plain(
        ranks.run(2, train, job),
        job,
        before_step=lambda model, *_: edit({name: p.grad for name, p in model.named_parameters()}),
        after_step=lambda optimizer: decay(optimizer).step,
    )


class AllChosen(WithExperts):
    """Rounding cannot change a choice here."""

    def __init__(self):
        super().__init__()
        self.first.top_k, self.second.top_k = 7, 4
        self.first.router.weight.data[-1, -1] = -3.9  # bf16 rounds a larger one by more than the tolerance


@pytest.mark.parametrize(("strategy", "precision"), [(STAGE_0, "fp16"), (STAGE_2, "fp16"), (STAGE_1, "bf16")])
@pytest.mark.core("strategy", [STAGE_2])
def test_16_bits_and_a_skipped_step(ranks, strategy, precision):
    config = {"fp16": {"initial_scale_power": 10, "hysteresis": 1}} if precision == "fp16" else {}
    options = {"precision": precision, "config": config | {"gradient_clipping": 0.5}}
    job = Job(strategy=strategy, model=AllChosen, options=options, n_epochs=1)
    results = ranks.run(2, train, job, *[Overflow()] * bool(config))
    assert [result[4] for result in results] == [bool(config)] * 2
    kept = [(weights, batches[:2] + batches[2 + bool(config) :], None) for weights, batches, *_ in results]
    assert_like_plain(kept, job, 2e-3 if config else 1.5e-2, before_step=spread.plain_clip)


class Branching(WithExperts):
    """Which dense layers get a gradient differs between the ranks."""

    def __init__(self):
        super().__init__()
        self.others = nn.ModuleList(nn.Linear(13, 13) for _ in range(2))

    def forward(self, words, x):
        hidden = self.features(words, x)
        for layer in self.others[: int(words[0, 0]) % 3]:
            hidden = layer(hidden)
        return self.head(hidden)

    def train_step(self, words, x, target):
        return super().train_step(words, x, target) | {"loss_weight": len(x)}


def test_stage_2_reduces_between_exchanges_when_ranks_take_different_branches(ranks):
    job = Job(model=Branching, options=SMALL_BUCKETS | {"timeout": 30})
    assert_like_plain(ranks.run(2, train, job), job, apart=True)


class Wayward(WithExperts):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.third = fault, MoE(13, 2, num_experts=2)

    def forward(self, words, x):
        hidden = self.features(words, x)
        if self.fault == "skips" and torch.distributed.get_rank():
            return self.head(hidden)
        extra = self.third(hidden).output
        return self.head(hidden if torch.distributed.get_rank() else hidden + extra)


@pytest.mark.parametrize(("fault", "where"), [("skips", "the forward"), ("drops", "the backward of third")])
def test_a_rank_that_leaves_out_an_exchange_is_an_error_on_all(ranks, fault, where):
    for outcome in ranks.attempt(2, train, Job(model=Wayward, model_kwargs={"fault": fault}), timeout=60):
        assert "took different paths" in outcome.error and where in outcome.error


class Generating(WithExperts):
    def evaluate_step(self, words, x):
        hidden = self.features(words, x)
        for _ in range(int(words[0, 0]) % 4):
            hidden = self.second(hidden).output
        return {"total": hidden.sum(), "index": words[:, 0]}


def generate(job):
    totals = []
    model = job.new_model()
    step = model.evaluate_step
    model.evaluate_step = lambda words, x: totals.append((words, x, step(words, x)["total"].item())) or {}
    Evaluator(model, evaluation.loaders(), driver="torch", deepspeed_kwargs={}, verbose=0).run()
    return totals


def test_in_evaluation_ranks_may_loop_for_different_lengths(ranks):
    job = Job(model=Generating)
    model, results = job.new_model(), ranks.run(2, generate, job)
    assert sum(len(words) for totals in results for words, *_ in totals) == sum(evaluation.SIZES)
    for words, x, total in (row for totals in results for row in totals):
        assert model.evaluate_step(words, x)["total"].item() == pytest.approx(total, abs=1e-4)


class Unbalanced(WithExperts):
    """The balance loss is no mean over samples, so it depends on how a batch is split."""

    balance = 0

    def __init__(self, **options):
        super().__init__(**options)
        for expert in self.second.experts:
            expert.bias.requires_grad_(False)


@pytest.mark.slow
def test_resume_at_other_expert_parallel_sizes_and_export(ranks, tmp_path):
    job = Job(model=Unbalanced, optimizer=experts_apart, callbacks=spread.warm_up_and_clip, num_samples=48)
    expected = ranks.run(1, resume, with_layout(job, STAGE_0, 1, 1), None)[0]
    halves = dataclasses.replace(job, model_kwargs={"expert_parallel_size": 2})
    ranks.run(4, resume, with_layout(halves, STAGE_0, 4, 1), tmp_path, stop=1)
    ranks.run(2, resume, with_layout(job, STAGE_3, 2, 1), tmp_path, stop=2)
    ranks.run(4, resume, with_layout(halves, STAGE_2, 4, 1), tmp_path, stop=5)
    other_start = dataclasses.replace(with_layout(job, STAGE_1, 4, 1), seed=9)
    toy.assert_close(ranks.run(4, resume, other_start, tmp_path)[3], expected)
    assert_files_hold(tmp_path, expected)
    job.new_model().load_state_dict(expected)


def test_a_copy_and_a_second_trainer_get_every_expert_and_its_state(ranks):
    job = Job(model=WithExperts, n_epochs=1, num_samples=12)
    assert_like_plain(ranks.run(2, two_trainers, job), job)


def refusals():
    def frozen_one():
        model = WithExperts()
        model.first.experts[1].requires_grad_(False)
        return model

    def tied():
        model = WithExperts()
        model.second.shared_experts[0] = model.second.experts[0]
        model.second.experts[1].weight = model.second.experts[0].weight
        return model

    def foreign():
        from deepspeed.moe.layer import MoE

        return nn.Sequential(MoE(4, nn.Linear(4, 4), 2))

    for strategy, build, message in [
        (STAGE_3, functools.partial(WithExperts, expert_parallel_size=2), "Use strategy 'deepspeed_stage_2'"),
        (STAGE_2, functools.partial(WithExperts, expert_parallel_size=4), "does not divide the 2 rank"),
        (STAGE_2, frozen_one, "which of those are frozen"),
        (STAGE_2, tied, "share a parameter"),
        (STAGE_2, lambda: MoE(4, num_experts=2, expert=lambda: nn.utils.spectral_norm(nn.Linear(4, 4))), "buffers"),
        (STAGE_2, foreign, "DeepSpeed's own MoE"),
    ]:
        with pytest.raises(ValueError, match=message):
            Job(strategy=strategy, model=build).new_trainer()

    from fastnlp_ds.config import memory

    offered, choose = [], memory.choose
    memory.choose = lambda estimates, free: (offered.append(list(estimates)), choose(estimates, free))[1]
    for size in (2, None):
        Job(strategy="auto", model=WithExperts, model_kwargs={"expert_parallel_size": size}).new_trainer()
    return [STAGE_3 in names for names in offered]


def test_what_cannot_be_spread_is_refused_and_auto_knows(ranks):
    assert ranks.run(2, refusals) == [[False, True]] * 2


def test_the_estimate_counts_only_a_ranks_own_experts():
    with torch.device("meta"):
        layers = [MoE(1024, 4096, num_experts=8, expert_parallel_size=size) for size in (None, 1)]
    own, whole = (estimate_memory(layer, devices=4, accelerator="cuda") for layer in layers)
    assert own[STAGE_0].device_bytes == pytest.approx(whole[STAGE_0].device_bytes / 4, rel=0.01)
    assert own[STAGE_3] == whole[STAGE_3]


def on_the_npu(job):
    from torch_npu.operators import CALLS

    return *train(job, evaluate=True, device=[3, 1]), set(CALLS)


@pytest.mark.slow
def test_on_the_simulated_npu(npu_ranks):
    job = Job(model=WithExperts, callbacks=spread.clip, num_samples=8, n_epochs=1)
    results = npu_ranks.run(2, on_the_npu, job)
    assert_like_plain(results, job, before_step=spread.plain_clip)
    assert results[0][-1] == {"npu_swiglu", "npu_moe_token_permute", "npu_moe_token_unpermute"}


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = MoE(32, 8, num_experts=4)

    def train_step(self, x):
        return {"loss": self.layer(x.repeat(1, 7)[:, :32]).output.square().mean()}


def fused_only_in_evaluation():
    from torch_npu.operators import CALLS

    trainer = Job(model=Wide, options={"precision": "bf16"}, num_samples=4, n_epochs=1).new_trainer(device=[0, 1])
    trainer.run()
    x = torch.randn(5, 32).to("npu", torch.bfloat16)
    with torch.no_grad():
        expected = trainer.model.train().layer(x).output
        assert not CALLS["npu_moe_distribute_dispatch_v2"]
        toy.assert_close(trainer.model.eval().layer(x).output.cpu(), expected.cpu(), 2**-8)
    return CALLS["npu_moe_distribute_combine_v2"]


def test_the_layer_takes_the_fused_pair_in_evaluation_alone(npu_ranks):
    assert npu_ranks.run(2, fused_only_in_evaluation) == [1, 1]
