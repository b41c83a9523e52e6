"""The optimizer step under offload: DeepSpeed's CPU Adam, which it compiles, against torch's AdamW, taking turns.

python -m benchmarks.cpu_adam [--ranks 1] [--millions 50] [--threads 1]

It runs on the host, with or without cards. Ranks step at the same time, and so compete for memory as they do in a job.
"""

from functools import partial

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool

CONTENDERS = {
    "torch, fused": partial(torch.optim.AdamW, fused=True),
    "torch, default": torch.optim.AdamW,
    "DeepSpeed CPU Adam": DeepSpeedCPUAdam,
}


def contend(turn, name, args):
    torch.set_num_threads(args.threads)
    parameter = torch.nn.Parameter(torch.randn(args.millions * 10**6))
    parameter.grad = torch.randn_like(parameter)
    optimizer = CONTENDERS[name]([parameter], weight_decay=0.01)
    while True:
        turn.tick()
        optimizer.step()


def main():
    parser = parser_for(__doc__, ranks=1)
    parser.add_argument("--millions", type=int, default=sized(50, 400), help="of values a rank")
    parser.add_argument("--threads", type=int, default=sized(1, 8), help="a rank")
    args = parser.parse_args()
    print(hardware(args.ranks))
    results = race(Pool(), {name: (contend, name, args) for name in CONTENDERS}, ranks=args.ranks)
    for name, result in results.items():
        print(f"{name}: {result.median * 1000:.1f} ms, {result.versus(results['torch, fused'])} of fused")


if __name__ == "__main__":
    from benchmarks.cpu_adam import main  # the ranks find functions by their module's name

    main()
