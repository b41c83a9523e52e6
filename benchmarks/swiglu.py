"""swiglu's forward plus backward, beside the eager formula and torch.compile of it (which needs a compiler).

python -m benchmarks.swiglu [--ranks 1] [--rounds 7]
"""

import torch
from torch.nn import functional

from benchmarks.turns import hardware, parser_for, race, sized
from fastnlp_ds.nn import swiglu
from tests.support.pool import Pool

SHAPE = (8192, 1, 7808)


def eager(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def kept_bytes(function, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = function(x)
    return sum(storages.values()), output.detach()


def contend(turn, function, compiled):
    function = torch.compile(function) if compiled else function
    x = torch.randn(SHAPE, dtype=torch.bfloat16, device=turn.device, requires_grad=True)
    turn.value, gradient = kept_bytes(function, x)
    while True:
        turn.tick()
        torch.autograd.grad(function(x), x, gradient)


def main():
    parser = parser_for(__doc__, ranks=1)
    parser.add_argument("--rounds", type=int, default=7)
    contenders = {
        "eager `silu(a) * b`": (contend, eager, False),
        "torch.compile of it": (contend, eager, True),
        "swiglu": (contend, swiglu, False),
    }
    args = parser.parse_args()
    results = race(Pool(), contenders, ranks=args.ranks, rounds=args.rounds, steps_per_turn=sized(3, 50))
    print(hardware(args.ranks))
    print(f"\n| | Forward and backward, ms | Against eager | Kept for backward, MiB |\n{'| --- ' * 4}|")
    for name, result in results.items():
        against = result.versus(next(iter(results.values())))
        print(f"| {name} | {result.median * 1000:.4g} | {against} | {result.value / 2**20:.0f} |")


if __name__ == "__main__":
    from benchmarks.swiglu import main  # the ranks find functions by their module's name

    main()
