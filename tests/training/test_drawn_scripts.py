"""Small scripts, drawn from seeds, against the same script without DeepSpeed. DRAWS=1000 draws more."""

import os
import random
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from fastNLP import LRSchedCallback, TorchGradClipCallback, TorchWarmupCallback

from fastnlp_ds.config.optimizers import Lamb
from tests.support import callbacks, toy
from tests.support.models import Change, TwoTasks
from tests.support.optimizers import GlobalNorm, Lars
from tests.support.resuming import run_and_record
from tests.support.streams import Shuffled, Stateful, streamed
from tests.support.tiers import repeat
from tests.support.toy import NVME, STRATEGIES, Job

KINDS = {
    "sgd": lambda ps: torch.optim.SGD(ps, lr=0.05, momentum=0.8, weight_decay=0.05),
    "adamw": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-4, weight_decay=0.2),
    "adagrad": lambda ps: torch.optim.Adagrad(ps, lr=0.05, initial_accumulator_value=0.1, lr_decay=0.1),
    "adafactor": lambda ps: torch.optim.Adafactor(ps, lr=0.02, eps=(1e-3, 1e-3), weight_decay=0.1),
    "lamb": lambda ps: Lamb(ps, lr=0.01, eps=1e-4, weight_decay=0.05),
    "lars": Lars,
    "global norm": lambda ps: GlobalNorm(ps, lr=0.05, momentum=0.5),
}
PARTS = ("embedding", "hidden", "norm", "head", "other_head", "unused")


@dataclass(frozen=True)
class Script:
    """`optimizers` has a kind and groups of parts for each. `changes` has a batch, a part, and whether it trains."""

    optimizers: tuple
    frozen: tuple
    changes: tuple
    turn: int
    clip: float | None
    schedule: str | None
    by_tokens: bool = False
    edits: tuple = ()  # kinds of callback that read and edit weights and gradients
    by_steps: bool = False  # whether turns and changes count steps, and so mean the same without accumulation

    def model(self):
        model = TwoTasks(self.turn, self.by_tokens)
        for part in self.frozen:
            getattr(model, part).requires_grad_(False)
        return model

    def optimizer(self, model):
        def group(parts):
            return {"params": [p for name, p in model.named_parameters() if name.partition(".")[0] in parts]}

        return [KINDS[kind]([group(parts) for parts in groups]) for kind, groups in self.optimizers]

    def callbacks(self, optimizers):
        decays = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers if self.schedule == "decay"]
        clips = [TorchGradClipCallback(self.clip)] if self.clip else []
        warm_ups = [TorchWarmupCallback(0.3)] if self.schedule == "warm-up" else []
        return [
            Change(self.changes, self.by_steps),
            *(kind() for kind in self.edits),
            *clips,
            *warm_ups,
            *map(LRSchedCallback, decays),
        ]


def draw(seed):
    """A job with its number of ranks, and perhaps the batch after which it resumes with another strategy and number."""
    generator = random.Random(seed)
    pick, accumulation = generator.choice, generator.choice([1, 1, 2, 3])
    frozen = tuple(part for part in PARTS if generator.random() < 0.25)
    schedule = pick([None, None, "decay", "warm-up"])
    later = () if schedule else tuple(part for part in frozen if generator.random() < 0.4)
    parts = generator.sample([part for part in PARTS if part not in later], len(PARTS) - len(later))
    count = pick([1, 1, 2, 3]) if len(parts) > 2 else 1
    kinds = [pick(list(KINDS)) for _ in range(count)]
    shares = [["scale"] * (at == 0) + parts[at::count] for at in range(count)]
    optimizers = tuple(
        (kind, (s[:1], s[1:]) if s[1:] and pick([0, 1]) else (s,)) for kind, s in zip(kinds, shares, strict=True)
    )
    changes = [(generator.randrange(1, 12), part, True) for part in frozen if pick([0, 1])]
    changes += [
        (generator.randrange(1, 12), part, False) for part in PARTS if part not in frozen and not pick(range(5))
    ]
    if later and kinds[-1] == "adagrad":  # which makes state only for the groups that it is built with
        changes = [change for change in changes if change[1] not in later]
    script = Script(optimizers, frozen, tuple(changes), pick([1, 2, 3, 99]), pick([None, 0.7]), schedule)
    strategies = [strategy for strategy in STRATEGIES if strategy != NVME]
    trainer = {"accumulation_steps": accumulation, "torch_kwargs": {"set_grad_to_none": pick([False, True])}}
    sizes = pick([1, 2, 2, 3]), pick([1, 2, 3])
    loader, count = None, 36
    if schedule != "warm-up" and pick([0, 1]):  # whose rates depend on the accumulation
        script = replace(script, by_tokens=pick([False, True]), by_steps=True)
        loader, count = (
            pick([None, partial(streamed, kind=Shuffled), partial(streamed, kind=Stateful)]),
            pick([31, 32, 35]),
        )
    later_draws = random.Random(-seed)
    kinds = [callbacks.Norms, callbacks.Clip, callbacks.Clamp, callbacks.Aliases, callbacks.Copies, callbacks.Penalty]
    if accumulation == 1 or not script.by_steps:  # these act on each micro-batch, and one big batch has only one
        kinds += [callbacks.Fgm, callbacks.Pgd, callbacks.Sam]
    else:
        kinds.remove(callbacks.Aliases)
    edits = later_draws.sample(kinds, later_draws.choice([0, 0, 1, 2, 3]))
    if callbacks.Aliases in edits and "lars" in dict(optimizers):  # after its `p.data = ...` they edit dead tensors
        edits.remove(callbacks.Aliases)
    script = replace(script, edits=tuple(edits))
    settings = {"model": script.model, "optimizer": script.optimizer, "callbacks": script.callbacks, "trainer": trainer}
    loaders = [loader and partial(loader, batch_size=6 // size) for size in sizes]
    jobs = [
        Job(strategy=pick(strategies), batch_size=6 // size, loader=own, num_samples=count, **settings)
        for size, own in zip(sizes, loaders, strict=True)
    ]
    return script, list(zip(sizes, jobs, strict=True)), pick([None, None, generator.randrange(accumulation, 10)])


@pytest.mark.parametrize("seed", [*range(8), *map(repeat, range(8, int(os.environ.get("DRAWS", 300))))])
@pytest.mark.core("seed", range(2, 4))
def test_a_drawn_script(ranks, tmp_path, request, seed):
    script, ((size, job), (later_size, later_job)), stop = draw(seed)
    print(script, job.strategy, size, job.trainer, stop, later_job.strategy, later_size)
    results = ranks.run(size, run_and_record, job, stop and tmp_path, stop)
    batches = toy.joined(results)
    if stop:
        results = ranks.run(later_size, run_and_record, later_job, tmp_path)
        batches += toy.joined(results)
    assert sorted(index for batch in batches for index in batch) == sorted(2 * list(range(job.num_samples)))
    steps = toy.steps_of(batches, job.trainer["accumulation_steps"])
    expected = toy.in_big_batches(job, steps) if script.by_steps else toy.same_script(job, batches)
    if stop and stop % job.trainer["accumulation_steps"] and callbacks.Aliases in script.edits:
        reason = "A resume replays an accumulation's batches on the weights as they were edited after those batches."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    for weights, _ in results:
        toy.assert_close(weights, expected)
