"""Stage 3's weights outside their own modules: in `train_step`, and outside the Trainer altogether."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support import spread, toy
from tests.support.pool import reusable
from tests.support.toy import NVME, STAGE_0, STAGE_2, STAGE_3, Job, Toy


class Wrapped(nn.Linear):
    def forward(self, hidden, kind):
        scores = functional.layer_norm(super().forward(hidden) * self.bias, (13,), self.bias)
        return SimpleNamespace(logits=scores) if kind == "namespace" else torch.distributions.Categorical(logits=scores)


class Odd(Toy):
    """Its `train_step` does all of `tricks`."""

    def __init__(self, tricks, **kwargs):
        super().__init__(**kwargs)
        self.tricks, self.wrapped, self.shared = tricks, Wrapped(13, 13), nn.Linear(13, 13)
        self.teacher = nn.Linear(13, 3).requires_grad_(False)

    def train_step(self, words, x, target):
        tricks, loss = self.tricks, 0
        if "peek" in tricks:
            with torch.no_grad():
                size = self.shared.weight.norm()
            loss += self.shared.weight.square().sum() / size
        if "penalty" in tricks:
            loss += 0.01 * sum(p.square().mean() for p in self.parameters())
        if "teacher" in tricks:
            own, students = list(self.teacher.parameters()), list(self.head.parameters())
            own[0].data.lerp_(students[0].data, 0.3)
            with torch.no_grad():
                own[1].mul_(0.5).add_(students[1])
        if "clamp" in tricks:
            self.scale.data.clamp_(max=1.0)
            self.hidden.weight.data.clamp_(-0.2, 0.2)
        if "new parameter" in tricks:
            if not hasattr(self, "late"):
                self.late = nn.Parameter(torch.full((13,), 0.5, device=x.device), requires_grad=False)
            loss += functional.linear(self.late, next(self.head.parameters())).mean()
        if "inference mode" in tricks:
            with torch.inference_mode():
                guess = self(words, x).argmax(1)
            target = torch.where(words[:, 0] % 2 == 0, guess.clone(), target)
        x = x.clone().requires_grad_()
        hidden = self.features(words, x)
        for kind in sorted({"namespace", "distribution"} & tricks):
            hidden = hidden + self.wrapped(hidden, kind).logits / 4
        for _ in range(2 * ("reentrant" in tricks)):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True).tanh()
        scores = self.head(hidden) + self.teacher(hidden)
        total = functional.cross_entropy(scores, target, reduction="sum")
        if "grad" in tricks:
            (slope,) = torch.autograd.grad(total, x, retain_graph=True)
            loss += functional.cross_entropy(self(words, x.detach() + 0.3 * slope), target)
        if "create_graph" in tricks:
            (slope,) = torch.autograd.grad(total, x, create_graph=True)
            loss += 0.1 * slope.square().sum(1).mean()
        return {"loss": loss + total / len(target)}


TRICKS = "penalty", "teacher", "clamp", "new parameter", "inference mode", "namespace", "distribution", "peek"
CASES = [*({trick} for trick in (*TRICKS, "reentrant", "grad", "create_graph")), {*TRICKS[1:], "reentrant"}]
CASES += [{"penalty", "grad", "create_graph"}]
LEAN = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}


@pytest.mark.parametrize("settings", [LEAN, {}], ids=["lean", "default"])
@pytest.mark.parametrize("tricks", CASES, ids=lambda tricks: "+".join(sorted(tricks)))
@pytest.mark.core(("tricks", "settings"), [(CASES[-2], LEAN), (CASES[-2], {}), (CASES[-1], LEAN)])
def test_train_step_may_use_any_weight_anywhere(ranks, tricks, settings):
    options = {"config": {"zero_optimization": settings}}
    job = Job(strategy=STAGE_3, options=options, model=partial(Odd, tricks), n_epochs=1, optimizer=spread.plain_sgd)
    toy.assert_like_script(ranks.run(2, toy.train, job), job)


@pytest.mark.parametrize("strategy", [STAGE_0, "deepspeed_stage_2_offload", "deepspeed_stage_3_offload", NVME])
@pytest.mark.core("strategy", ["deepspeed_stage_2_offload"])
@pytest.mark.repeats("deepspeed_stage_3_offload")
def test_edits_in_train_step_reach_masters_that_lie_elsewhere(ranks, strategy):
    job = Job(strategy=strategy, model=partial(Odd, {"clamp", "teacher", "penalty", "grad"}), n_epochs=1)
    toy.assert_like_script(ranks.run(2, toy.train, job), job)


class Encoded(Toy):
    """It pools over the padding too, which torch's fused path sets to zero."""

    def __init__(self):
        super().__init__()
        self.into = nn.Linear(11, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 6, 0.0, batch_first=True), 2)

    def features(self, words, x):
        padding = torch.arange(4, device=x.device) > words[:, :1] % 3
        encoded = self.encoder(self.into(self.embedding(words)), src_key_padding_mask=padding)
        return super().features(words, x + encoded.sum(1)[:, :5])


