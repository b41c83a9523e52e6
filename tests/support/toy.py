"""A small model and dataset, a Trainer run on ranks, and the same run in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from deepspeed.runtime.zero import GatheredParameters
from fastNLP import Callback, DataSet, Trainer
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds.nn import MoE
from tests.support import reference
from tests.support.pool import reusable

STRATEGIES = fastnlp_ds.STRATEGIES[1:]  # "deepspeed" is another name for stage 2
STAGES = [f"deepspeed_stage_{stage}" for stage in range(4)]
STAGE_0, STAGE_1, STAGE_2, STAGE_3 = STAGES
OFFLOADS = ["deepspeed_stage_2_offload", "deepspeed_stage_3_offload"]
OFFLOAD_2, OFFLOAD_3 = OFFLOADS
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


class Tagger(Toy):
    """Its loss is a mean over the words that have a label. Samples 0 to 3 have none, and the others up to four."""

    def __init__(self, unit=1, **kwargs):
        super().__init__(**kwargs)
        self.unit = unit

    def train_step(self, index, words, x):
        return tagging_loss(self(words, x), index, words, self.unit)


def tagging_loss(scores, index, words, unit=1):
    """Written out, the mean gives NaN gradients for a batch without labels, where cross_entropy's gives zeros."""
    has_label = (torch.arange(4, device=words.device) < index[:, None] * 7 % 5) & (index[:, None] > 3)
    losses = -scores.float().log_softmax(1).gather(1, words % NUM_CLASSES)
    return {"loss": (losses * has_label).sum() / has_label.sum(), "loss_weight": has_label.sum() * unit}


def in_order(samples, batch_size=2, **kwargs):
    return DataLoader(samples, batch_size, **kwargs)


def chunks(indices, size):
    indices = list(indices)
    return [indices[at : at + size] for at in range(0, len(indices), size)]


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
        own, replicas = trainer.driver.runtime.step.batch, trainer.driver.runtime.group.replicas
        indices = batch["index"].tolist() if own.count else []
        self.batches.append(indices[replicas.rank :: replicas.size] if own.is_whole else indices)


def weights_of(model):
    weights = {}
    for name, parameter in model.named_parameters():
        with GatheredParameters([parameter]):
            weights[name] = parameter.detach().float().cpu().clone()
    return weights


def num_held(parameters):
    """How many of their elements lie in the parameters themselves on this rank. `numel` counts the absent ones too."""
    with torch._C.DisableTorchFunction():
        return sum(parameter.numel() for parameter in parameters)


@reusable
def train(job, **kwargs):
    """On a rank: the trained weights, and the samples of each micro-batch."""
    recorder = Recorder()
    trainer = job.new_trainer(recorder, **kwargs)
    trainer.run()
    return weights_of(trainer.model), recorder.batches


def toy_loss(model, batch):
    return model.train_step(batch["words"], batch["x"], batch["target"])["loss"]


def _sets_grad_to_none(job):
    return (job.trainer.get("torch_kwargs", {}) | job.options).get("set_grad_to_none")


def joined(results):
    """The samples of each micro-batch on all ranks."""
    return [[index for batch in batches for index in batch] for batches in zip(*(r[1] for r in results), strict=True)]


def same_script(job, batches):
    """The job's own model, optimizers and callbacks without DeepSpeed, on these batches."""
    model, steps = job.new_model(), job.trainer.get("accumulation_steps", 1)
    optimizer = job.optimizer(model)
    loader = DataLoader(samples(job.num_samples), batch_sampler=reference.Recorded(batches, job.n_epochs))
    arguments = {"n_epochs": job.n_epochs, "accumulation_steps": steps, "set_grad_to_none": _sets_grad_to_none(job)}
    reference.run(model, optimizer, loader, job.callbacks(optimizer), **arguments)
    return weights_of(model)


def in_big_batches(job, steps):
    """The job's script without DeepSpeed or accumulation. Each of `steps` lists the samples of one batch."""
    return same_script(replace(job, n_epochs=1, trainer=job.trainer | {"accumulation_steps": 1}), steps)


def steps_of(batches, accumulation):
    ends = range(accumulation, len(batches) + 1, accumulation)
    return [[index for batch in batches[end - accumulation : end] for index in batch] for end in ends]


def assert_like_big_batches(results, job, steps, tolerance=1e-5):
    _assert_moved_to(in_big_batches(job, steps), results, job, tolerance)


def assert_like_script(results, job, tolerance=1e-5):
    _assert_moved_to(same_script(job, joined(results)), results, job, tolerance)


def plain(
    job,
    batches_by_rank,
    *,
    accumulation=None,
    loss=toy_loss,
    before_step=None,
    after_step=None,
    model=None,
    apart=None,
):
    """For a job whose callbacks or loop need our driver: fastNLP's own, with these hooks, and one batch for a step.

    The ranks' batches run `apart`, and so round as on the ranks. An MoE's balance loss needs them joined.
    """
    model = model or job.new_model()
    optimizer, data = job.optimizer(model), samples(job.num_samples)
    count = accumulation or job.trainer.get("accumulation_steps", 1)
    apart = not any(isinstance(module, MoE) for module in model.modules()) if apart is None else apart
    rounds = [each if apart else [sum(each, [])] for each in zip(*batches_by_rank, strict=True)]  # noqa: RUF017
    micro = [[collate(data, indices) for indices in batches] for batches in rounds]
    steps = [
        [batch for each in micro[end - count : end] for batch in each] for end in range(count, len(micro) + 1, count)
    ]
    hooks = (
        (lambda step: before_step and before_step(model, optimizer, step * count)),
        after_step and after_step(optimizer),
    )
    reference.run_by_parts(
        model, optimizer, steps, loss, hooks[0], hooks[1] or list, set_grad_to_none=_sets_grad_to_none(job)
    )
    return weights_of(model)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_like_plain(results, job, tolerance=1e-5, **kwargs):
    _assert_moved_to(plain(job, [result[1] for result in results], **kwargs), results, job, tolerance)


def _assert_moved_to(expected, results, job, tolerance):
    """Every rank ends with the reference's weights, which have moved by far more than the tolerance."""
    first = weights_of(job.new_model())
    assert max((expected[name] - first[name]).abs().max() for name in first) > 5 * tolerance
    for result in results:
        assert_close(result[0], expected, tolerance)


def flat(batches):
    return sorted(index for rank in batches for batch in rank for index in batch)


def as_dataset(samples):
    return DataSet({key: [torch.as_tensor(sample[key]).tolist() for sample in samples] for key in samples[0]})
