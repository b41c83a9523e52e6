"""A training step under Muon and AdamW: DDP, where every rank orthogonalises every matrix, against stage 2.

python -m benchmarks.muon [--ranks 2] [--size 10M] [--rounds 5]
"""

import itertools

import torch
import torch.distributed as dist
from fastNLP import Trainer

from benchmarks import contenders
from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool


def optimizers(model):
    matrices = [parameter for parameter in model.layers.parameters() if parameter.dim() == 2]
    rest = [parameter for parameter in model.parameters() if parameter not in set(matrices)]
    return [torch.optim.Muon(matrices, lr=1e-5), torch.optim.AdamW(rest, lr=1e-5, fused=True)]


def ddp(turn, size):
    dist.init_process_group(turn.accelerator.backend)
    model = contenders.Encoder(size).to(turn.device)
    wrapped, both = torch.nn.parallel.DistributedDataParallel(model), optimizers(model)
    for batch in itertools.cycle(contenders.loader(size)):
        turn.tick()
        wrapped(**{key: value.to(turn.device) for key, value in batch.items()})["loss"].backward()
        for optimizer in both:
            optimizer.step()
        model.zero_grad()


def ours(turn, size):
    model = contenders.Encoder(size)
    Trainer(
        model,
        contenders.loader(size),
        optimizers(model),
        driver="torch",
        deepspeed_kwargs={"strategy": "deepspeed_stage_2"},
        n_epochs=10**6,
        callbacks=[contenders.Tick(turn)],
        progress_bar=None,
    ).run()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--size", choices=contenders.SIZES, default=sized("10M", "400M"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(hardware(args.ranks))
    heat = {"DDP": (ddp, args.size), "fastnlp_ds, stage 2": (ours, args.size)}
    results = race(Pool(), heat, ranks=args.ranks, rounds=args.rounds, steps_per_turn=1)
    for name, result in results.items():
        time = f"{result.median * 1000:.0f} ms, {result.versus(results['DDP'])} of DDP"
        print(f"{name}: {time}, peak {result.peak_bytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    from benchmarks.muon import main  # the ranks find functions by their module's name

    main()
