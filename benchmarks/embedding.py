"""A training step with ShardedEmbedding, beside nn.Embedding under ZeRO and a sparse one under DDP; and its traffic.

python -m benchmarks.embedding step [--ranks 2] [--rounds 5]
python -m benchmarks.embedding traffic [--ranks 2]
"""

import itertools
import os

from fastnlp_ds.devices import accelerator

import fastnlp_ds  # isort: skip
import torch
import torch.distributed as dist
from fastNLP import Trainer
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.contenders import train_by_turns
from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool

WIDTH, SHAPE = 64, (sized(256, 2048), 32)
SMALL, LARGE = sized((500_000, 5_000_000), (1_000_000, 10_000_000))


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(WIDTH, 2)

    def forward(self, ids):
        return {"loss": nn.functional.cross_entropy(self.head(self.table(ids).mean(1)), ids[:, 0] % 2)}


def uniform_batches(turn, rows):
    torch.manual_seed(turn.rank)
    return [{"ids": torch.randint(rows, SHAPE)} for _ in range(100)]


def in_the_trainer(turn, kind, rows, stage):
    model = Model(kind(rows, WIDTH))
    optimizer = torch.optim.Adam(model.parameters())
    train_by_turns(turn, model, optimizer, uniform_batches(turn, rows), f"deepspeed_stage_{stage}")


def sparse_ddp(turn, rows):
    dist.init_process_group(turn.accelerator.backend)
    model = Model(nn.Embedding(rows, WIDTH, sparse=True)).to(turn.device)
    optimizers = [torch.optim.SparseAdam(model.table.parameters()), torch.optim.Adam(model.head.parameters())]
    wrapped = nn.parallel.DistributedDataParallel(model)
    for batch in itertools.cycle(uniform_batches(turn, rows)):
        turn.tick()
        wrapped(batch["ids"].to(turn.device))["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def step(pool, args):
    """The peers would not fit in memory together, so each has a heat of its own with ours."""
    print("| Rows | Peer | Ours, ms | Peer, ms | Ratio | Ours, MiB | Peer, MiB |\n" + "| --- " * 7 + "|")
    sharded = {rows: (in_the_trainer, fastnlp_ds.nn.ShardedEmbedding, rows, 2) for rows in (SMALL, LARGE)}
    heats = [
        (rows, name, peer)
        for rows in sharded
        for name, peer in {
            "nn.Embedding, stage 2": (in_the_trainer, nn.Embedding, rows, 2),
            "nn.Embedding, stage 3": (in_the_trainer, nn.Embedding, rows, 3),
            "nn.Embedding(sparse=True), DDP": (sparse_ddp, rows),
        }.items()
    ]
    for rows, name, peer in [*heats, (LARGE, f"ours at {SMALL / 1e6:g}M rows", sharded[SMALL])]:
        if peer[0] is sparse_ddp and (backend := accelerator.detect().backend) != "gloo":
            print(f"| {rows / 1e6:g}M | {name} | skipped: {backend} refuses sparse gradients | | | | |")
            continue
        contenders, steps = {"ours": sharded[rows], "peer": peer}, 3 if "stage" in name else 30
        own, other = race(pool, contenders, ranks=args.ranks, rounds=args.rounds, steps_per_turn=steps).values()
        times = f"{own.median * 1000:.1f} | {other.median * 1000:.1f} | {own.versus(other, digits=3)}"
        peaks = f"{own.peak_bytes / 2**20:.0f} | {other.peak_bytes / 2**20:.0f}"
        print(f"| {rows / 1e6:g}M | {name} | {times} | {peaks} |", flush=True)


def sent_per_batch(num_hot, accumulation):
    """In training, or without `accumulation` in evaluation. Id i is drawn in proportion to 1 / (i + 1)."""
    torch.manual_seed(int(os.environ["RANK"]))
    weights = 1 / torch.arange(1, SMALL + 1)
    batches = [{"ids": weights.multinomial(SHAPE[0] * SHAPE[1], replacement=True).view(SHAPE)} for _ in range(32)]
    model = Model(fastnlp_ds.nn.ShardedEmbedding(SMALL, WIDTH, hot_ids=range(num_hot)))
    loader, optimizer = DataLoader(batches, collate_fn=lambda alone: alone[0]), torch.optim.Adam(model.parameters())
    options = {"n_epochs": 1, "accumulation_steps": accumulation or 1, "use_dist_sampler": False, "progress_bar": None}
    trainer = Trainer(model, loader, optimizer, driver="torch", deepspeed_kwargs={}, **options)
    if accumulation:
        trainer.run()
    with torch.no_grad():
        for batch in [] if accumulation else batches:
            model.table(batch["ids"].to(trainer.driver.model_device))
    return model.table.sent_bytes / len(batches)


def traffic(pool, args):
    if args.ranks == 1:
        raise SystemExit("One rank sends nothing. Pass --ranks 2, and hide the card if there is only one.")
    print("| Hot rows | Evaluation | Training, accumulation of 8 | Training, none |\n" + "| --- " * 4 + "|")
    without = []
    for num_hot in (0, 1000, 10_000):
        sent = [sum(pool.run(args.ranks, sent_per_batch, num_hot, steps)) / args.ranks for steps in (None, 8, 1)]
        without = without or sent
        cells = [f"{own / 1024:.0f} KiB ({own / plain:.2f})" for own, plain in zip(sent, without, strict=True)]
        print(f"| {num_hot:,} | {' | '.join(cells)} |", flush=True)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("what", choices=["step", "traffic"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(hardware(args.ranks), end="\n\n")
    {"step": step, "traffic": traffic}[args.what](Pool(), args)


if __name__ == "__main__":
    from benchmarks.embedding import main  # the ranks find functions by their module's name

    main()
