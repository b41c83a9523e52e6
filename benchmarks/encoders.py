"""Fine-tuning encoders on texts of unequal lengths, beside Transformers' Trainer and fastNLP's DDP.

python -m benchmarks.encoders --data FOLDER [--tasks banking77 wnut17 e2e] [--contenders ...] [--steps N]

The folder holds these files, as they are published on github.com:

  banking77/train.csv, test.csv                        PolyAI-LDN/task-specific-datasets, in banking_data
  wnut17/wnut17train.conll, emerging.test.annotated    leondz/emerging_entities_17
  e2e-nlg/devset.csv, testset_w_refs.csv               tuetschek/e2e-dataset

As many rows are drawn as the steps need, and each contender goes through them once, in its own order. All have fp32,
the fused AdamW, clipping at 1, and a rate that rises for a tenth of the steps and then falls. On CPU ranks the peers
get our settings for malloc. The contenders take turns of five steps. Speed is that of all steps, with our trials.
Memory is the rise of a rank's peak from when the libraries are loaded, so it has start-up and the trials too.
"""

import itertools
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import fastnlp_ds  # noqa: F401  isort: skip
import fastNLP
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer as TransformersTrainer  # loaded here, so that it counts for no contender's memory

from benchmarks.encoder_tasks import TASKS, Task, padded, without_padding
from benchmarks.turns import hardware, parser_for, race
from fastnlp_ds.devices.malloc import keep_freed_memory
from tests.support.pool import Pool


