"""The promise: every strategy and number of ranks ends with the weights of plain PyTorch."""

import dataclasses
import json
import math
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from fastNLP import Accuracy, LRSchedCallback, RichCallback, TorchGradClipCallback, TorchWarmupCallback, Trainer
from fastNLP.core.drivers.torch_driver.utils import _create_default_config
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnlp_ds
from tests.support import toy
from tests.support.callbacks import clip_twice, plain_clip_twice
from tests.support.models import Tangled
from tests.support.optimizers import no_optimizer
from tests.support.pool import reusable
from tests.support.toy import NVME, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job, Toy, assert_like_plain


def stage_of(strategy):
    return fastnlp_ds.default_config(strategy)["zero_optimization"]["stage"]


def clip_and_warm_up(optimizer):
    return [TorchGradClipCallback(0.5), TorchWarmupCallback(0.25)]


def train_and_measure(job, device):
    recorder = toy.Recorder()
    dev = DataLoader(toy.samples(11, seed=1), 2)
    trainer = job.new_trainer(recorder, device=device, evaluate_dataloaders=dev, metrics={"acc": Accuracy()})
    trainer.run()
    results = trainer.evaluator.run()
    engine, zero = trainer.driver.model, trainer.driver.config["zero_optimization"]
    folder = zero.get("offload_optimizer", {}).get("nvme_path")
    held = {
        "stage": engine.zero_optimization_stage(),
        "weights": sum(getattr(p, "ds_tensor", p).numel() for p in trainer.model.parameters()),
        "state": sum(state["exp_avg"].numel() for state in engine.optimizer.state.values()),
        "on_disk": sum(file.stat().st_size for file in Path(folder).rglob("*.swp")) // 4 if folder else 0,
        "folder": folder,
    }
    return toy.weights_of(trainer.model), recorder.batches, results, held


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("config", ["none", "default", "file"])
@pytest.mark.parametrize("strategy", fastnlp_ds.STRATEGIES)
@pytest.mark.core(("strategy", "config", "size"), [(STAGE_0, "file", 1), (STAGE_3, "default", 2), (NVME, "none", 2)])
def test_every_strategy_config_and_world_size(ranks, tmp_path, strategy, config, size):
    (tmp_path / "config.json").write_text(json.dumps(fastnlp_ds.default_config(strategy)))
    source = {"none": None, "default": _create_default_config(stage=1), "file": tmp_path / "config.json"}[config]
    job = Job(
        strategy=strategy,
        options={"config": source},
        optimizer=toy.grouped,
        callbacks=clip_and_warm_up,
        num_samples=18,
        batch_size=3,
        trainer={"accumulation_steps": 2},
    )
    results = ranks.run(size, train_and_measure, job, list(range(size)))

    total = len(results[0][1])

    def before_step(model, optimizer, count):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        progress = (count + 1) / total
        factor = progress / 0.25 if progress < 0.25 else max((progress - 1) / (0.25 - 1), 0)
        for group, rate in zip(optimizer.param_groups, (0.02, 0.005), strict=True):
            group["lr"] = rate * factor

    assert_like_plain(results, job, before_step=before_step)
    first_epoch = [index for result in results for batch in result[1][: total // 2] for index in batch]
    assert sorted(first_epoch) == list(range(18))

    model = job.new_model()
    model.load_state_dict(results[0][0])
    dev = toy.collate(toy.samples(11, seed=1), range(11))
    accuracy = (model(dev["words"], dev["x"]).argmax(1) == dev["target"]).float().mean().item()
    numel, stage = sum(p.numel() for p in model.parameters()), 1 if config == "default" else stage_of(strategy)
    for *_, metrics, held in results:
        assert metrics == {"acc#acc": pytest.approx(accuracy, abs=1e-6)}
        assert held["stage"] == stage
        if strategy == NVME and stage == 3:
            assert max(held["weights"], held["state"]) < 500
            assert held["on_disk"] >= 4 * (numel // size - 500)  # the weights, their master and Adam's two states
            assert not Path(held["folder"]).exists()
        else:
            assert held["state"] == pytest.approx(numel / size if stage else numel, abs=8)
            assert held["weights"] == pytest.approx(numel / size if stage == 3 else numel, abs=8)


class PlainCase(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 10), nn.ReLU(), nn.Linear(10, 3))

    def train_step(self, words, x, target):
        return {"loss": functional.cross_entropy(self.layers(x), target)}

    def evaluate_step(self, x, target):
        return {"preds": self.layers(x).argmax(-1), "target": target}


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.001)


def run_plain_case(strategy, config):
    torch.manual_seed(0)
    model, recorder = PlainCase(), toy.Recorder()
    trainer = Trainer(
        model=model,
        driver="torch",
        device=[0, 1],
        optimizers=adam(model),
        train_dataloader=DataLoader(toy.samples(20), batch_size=2, shuffle=True),
        evaluate_dataloaders=DataLoader(toy.samples(12, seed=1), batch_size=2, shuffle=True),
        metrics={"acc": Accuracy()},
        output_mapping={"preds": "pred"},
        evaluate_every=2,
        callbacks=[RichCallback(5), recorder],
        n_epochs=2,
        deepspeed_kwargs={"strategy": strategy, "config": config},
    )
    assert isinstance(trainer.driver, fastnlp_ds.DeepSpeedDriver)
    trainer.run()
    return toy.weights_of(model), recorder.batches


@pytest.mark.parametrize("config", [None, _create_default_config(stage=1)], ids=["none", "default"])
@pytest.mark.parametrize("strategy", ["deepspeed", "deepspeed_stage_1"])
@pytest.mark.core(("strategy", "config"), [("deepspeed", None)])
def test_the_plain_case(ranks, strategy, config):
    results = ranks.run(2, run_plain_case, strategy, config)
    assert_like_plain(results, Job(model=PlainCase, optimizer=adam, num_samples=20))
    assert [output.count("Eval. results") for output in ranks.outputs] == [5, 0]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_1])