@reusable
def train_and_predict(job):
    trainer = job.new_trainer()
    trainer.run()
    rows = trainer.driver.predict(DataLoader(toy.samples(6), 2))
    return spread.whole_weights(trainer), torch.stack([row["pred"] for row in rows])


def test_a_transformer_encoder_evaluates_layer_by_layer(cpu_ranks):
    options = {"config": {"zero_optimization": LEAN | {"stage3_max_live_parameters": 10}}}
    job = Job(strategy=STAGE_3, model=Encoded, options=options, num_samples=8)
    weights, scores = cpu_ranks.run(2, train_and_predict, job)[0]
    model, data = Encoded().eval(), toy.samples(6)
    model.load_state_dict(weights)
    with torch.no_grad():
        batches = [toy.collate(data, pair) for pair in toy.chunks(range(6), 2)]
        toy.assert_close(scores, torch.cat([model(batch["words"], batch["x"]) for batch in batches]))


@reusable
def touch_outside(job):
    plain, trainer = job.new_model(), job.new_trainer()
    model, weight = trainer.model, trainer.model.hidden.weight
    assert [p.shape for p in model.parameters()] == [p.shape for p in plain.parameters()]
    assert (weight.numel(), weight.dim(), weight.size(1), len(weight)) == (208, 2, 16, 13)
    assert torch.zeros_like(weight).shape == (13, 16) and "sharded" in repr(weight)
    model.to(trainer.driver.model_device).eval().train()
    touches = (weight.norm, model.state_dict, partial(copy.deepcopy, model), lambda: weight.data, lambda: weight[0])
    for touch in (*touches, lambda: torch.ones(16) @ weight.T, partial(setattr, weight, "data", torch.ones(13, 16))):
        with pytest.raises(RuntimeError, match=r"driver\.weights\(\).*driver\.close\(\)"):
            touch()
    with GatheredParameters([weight]):
        toy.assert_close(weight.cpu(), plain.hidden.weight, 0)
    with trainer.driver.weights(model.hidden.parameters()), torch.no_grad():
        weight.mul_(2)
        with pytest.raises(RuntimeError, match="embedding.weight is sharded"):
            model.embedding.weight.sum()
    with trainer.driver.weights():
        with GatheredParameters([weight]):
            weight.data.add_(1)
        toy.assert_close(copy.deepcopy(model).hidden.weight.cpu(), 2 * plain.hidden.weight + 1, 0)
    toy.assert_close(spread.whole_weights(trainer)["hidden.weight"], 2 * plain.hidden.weight + 1, 0)


def test_an_absent_weight_keeps_its_shape_and_refuses_its_values(ranks):
    ranks.run(2, touch_outside, Job(strategy=STAGE_3, options={"config": {"zero_optimization": LEAN}}))


def edit_alone(job):
    trainer = job.new_trainer()
    with trainer.driver.weights(), torch.no_grad():
        trainer.model.head.bias.add_(trainer.driver.global_rank)
    trainer.run()


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
def test_different_edits_outside_the_events_are_an_error(ranks, strategy):
    for outcome in ranks.attempt(2, edit_alone, Job(strategy=strategy)):
        assert "head.bias was edited on some ranks only, or differently" in outcome.error