@dataclass
class Work:
    """What every contender is given."""

    task: Task
    train: list[dict]
    test: list[dict]
    config: dict
    batch_size: int
    steps: int
    seed: int
    is_scored: bool

    def model(self, turn):
        transformers.logging.set_verbosity_error()
        transformers.set_seed(self.seed)
        model = self.task.model_class.from_pretrained(self.task.model_name, dtype=torch.float32, **self.config)
        return model.train().to(turn.device)

    def optimizer_and_schedule(self, model):
        optimizer = torch.optim.AdamW(model.parameters(), self.task.rate, weight_decay=0.0, fused=True)
        return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, self.steps // 10, self.steps)

    def finish(self, turn, model):
        """Wait until all contenders have trained, and then score the model."""
        turn.rest()
        if not self.is_scored:
            return
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        own = sorted(self.test, key=lambda row: len(row["input_ids"]))[turn.rank :: ranks]
        sums = torch.zeros(2, device=turn.device)
        with torch.no_grad():
            for batch in DataLoader(own, max(self.batch_size // 4, 1), collate_fn=padded):  # sets no new peak
                outputs = model.eval()(**{name: value.to(turn.device) for name, value in batch.items()})
                sums += sums.new_tensor(self.task.count(outputs, batch["labels"].to(turn.device), model.config))
        if ranks > 1:
            dist.all_reduce(sums)
        turn.value = float(sums[0] / sums[1])


class Model(nn.Module):
    """A Transformers model, as a fastNLP script wraps it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss}


def _begin_peer(turn):
    if turn.accelerator.on_cpu:
        keep_freed_memory()
    turn.tick()


def _fastnlp_trainer(turn, work, model, loader, **arguments):
    class Tick(fastNLP.Callback):
        def on_train_batch_end(self, trainer):
            turn.tick()

    optimizer, schedule = work.optimizer_and_schedule(model)
    callbacks = [fastNLP.TorchGradClipCallback(1.0), fastNLP.LRSchedCallback(schedule), Tick()]
    return fastNLP.Trainer(
        model, loader, optimizer, driver="torch", n_epochs=1, callbacks=callbacks, progress_bar=None, **arguments
    )


def ours(turn, work, options):
    model = work.model(turn)
    loader = DataLoader(work.train, work.batch_size, shuffle=True, collate_fn=padded)
    trainer = _fastnlp_trainer(turn, work, Model(model), loader, deepspeed_kwargs=options)
    turn.tick()
    trainer.run()
    work.finish(turn, model)


def bucketed_ddp(turn, work):
    """fastNLP's own TorchDDPDriver. It wraps a model for CUDA alone, so it is given one that is wrapped already."""
    dist.init_process_group(turn.accelerator.backend)
    model = work.model(turn)
    wrapped = nn.parallel.DistributedDataParallel(Model(model), gradient_as_bucket_view=True, broadcast_buffers=False)
    lengths = [len(row["input_ids"]) for row in work.train]
    sampler = fastNLP.BucketedBatchSampler(work.train, lengths, work.batch_size, seed=work.seed)
    loader = DataLoader(work.train, batch_sampler=sampler, collate_fn=padded)
    trainer = _fastnlp_trainer(turn, work, wrapped, loader, device=None, data_device=turn.device)
    assert type(trainer.driver) is fastNLP.TorchDDPDriver
    _begin_peer(turn)
    trainer.run()
    work.finish(turn, model)


def transformers_trainer(turn, work, sampling):
    class Tick(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            _begin_peer(turn)

        def on_step_end(self, *_, **__):
            turn.tick()

    settings = {"per_device_train_batch_size": work.batch_size, "num_train_epochs": 1, "seed": work.seed}
    settings |= {"train_sampling_strategy": sampling, "max_grad_norm": 1.0}
    settings |= {"use_cpu": turn.accelerator.on_cpu, "ddp_backend": turn.accelerator.backend}
    settings |= {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    settings |= {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    model = work.model(turn)
    with tempfile.TemporaryDirectory() as folder:
        trainer = TransformersTrainer(
            model,
            transformers.TrainingArguments(folder, **settings),
            data_collator=padded,
            train_dataset=work.train,
            optimizers=work.optimizer_and_schedule(model),
            callbacks=[Tick()],
        )
        if trainer.accelerator.ddp_handler:
            trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
        trainer.train()
    work.finish(turn, model)


def bound(turn, work):
    """Forward and backward on as many tokens as are real, with no exchange and no optimizer."""
    model = work.model(turn)
    own = work.train[turn.rank :: len(work.train) // (work.steps * work.batch_size)]
    _begin_peer(turn)
    for batch in DataLoader(own, work.batch_size, collate_fn=without_padding):
        model(**{name: value.to(turn.device) for name, value in batch.items()}).loss.backward()
        model.zero_grad()
        turn.tick()
    turn.rest()


CONTENDERS = {
    "trainer": ("Transformers' Trainer", transformers_trainer, "random"),
    "grouped": ("Transformers' Trainer, grouped by length", transformers_trainer, "group_by_length"),
    "bucketed": ("fastNLP's DDP, BucketedBatchSampler", bucketed_ddp),
    "padded": ("fastnlp_ds, unpad=False", ours, {"unpad": False}),
    "ours": ("fastnlp_ds", ours, {}),
    "chunked": ("fastnlp_ds, micro_batch_size=8", ours, {"micro_batch_size": 8}),
    "bound": ("forward and backward on the real tokens alone", bound),
}


def work_for(task, args):
    train, test, config = task.read(args.data, transformers.AutoTokenizer.from_pretrained(task.model_name))
    steps, batch_size = args.steps or task.steps, args.batch_size or task.batch_size
    random.Random(args.seed).shuffle(train)
    drawn = list(itertools.islice(itertools.cycle(train), steps * batch_size * args.ranks))
    return Work(task, drawn, test, config, batch_size, steps, args.seed, not args.no_score)


def report(work, results):
    """A table in which the ratios are to the first contender."""
    batches = list(DataLoader(work.train, work.batch_size, collate_fn=padded))
    real = sum(int(batch["attention_mask"].sum()) for batch in batches)
    share = 1 - real / sum(batch["attention_mask"].numel() for batch in batches)
    print(f"\n{work.task.title}: {work.steps} steps of {work.batch_size} rows a rank.", end=" ")
    print(f"In random batches, {share:.0%} of the input is padding.\n")
    titles = "", "Samples a second", "Ratio", "Median step, ms", "Peak, MiB", "Ratio", work.task.score_name
    print(f"| {' | '.join(titles)} |\n" + "| --- " * len(titles) + "|")
    first = next(iter(results.values()))
    for name, result in results.items():
        speed = f"{len(work.train) / result.total:.1f}", f"{first.total / result.total:.2f}"
        memory = f"{result.peak_bytes / 2**20:.0f}", f"{result.peak_bytes / first.peak_bytes:.2f}"
        score = "" if result.value is None else f"{result.value:.3f}"
        print(f"| {' | '.join([name, *speed, f'{result.median * 1000:.0f}', *memory, score])} |", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--data", required=True, type=Path, help="the folder")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=int, help="in place of each task's own number")
    parser.add_argument("--batch-size", type=int, help="rows a rank, in place of each task's own number")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-score", action="store_true", help="measure speed and memory alone")
    args = parser.parse_args()
    pool = Pool()
    print(hardware(args.ranks))
    for task in map(TASKS.get, args.tasks):
        work = work_for(task, args)
        heat = {title: (run, work, *more) for title, run, *more in map(CONTENDERS.get, args.contenders)}
        report(work, race(pool, heat, ranks=args.ranks, rounds=None, steps_per_turn=5, warm_rounds=0))


if __name__ == "__main__":
    from benchmarks.encoders import main as importable_main  # the ranks import their functions by name

    importable_main()