def test_accumulation_runs_across_the_end_of_an_epoch(ranks, strategy):
    job = Job(strategy=strategy, num_samples=20, n_epochs=3, trainer={"accumulation_steps": 4})
    assert_like_plain(ranks.run(2, toy.train, job), job)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.core("strategy", [STAGE_2])
def test_the_configs_accumulation_and_clipping_hold_when_the_trainer_has_none(ranks, strategy):
    job = Job(strategy=strategy, options={"config": {"gradient_accumulation_steps": 3, "gradient_clipping": 0.3}})
    results = ranks.run(2, toy.train, job)
    assert_like_plain(
        results, job, accumulation=3, before_step=lambda m, *_: nn.utils.clip_grad_norm_(m.parameters(), 0.3)
    )


SPEED_KEYS = [
    {"stage": 1, "contiguous_gradients": False},
    {"stage": 1, "offload_optimizer": {"device": "cpu"}},
    {"stage": 2, "contiguous_gradients": False, "overlap_comm": True},
    {"stage": 2, "reduce_bucket_size": 50, "overlap_comm": True, "round_robin_gradients": True},
    {"stage": 2, "reduce_scatter": False, "parameter_alignment": True},
    {"stage": 3, "sub_group_size": 40, "reduce_bucket_size": 50, "stage3_param_persistence_threshold": 20},
    {"stage": 3, "offload_optimizer": {"device": "cpu"}, "zero_quantized_gradients": True},
]


@pytest.mark.parametrize("zero", SPEED_KEYS, ids=lambda zero: "-".join(map(str, zero.items())))
@pytest.mark.core("zero", SPEED_KEYS[1::2])
def test_keys_that_only_tune_speed_change_no_result(ranks, zero):
    job = Job(options={"config": {"zero_optimization": zero}}, callbacks=clip_twice, trainer={"accumulation_steps": 2})
    assert_like_plain(ranks.run(2, toy.train, job), job, before_step=plain_clip_twice)


def with_idle_groups(model):
    """An empty group, a frozen one, and a trainable parameter (`scale`) that is in none."""
    rest = [p for name, p in model.named_parameters() if not name.startswith(("hidden", "head", "scale"))]
    groups = [{"params": []}, {"params": model.hidden.parameters()}, {"params": rest, "lr": 0.05}]
    return torch.optim.SGD([*groups, {"params": model.head.parameters(), "lr": 0.2}], lr=1, weight_decay=0.1)


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda s, k=k: 0.9 ** (k * s) for k in range(4)])


def clip_and_decay(optimizer):
    return [TorchGradClipCallback(0.5), LRSchedCallback(decay(optimizer))]


@reusable
def train_from_different_seeds(job):
    return toy.train(dataclasses.replace(job, seed=int(os.environ["RANK"])))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_1, STAGE_3])
