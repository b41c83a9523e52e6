"""A small model and dataset, a Trainer run on ranks, and the same run in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from deepspeed.runtime.zero import GatheredParameters
from fastNLP import Callback, Trainer
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnlp_ds

STRATEGIES = fastnlp_ds.STRATEGIES[1:]  # "deepspeed" is another name for stage 2
STAGES = [f"deepspeed_stage_{stage}" for stage in range(4)]
STAGE_0, STAGE_1, STAGE_2, STAGE_3 = STAGES
NVME = "deepspeed_stage_3_offload_nvme"
NVME_ROWS = 150_001  # DeepSpeed keeps shards under 1 MiB in memory
NUM_CLASSES = 3


class Toy(nn.Module):
    """No size divides by two or three, and `scale` belongs to the root module and is smaller than the world."""

    def __init__(self, rows=23, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(rows, 11)
        self.hidden = nn.Linear(11 + 5, 13)
        self.norm = nn.LayerNorm(13)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(13, NUM_CLASSES)
        self.scale = nn.Parameter(torch.ones(1))

    def features(self, words, x):
        spread = words * (self.embedding.num_embeddings // 23)
        joined = torch.cat([self.embedding(spread).mean(1), x], dim=1)
        return self.dropout(self.norm(torch.tanh(self.hidden(joined)))) * self.scale

    def forward(self, words, x):
        return self.head(self.features(words, x))

    def train_step(self, words, x, target):
        return {"loss": functional.cross_entropy(self(words, x), target)}

    def evaluate_step(self, words, x):
        return {"pred": self(words, x)}


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(23, (count, 4), generator=generator)
    x = torch.randn(count, 5, generator=generator)
    target = x[:, :NUM_CLASSES].argmax(1)
    return [{"index": i, "words": words[i], "x": x[i], "target": target[i]} for i in range(count)]


def collate(data, indices):
    return torch.utils.data.default_collate([data[index] for index in indices])


def sgd(model):
    """Unlike Adam, SGD shows a gradient that is off by a factor."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-5, weight_decay=0.1)


def grouped(model):
    matrices = [p for name, p in model.named_parameters() if name.endswith("weight") and "norm" not in name]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices, "weight_decay": 0.2}, {"params": rest, "lr": 0.005, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-5)


def no_callbacks(optimizer):
    return []


@dataclass(kw_only=True)
class Job:
    strategy: str = STAGE_2
    options: dict = field(default_factory=dict)
    model: Callable = Toy
    model_kwargs: dict = field(default_factory=dict)
    optimizer: Callable = sgd
    callbacks: Callable = no_callbacks
    loader: Callable | None = None
    num_samples: int = 24
    batch_size: int = 2
    n_epochs: int = 2
    trainer: dict = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self):
        if self.strategy == NVME:
            self.model_kwargs = {"rows": NVME_ROWS} | self.model_kwargs

    def new_model(self):
        torch.manual_seed(self.seed)
        return self.model(**self.model_kwargs)

    def new_trainer(self, *callbacks, model=None, **kwargs):
        if self.options.get("precision") == "fp16":
            simulate_fp16()
        model = model or self.new_model()
        optimizer = self.optimizer(model)
        data = samples(self.num_samples)
        loader = self.loader(data) if self.loader else DataLoader(data, self.batch_size, shuffle=True)
        arguments = {"driver": "torch", "n_epochs": self.n_epochs, "progress_bar": "tqdm"} | self.trainer | kwargs
        return Trainer(
            model,
            loader,
            optimizer,
            callbacks=[*self.callbacks(optimizer), *callbacks],
            deepspeed_kwargs={"strategy": self.strategy} | self.options,
            **arguments,
        )


def simulate_fp16():
    """DeepSpeed refuses fp16 on most CPUs for being slow there. torch computes it all the same."""
    from deepspeed.accelerator import get_accelerator

    if get_accelerator().device_name() == "cpu":
        get_accelerator().is_fp16_supported = lambda: True


class Recorder(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batches.append(batch["index"].tolist())


def weights_of(model):
    weights = {}
    for name, parameter in model.named_parameters():
        with GatheredParameters([parameter]):
            weights[name] = parameter.detach().float().cpu().clone()
    return weights


def train(job, **kwargs):
    """On a rank: the trained weights, and the samples of each micro-batch."""
    recorder = Recorder()
    trainer = job.new_trainer(recorder, **kwargs)
    trainer.run()
    return weights_of(trainer.model), recorder.batches


def toy_loss(model, batch):
    return model.train_step(batch["words"], batch["x"], batch["target"])["loss"]


def plain(job, batches_by_rank, *, accumulation=None, loss=toy_loss, before_step=None, after_step=None, model=None):
    """One process that runs the same micro-batches and averages their gradients."""
    model = model or job.new_model()
    optimizer, data = job.optimizer(model), samples(job.num_samples)
    accumulation = accumulation or job.trainer.get("accumulation_steps", 1)
    after_step = after_step and after_step(optimizer)
    for count, batches in enumerate(zip(*batches_by_rank, strict=True), start=1):
        for indices in batches:
            (loss(model, collate(data, indices)) / len(batches) / accumulation).backward()
        if count % accumulation == 0:
            for parameter in model.parameters():
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            if before_step:
                before_step(model, optimizer, count)
            optimizer.step()
            model.zero_grad()
            if after_step:
                after_step()
    return weights_of(model)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_like_plain(results, job, tolerance=1e-5, **kwargs):
    """Every rank ends with plain PyTorch's weights, which have moved by far more than the tolerance."""
    expected, first = plain(job, [result[1] for result in results], **kwargs), weights_of(job.new_model())
    assert max((expected[name] - first[name]).abs().max() for name in first) > 5 * tolerance
    for result in results:
        assert_close(result[0], expected, tolerance)
