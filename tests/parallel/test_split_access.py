"""Under sequence and tensor parallelism, what users read, evaluate and store is whole and counts once."""

import copy
import json

import pytest
import torch
import torchmetrics
import transformers
from fastNLP import Callback, Evaluator, Metric
from peft import PeftModel
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from fastnlp_ds import lm
from fastnlp_ds.callbacks import ThroughputCallback
from fastnlp_ds.checkpoint.models.export import export
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.pool import reusable
from tests.support.splits import SEQUENCE, SPLITS, TENSOR, Script
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES

STREAMING = {"config": {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 10}}}


class Count(Metric):
    def __init__(self):
        super().__init__()
        self.register_element("rows", aggregate_method="sum")

    def update(self, num_labels):
        self.rows += len(num_labels)

    def get_metric(self):
        return {"rows": self.rows.get_scalar()}


class Labels(torchmetrics.SumMetric):
    def update(self, num_labels):
        super().update(num_labels.float())

    def compute(self):
        return {"labels": super().compute().item()}


def prompts():
    return DataLoader([{"input_ids": row["input_ids"][:4]} for row in tiny.rows(3)], 1, collate_fn=lm.pack)


def generating():
    model = tiny.tied()
    model.generation_config.max_new_tokens = 4
    return model


@reusable
def evaluate(options):
    model, loader = lm.CausalLM(tiny.seeded(generating)), DataLoader(tiny.rows(5), 2, collate_fn=lm.pack)
    metrics = {"p": lm.Perplexity(), "c": Count(), "l": Labels()}
    evaluator = Evaluator(model, loader, metrics, driver="torch", progress_bar=None, deepspeed_kwargs=options)
    scores = [row["log_likelihood"].item() for row in evaluator.driver.predict(loader)]
    return evaluator.run(), scores, [row["generated"] for row in evaluator.driver.predict(prompts())]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("how", [STAGE_2, STAGE_3, "streaming"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.core(("split", "how", "size"), [("tensor", STAGE_2, 4)])
def test_every_sample_counts_once_in_evaluation_and_prediction(ranks, split, how, size):
    model, batch = tiny.seeded(generating).eval(), tiny.padded(tiny.rows(5))
    scores, count = tiny.log_likelihoods(model, batch).detach(), (batch["labels"][:, 1:] != -100).sum().item()
    expected = {"perplexity#p": (-scores.sum() / count).exp().item(), "rows#c": 5, "labels#l": count}
    answers = [lm.CausalLM(model).evaluate_step(**each)["generated"][0] for each in prompts()]
    for found in ranks.run(size, evaluate, (STREAMING if how == "streaming" else {"strategy": how}) | SPLITS[split]):
        assert found == (pytest.approx(expected, rel=1e-4), pytest.approx(scores.tolist(), rel=1e-4), answers)


class Meddling(Callback):
    """It makes an adversarial pass, edits gradients and weights by their place, and runs parts of the model."""

    def __init__(self, direct=False):
        self.direct = direct

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch, self.layer = batch, trainer.model.model.model.layers[1]

    def on_after_backward(self, trainer):
        weight = self.layer.mlp.down_proj.weight
        kept = weight.data.clone()
        weight.data.add_(0.1 * weight.grad / weight.grad.norm())
        loss = trainer.model.model(**self.batch).loss if self.direct else trainer.train_step(self.batch)["loss"]
        trainer.driver.backward(loss)
        weight.data = kept

    def on_before_optimizers_step(self, trainer, optimizers):
        self.layer.self_attn.o_proj.weight.grad[:, 3:11] *= 0.5
        self.layer.self_attn.q_proj.weight.grad[5:] = 0
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)

    def on_after_optimizers_step(self, trainer, optimizers):
        with torch.no_grad():
            weight = trainer.model.model.lm_head.weight
            inner = self.layer.mlp.up_proj(weight[:2].to(weight.dtype))
            weight[20:40] += 0.01 * inner.mean() + 0.01 * copy.deepcopy(self.layer).mlp.down_proj.weight[:, -1]


@reusable
def train(script, options):
    return splits.train(script, options)


def meddling():
    return [Meddling()]


def meddling_directly():
    return [Meddling(direct=True)]


@pytest.mark.parametrize(("size", "callbacks"), [(2, meddling_directly), (4, meddling)])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.core(("split", "strategy", "size"), [("tensor", STAGE_2, 2)])
def test_callbacks_see_and_edit_whole_tensors(ranks, split, strategy, size, callbacks):
    script = Script(collate=tiny.padded, callbacks=callbacks, accumulation=1)
    script.assert_ends_at(ranks.run(size, train, script, {"strategy": strategy} | SPLITS[split]))


class Unfreezing(Callback):
    def on_train_batch_end(self, trainer):
        if trainer.global_forward_batches == trainer.accumulation_steps:
            trainer.model.requires_grad_(True)


def half_frozen():
    model = tiny.tied()
    model.model.layers[0].requires_grad_(False)
    return model


def on_all(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def unfreezing():
    return [Unfreezing()]


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.slow
def test_slices_can_be_unfrozen(ranks, strategy):
    script = Script(half_frozen, optimizer=on_all, callbacks=unfreezing)
    script.assert_ends_at(ranks.run(4, train, script, {"strategy": strategy} | TENSOR))


LAYOUTS = {
    "tensor 0": (2, TENSOR | {"strategy": STAGE_0}),
    "tensor 1 twice": (4, TENSOR | {"strategy": STAGE_1, "async_save": True}),
    "tensor 2": (2, TENSOR | {"strategy": STAGE_2}),
    "tensor 3 twice": (4, TENSOR | {"strategy": STAGE_3}),
    "sequence 2 twice": (4, SEQUENCE | {"strategy": STAGE_2}),
    "sequence 3": (2, SEQUENCE | {"strategy": STAGE_3}),
    "data 3": (2, {"strategy": STAGE_3}),
    "alone": (1, {"strategy": STAGE_0}),
}


@pytest.mark.parametrize("build", [tiny.with_head_norms, tiny.lora_everywhere])
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("tensor 0", "tensor 3 twice"),
        ("tensor 1 twice", "alone"),
        ("tensor 2", "sequence 3"),
        ("tensor 3 twice", "tensor 2"),
        ("sequence 2 twice", "tensor 0"),
        ("data 3", "tensor 1 twice"),
    ],
)
@pytest.mark.core(("first", "build"), [("tensor 2", tiny.with_head_norms)])
def test_a_checkpoint_resumes_under_another_split_stage_and_size(ranks, tmp_path, first, then, build):
    script = Script(build, optimizer=splits.adamw)
    ranks.run(LAYOUTS[first][0], splits.save, script, LAYOUTS[first][1], tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1 + first.startswith("tensor")
    script.assert_ends_at(ranks.run(LAYOUTS[then][0], splits.resume, script, LAYOUTS[then][1], tmp_path))
    assert "global batch was" not in ranks.outputs[0]


@reusable
def store(script, options, folder):
    trainer = script.trainer_for(options)
    trainer.run()
    trainer.driver.save_pretrained(folder / "pretrained")
    trainer.driver.save_pretrained(folder / "merged", merge=True)
    trainer.save_model(folder / "model")
    trainer.save_model(folder / "own", model_save_fn=trainer.model.model.save_pretrained)
    trainer.save_checkpoint(folder / "checkpoint")
    with trainer.driver.weights(write=True), torch.no_grad():
        for parameter in trainer.model.parameters() if trainer.driver.global_rank == 0 else ():
            parameter.zero_()
    assert not any(weight.any() for weight in splits.whole_weights(trainer).values())
    trainer.load_model(folder / "model")
    return splits.whole_weights(trainer)


@pytest.mark.parametrize("build", [tiny.tied, tiny.lora_everywhere])
@pytest.mark.parametrize(("split", "strategy"), [("tensor", STAGE_0), ("tensor", STAGE_3), ("sequence", STAGE_2)])
@pytest.mark.slow
def test_what_is_stored_is_the_ordinary_model(ranks, tmp_path, split, strategy, build):
    script = Script(build)
    script.assert_ends_at(ranks.run(2, store, script, {"strategy": strategy} | SPLITS[split], tmp_path))
    export(tmp_path / "checkpoint", tmp_path / "exported.safetensors", None, adapter_only=False)
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(3, 12)[None]
    opened = [load(tmp_path / "merged")]
    for name in ("pretrained", "own"):
        is_whole = build is tiny.tied
        opened.append(
            load(tmp_path / name) if is_whole else PeftModel.from_pretrained(tiny.seeded(tiny.tied), tmp_path / name)
        )
    expected = script.reference()
    for model in opened:
        toy.assert_close(model(ids).logits, expected(ids).logits, 1e-4)
    down = [
        [w for k, w in each.items() if "0.mlp.down_proj" in k]
        for each in (load_file(tmp_path / "exported.safetensors"), expected.state_dict())
    ]
    assert all(any(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a in down[0]) for b in down[1])


@reusable
def report(options):
    callback = ThroughputCallback(every=3)
    Script(collate=tiny.padded).trainer_for(options, callbacks=[callback]).run()
    return round(callback.latest["samples_per_second"] * callback.latest["step_seconds"] * 3)


@pytest.mark.slow
def test_throughput_counts_a_shared_batch_once(ranks):
    assert ranks.run(2, report, SEQUENCE) == [11, 11]


class Spread(Metric):
    def __init__(self):
        super().__init__()
        for name in ("mean", "min"):
            self.register_element(name, aggregate_method=name)
        self.sum = self.count = 0

    def reset(self):
        self.sum = self.count = 0

    def update(self, num_labels):
        self.sum, self.count = self.sum + num_labels.sum().item(), self.count + len(num_labels)
        self.mean.fill_value(self.sum / self.count)
        self.min.fill_value(self.count)

    def get_metric(self):
        return {"mean": self.mean.get_scalar(), "min": self.min.get_scalar(), "own": self.sum / self.count}


class Raw(Spread):
    def get_metric(self):
        torch.distributed.all_reduce(count := torch.tensor(self.count, device=self.mean.value.device))
        return {"count": count.item()}


def evaluate_with(metric):
    model, loader = lm.CausalLM(tiny.tied()), DataLoader(tiny.rows(3), 2, collate_fn=lm.pack)
    return Evaluator(model, loader, {"m": metric()}, driver="torch", progress_bar=None, deepspeed_kwargs=SEQUENCE).run()


@pytest.mark.slow
def test_a_metric_is_aggregated_over_replicas_in_any_way(cpu_ranks):
    mean = (tiny.padded(tiny.rows(3))["labels"] != -100).sum().item() / 3
    assert cpu_ranks.run(2, evaluate_with, Spread) == [pytest.approx({"mean#m": mean, "min#m": 3, "own#m": mean})] * 2
    assert cpu_ranks.run(2, evaluate_with, Raw) == [{"count#m": 3}] * 2
