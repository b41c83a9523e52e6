"""A script for `fastnlp-ds check`, with no seed. Each argument switches on one feature, or one fault."""

import fastnlp_ds  # isort: skip

import contextlib
import os
import random
import signal
import sys

import fastNLP
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from fastnlp_ds.callbacks import PreemptionCallback, ThroughputCallback

WITH = set(sys.argv[1:])
PRECISION = next((name for name in ("bf16", "bf16-mixed", "fp16-mixed") if name in WITH), "fp32")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 16)
        self.query, self.key, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        self.norm = nn.BatchNorm1d(16)

    def forward(self, words):
        if "too_large" in WITH and torch.distributed.get_world_size() == 1:
            torch.empty(2**50)
        if "killed" in WITH and torch.distributed.get_world_size() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        states = functional.dropout(self.words(words), 0.3, self.training)
        if "noise" in WITH and self.training:
            states = states + 0.1 * torch.randn_like(states)
        given = self.query(states), self.key(states), states, (words > 0)[:, None]  # the key's bias has no gradient
        states = states + functional.scaled_dot_product_attention(*given, dropout_p=0.3 * self.training)
        states = self.norm(states[words > 0])
        self.features = states.detach().float()
        return self.head(states).float()

    def train_step(self, words, target):
        scores = self(words)
        if "dice" in WITH:
            return {
                "loss": -scores.softmax(1).gather(1, target[words > 0][:, None]).sum() / (scores.square().sum() + 1)
            }
        loss = functional.cross_entropy(scores, target[words > 0])
        return {"loss": loss, "loss_weight": len(words)} if "false_weight" in WITH else {"loss": loss}

    def evaluate_step(self, words, target):
        return {"pred": self(words).argmax(1), "truth": target[words > 0]}


class Right(fastNLP.Metric):
    def __init__(self):
        super().__init__(backend="torch", aggregate_when_get_metric=True)
        self.register_element("right", 0, aggregate_method="sum", backend="torch")

    def update(self, pred, truth):
        self.right += (pred == truth).sum().item()

    def get_metric(self):
        return {"right": self.right.get_scalar() + ("false_metric" in WITH and trainer.driver.world_size)}