def test_tied_frozen_and_unused_parameters_with_idle_groups_under_a_scheduler(ranks, strategy):
    job = Job(strategy=strategy, model=Tangled, optimizer=with_idle_groups, callbacks=clip_and_decay)
    results = ranks.run(2, train_from_different_seeds, job)

    def clip(model, optimizer, _):
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.5)

    assert_like_plain(results, job, before_step=clip, after_step=lambda optimizer: decay(optimizer).step)
    assert torch.equal(results[0][0]["unused.weight"], job.new_model().unused.weight)
    assert "Warning" not in ranks.outputs[0]


def named_optimizer(name, arguments, model):
    return getattr(torch.optim, name)(model.parameters(), **{"lr": 0.01} | arguments)


@pytest.mark.parametrize("strategy", [STAGE_2, "deepspeed_stage_3_offload", NVME])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "eps": 1e-4}),
        ("Adagrad", {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "eps": 1e-3}),
        ("NAdam", {"eps": 1e-4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.core(("strategy", "name"), [(STAGE_2, "Adam"), (NVME, "Adagrad")])
def test_the_users_algorithm_is_kept(ranks, strategy, name, arguments):
    job = Job(strategy=strategy, optimizer=partial(named_optimizer, name, arguments), n_epochs=1)
    assert_like_plain(ranks.run(2, toy.train, job), job)


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_2_offload"])
@pytest.mark.core("strategy", [STAGE_0, STAGE_3])
def test_an_optimizer_and_a_scheduler_named_in_the_config(ranks, strategy):
    warmup = {"warmup_max_lr": "auto", "warmup_num_steps": 3, "total_num_steps": "auto", "warmup_type": "linear"}
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.02, "eps": 1e-5, "weight_decay": 0.1, "betas": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": warmup},
    }
    job = Job(strategy=strategy, options={"config": config}, optimizer=no_optimizer)
    results = ranks.run(2, toy.train, job)

    def set_rate(model, optimizer, count):
        done = max(count - 2, 0)  # DeepSpeed's schedules give the first two steps the same rate
        optimizer.param_groups[0]["lr"] = 0.02 * (done / 3 if done < 3 else (12 - done) / 9)

    assert_like_plain(results, dataclasses.replace(job, optimizer=toy.adamw), before_step=set_rate)


@dataclasses.dataclass
class Output:
    cost: torch.Tensor


class ForwardOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Toy()
        self.temperature = nn.Parameter(torch.full((7,), 0.2))

    def forward(self, tokens, x, target):
        return Output(functional.cross_entropy(self.inner(tokens, x) * self.temperature.sum(), target))


def cost_as_loss(output):
    return {"loss": output.cost}


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_3])
def test_plain_forward_with_mappings_and_a_dataclass(ranks, strategy):
    mappings = {"input_mapping": {"words": "tokens"}, "output_mapping": cost_as_loss, "accumulation_steps": 2}
    job = Job(strategy=strategy, model=ForwardOnly, trainer=mappings)
    results = ranks.run(2, toy.train, job)
    assert_like_plain(results, job, loss=lambda model, b: model(b["words"], b["x"], b["target"]).cost)


def two_passes(trainer, batch):
    """Throws one backward pass away, and then steps on two."""
    trainer.backward(trainer.train_step(batch | {"x": batch["x"] * 9}))
    trainer.driver.zero_grad()
    for sign in (1, -1):
        trainer.backward(trainer.train_step(batch | {"x": batch["x"] * sign}))
    trainer.step()
    trainer.zero_grad()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_0, "deepspeed_stage_2_offload", STAGE_3])
def test_batch_step_fn(ranks, strategy):
    job = Job(strategy=strategy, trainer={"batch_step_fn": two_passes}, n_epochs=1)
    results = ranks.run(2, toy.train, job)
    assert_like_plain(results, job, loss=lambda m, b: toy.toy_loss(m, b) + toy.toy_loss(m, b | {"x": -b["x"]}))


def train_with_nan(job):
    job.loader = lambda data: DataLoader([s | {"x": s["x"] * math.nan} if s["index"] < 5 else s for s in data], 2)
    trainer = job.new_trainer()
    trainer.run()
    return trainer.driver.model.skipped_steps


def test_a_step_skipped_for_nan_is_reported(ranks):
    assert ranks.run(2, train_with_nan, Job()) == [4, 4]
    assert ranks.outputs[0].count("Step 1 was skipped") == 1
