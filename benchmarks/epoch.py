"""Epochs of a text classifier: our samplers without unpadding, against random batches under DeepSpeed's defaults.

python -m benchmarks.epoch --train train.csv --test test.csv [--ranks 2] [--model NAME] [--epochs 1]

The contenders take turns of ten steps, and each one's steps are added up.
"""

import sys

import fastnlp_ds  # noqa: F401  isort: skip
import deepspeed
import torch
import torch.distributed as dist
import transformers
from fastNLP import BucketedBatchSampler, Callback, Trainer
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.turns import hardware, parser_for, race, sized
from fastnlp_ds.data import BalancedBatchSampler, RebalancingSampler, read_labelled
from tests.support.pool import Pool

BATCH_SIZE = sized(32, 128)


class Task:
    def __init__(self, args):
        transformers.logging.set_verbosity_error()
        torch.manual_seed(args.seed)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        train, test = read_labelled([args.train, args.test])
        labels = sorted({label for _, label in train})
        self.train, self.test = (
            [dict(self.tokenizer(text, truncation=True), labels=labels.index(label)) for text, label in rows]
            for rows in (train, test)
        )
        self.lengths = [len(sample["input_ids"]) for sample in self.train]
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(labels))
        self.optimizer = torch.optim.AdamW(self.model.train().parameters(), lr=args.lr)
        steps = args.epochs * -(-len(self.train) // (args.ranks * BATCH_SIZE))
        rate = lambda step: max(0, min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps)))  # noqa: E731
        self.rates = iter([args.lr * rate(step) for step in range(steps + args.epochs)])
        self.padded = self.real = 0

    def collate(self, samples):
        return dict(self.tokenizer.pad(samples, return_tensors="pt"))

    def begin_step(self, batch):
        self.padded, self.real = (
            self.padded + batch["input_ids"].numel(),
            self.real + int(batch["attention_mask"].sum()),
        )
        self.optimizer.param_groups[0]["lr"] = next(self.rates)

    def finish(self, turn):
        turn.rest()
        own = sorted(self.test, key=lambda sample: len(sample["input_ids"]))[dist.get_rank() :: dist.get_world_size()]
        right = 0
        with torch.no_grad():
            for batch in DataLoader(own, 64, collate_fn=self.collate):
                batch = {key: value.to(turn.device) for key, value in batch.items()}
                right += int((self.model.eval()(**batch).logits.argmax(-1) == batch["labels"]).sum())
        sums = torch.tensor([right, self.padded, self.real], device=turn.device)
        dist.all_reduce(sums)
        turn.value = float(sums[1] / sums[2]), int(sums[0]) / len(self.test)


def defaults(turn, args):
    dist.init_process_group(turn.accelerator.backend)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    task = Task(args)
    config = {"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=task.model, optimizer=task.optimizer, config=config)
    sampler = DistributedSampler(task.train, seed=args.seed)
    turn.tick()
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(task.train, BATCH_SIZE, sampler=sampler, collate_fn=task.collate):
            task.begin_step(batch)
            engine.backward(engine(**{key: value.to(turn.device) for key, value in batch.items()}).loss)
            engine.step()
            turn.tick()
    task.finish(turn)


def ours(turn, args, kind):
    task = Task(args)

    class Follow(Callback):
        def on_train_batch_begin(self, trainer, batch, indices):
            task.begin_step(batch)

        def on_train_batch_end(self, trainer):
            turn.tick()

    if kind is RebalancingSampler:
        order = {"batch_size": BATCH_SIZE, "sampler": kind(task.train, task.lengths, seed=args.seed)}
    else:
        order = {"batch_sampler": kind(task.train, task.lengths, BATCH_SIZE, seed=args.seed)}
    trainer = Trainer(
        task.model,
        DataLoader(task.train, collate_fn=task.collate, **order),
        task.optimizer,
        driver="torch",
        deepspeed_kwargs={"strategy": "deepspeed_stage_2", "unpad": False, "config": {"gradient_clipping": 1.0}},
        n_epochs=args.epochs,
        callbacks=[Follow()],
        progress_bar=None,
    )
    turn.tick()
    trainer.run()
    task.finish(turn)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=4e-4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    contenders = {
        "DeepSpeed's defaults, random batches": (defaults, args),
        "fastnlp_ds, RebalancingSampler": (ours, args, RebalancingSampler),
        "fastnlp_ds, BucketedBatchSampler": (ours, args, BucketedBatchSampler),
        "fastnlp_ds, BalancedBatchSampler": (ours, args, BalancedBatchSampler),
    }
    results = race(Pool(), contenders, ranks=args.ranks, rounds=None, steps_per_turn=10, warm_rounds=0)
    print(
        f"{hardware(args.ranks)}\n\n| Stage 2 | Epoch, s | Ratio | Padded tokens per real one | Accuracy |\n"
        + "| --- " * 5
        + "|"
    )
    first = next(iter(results.values())).total
    for name, result in results.items():
        cells = (
            f"{result.total / args.epochs:.0f}",
            f"{result.total / first:.2f}",
            "{:.2f} | {:.3f}".format(*result.value),
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    from benchmarks.epoch import main as importable_main  # the ranks import their functions by name

    importable_main()