class Adversary(fastNLP.Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        weight = trainer.model.words.weight
        kept = weight.data.clone()
        weight.data.add_(0.5 * weight.grad / weight.grad.norm())
        trainer.train_step(self.batch)["loss"].backward()
        weight.data = kept
        weight.grad.add_(0.01 * torch.randn_like(weight))


class Meddler(fastNLP.Callback):
    def on_train_batch_end(self, trainer):
        with trainer.driver.weights():
            torch.save(trainer.model.state_dict(), f"out/weights{trainer.driver.global_rank}.pt")
        if "false_step" in WITH:
            trainer.optimizers.param_groups[0]["lr"] = 0.01 + 0.001 * trainer.driver.world_size
        if "raises" in WITH:
            raise RuntimeError("The disk is full.")


class Average(fastNLP.Callback):
    """Evaluates averaged weights, and sets the rate by the result."""

    def on_train_begin(self, trainer):
        self.mean = {p: p.detach().clone() for p in model.parameters()}

    def on_train_batch_end(self, trainer):
        for p, mean in self.mean.items():
            mean.lerp_(p.detach(), 0.1)

    def on_evaluate_begin(self, trainer):
        self.kept = {p: p.detach().clone() for p in self.mean}
        for p, mean in self.mean.items():
            p.data.copy_(mean * (-1 if "false_average" in WITH and trainer.driver.world_size > 1 else 1))

    def on_evaluate_end(self, trainer, results):
        self.right = results["right#dev"]
        for p, kept in self.kept.items():
            p.data.copy_(kept)

    def on_train_epoch_begin(self, trainer):
        if trainer.cur_epoch_idx:
            trainer.optimizers.param_groups[0]["lr"] = 1 / (100 + self.right)


class Probe(fastNLP.Callback):
    """Trains a module outside the model. Its shift has no gradient but for rounding, which Adam magnifies."""

    def on_train_begin(self, trainer):
        torch.manual_seed(0)
        self.probe = nn.Linear(16, 3).to(trainer.driver.data_device)
        self.shift = nn.Parameter(torch.zeros((), device=trainer.driver.data_device))
        rate = 0.01 * (trainer.driver.world_size if "false_probe" in WITH else 1)
        self.optimizer = torch.optim.Adam([*self.probe.parameters(), self.shift], lr=rate)

    def on_train_batch_begin(self, trainer, batch, indices):
        self.target = batch["target"][batch["words"] > 0]

    def on_train_batch_end(self, trainer):
        functional.cross_entropy(self.probe(model.features) + self.shift, self.target).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Sharpness(torch.optim.Optimizer):
    """SAM, in two calls or around a closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)

    @torch.no_grad()
    def ascend(self):
        parameters = self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            self.state[p]["kept"] = p.data.clone()
            p.add_(0.05 * p.grad / norm)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["kept"]
        self.base.step()
        self.zero_grad()

    def step(self, closure):
        self.ascend()
        closure()
        self.descend()


def own_step(trainer, batch):
    def backward():
        trainer.train_step(batch)["loss"].backward()

    backward()
    if "closure" in WITH:
        optimizer.step(backward)
    elif "sam" in WITH:
        optimizer.ascend()
        backward()
        optimizer.descend()
    elif trainer.global_forward_batches % 6 == 5 and "never" not in WITH:
        optimizer.step()
        optimizer.zero_grad()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def collate(rows):
    words = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    target = words % 3
    if "masks" in WITH:
        words = torch.tensor(
            [[1 if word and random.random() < 0.3 else word for word in row] for row in words.tolist()]
        )
    return {"words": words, "target": target}


draw = random.Random(0)
rows = [torch.tensor(draw.choices(range(2, 30), k=draw.randint(2, 12))) for _ in range(21)]
if "own_step" in WITH and "sam" not in WITH:  # one process gives the batches of an accumulation equal weights
    rows = [row[:2] for row in rows[:16]]
model = Tagger()
optimizer = Sharpness(model.parameters()) if "sam" in WITH else torch.optim.AdamW(model.parameters(), lr=0.01)
strategy = "deepspeed_stage_3" if "stage_3" in WITH else "deepspeed_stage_2"
options = {"deepspeed_kwargs": {"strategy": strategy, "precision": PRECISION}, "device": [0, 1]}
callbacks = [fastNLP.CheckpointCallback("out", every_n_batches=1, save_object="trainer"), Meddler()]
callbacks += [fastNLP.LoadBestModelCallback("right#dev", save_folder="best"), PreemptionCallback()]
callbacks += [ThroughputCallback(1, jsonl="log.jsonl"), *([Adversary()] if "adversary" in WITH else [])]
callbacks += [Average()] if WITH & {"average", "false_average"} else []
callbacks += [Probe()] if WITH & {"probe", "false_probe"} else []
if "often" in WITH:
    options["evaluate_every"] = 2
if "short" in WITH:
    options["n_batches"] = 3
if "own_step" in WITH:
    options["batch_step_fn"] = own_step
elif "config" in WITH:
    optimizer = None
    options["deepspeed_kwargs"]["config"] = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}},
        "gradient_clipping": 0.1,
        "gradient_accumulation_steps": 2,
    }
else:
    options["accumulation_steps"] = 2
if not WITH & {"stream", "config", "own_step"}:
    callbacks += [fastNLP.TorchWarmupCallback(0.5), fastNLP.TorchGradClipCallback(0.1)]
if "fp16-mixed" in WITH:
    options["deepspeed_kwargs"]["config"] = {"fp16": {"initial_scale_power": 21}}
if "fitlog" in WITH:
    import fitlog

    fitlog.set_log_dir("logs")
    callbacks.append(fastNLP.FitlogCallback(log_loss_every=1))
if "no_device" in WITH:
    del options["device"]
if "plain" in WITH:
    del options["deepspeed_kwargs"]

fastNLP.logger.add_file("text/train.log")
train = DataLoader(Stream(rows) if "stream" in WITH else rows, 4, shuffle="stream" not in WITH, collate_fn=collate)
trainer = fastNLP.Trainer(
    model,
    train,
    optimizer,
    n_epochs=20,
    evaluate_dataloaders=DataLoader(rows, 4, shuffle=True, collate_fn=collate),
    metrics={"dev": Right()},
    callbacks=callbacks,
    output_from_new_proc="ranks",
    **options,
)
with contextlib.suppress(BaseException):
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint("out"))
os.system("touch went_on")
