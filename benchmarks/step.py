"""Step time and peak memory, beside DDP, FSDP2 and bare DeepSpeed. It runs on this host's cards if it has any.

python -m benchmarks.step [--ranks 2] [--sizes 10M 100M] [--rounds 10] [--chart docs/step.svg]

All contenders at once would not fit in memory, so they run in heats, and DDP runs in every heat as the yardstick.
A heat that fails, for lack of memory say, is reported, and the others still run.
"""

import sys

from benchmarks import contenders
from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool, RanksFailed, is_simulated

DDP, FUSED, FSDP2, AUTO = "DDP", "DDP, fused AdamW", "FSDP2, fused AdamW", "fastnlp_ds, auto"


def heats(size, wanted):
    everything = {
        "peers": {
            FUSED: (contenders.ddp, size, True),
            FSDP2: (contenders.fsdp2, size),
            AUTO: (contenders.ours, size, "auto"),
            "forward and backward alone": (contenders.forward_and_backward, size),
        }
    }
    if is_simulated():  # FSDP2 resizes storages, which a Python backend cannot
        del everything["peers"][FSDP2]
    for stage in (1, 2, 3):
        everything[str(stage)] = {
            f"DeepSpeed stage {stage}, defaults": (contenders.bare, size, stage, False),
            f"DeepSpeed stage {stage}, our config": (contenders.bare, size, stage, True),
            f"fastnlp_ds, stage {stage}": (contenders.ours, size, f"deepspeed_stage_{stage}"),
        }
    return [{DDP: (contenders.ddp, size, None)} | everything[name] for name in wanted]


def report(results):
    """A heat's table rows. Ours is also set against the two contenders that come before it."""
    names = list(results)
    for place, (name, result) in enumerate(results.items()):
        if name == DDP and AUTO not in results:
            continue
        peers = [FUSED] if name == AUTO else names[place - 2 : place] if result.value else []
        against = "; ".join(f"{result.versus(results[peer])} of {peer.split(', ')[-1]}" for peer in peers)
        label = f"{name} (stage {result.value[0][-1]})" if name == AUTO else name
        estimate = f"{result.value[1] / 2**20:.0f}" if result.value else ""
        cells = label, f"{result.median * 1000:.1f}", result.versus(results[DDP]), against
        print(f"| {' | '.join(cells)} | {result.peak_bytes / 2**20:.0f} | {estimate} |", flush=True)
        yield name, result.ratio(results[DDP]), result.peak_bytes / results[DDP].peak_bytes


def draw(rows_by_size, path, title):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(1, len(rows_by_size) + 1, figsize=(10, 3.4), sharey=True, layout="constrained")
    for axis, size in zip(axes, [*rows_by_size, None], strict=True):
        last = list(rows_by_size)[-1]
        rows = [row for row in rows_by_size[size or last] if "our config" not in row[0] and "alone" not in row[0]]
        colours = ["#1a73c8" if name.startswith("fastnlp_ds") else "#b5b9be" for name, *_ in rows]
        values = [time[0] if size else memory for _, time, memory in rows]
        axis.bar_label(axis.barh([row[0] for row in rows], values, color=colours), fmt="%.2f", padding=2)
        axis.set(title=f"Step time, {size} parameters" if size else f"Peak memory, {last}", xmargin=0.15)
    axes[0].invert_yaxis()
    figure.supxlabel(f"Relative to DDP; lower is better. {title}", fontsize=8)
    figure.savefig(path, facecolor="white")


def main():
    parser = parser_for(__doc__)
    sizes = ["10M", "100M", "400M"]
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sized(sizes[:2], sizes[1:]))
    parser.add_argument("--heats", nargs="+", choices=["peers", "1", "2", "3"], default=["peers", "1", "2", "3"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--chart", help="a file to draw the chart in")
    args = parser.parse_args()
    pool, rows, title, failures = Pool(), {}, hardware(args.ranks), []
    print(title)
    for size in args.sizes:
        print(f"\n| {size} parameters | Step, ms | Against DDP | Against its peers | Peak, MiB | Estimate, MiB |")
        print("| --- " * 6 + "|")
        for heat in heats(size, args.heats):
            steps = sized(4 if size == "10M" else 2, 6)
            try:
                results = race(pool, heat, ranks=args.ranks, rounds=args.rounds, steps_per_turn=steps)
            except RanksFailed as error:
                failures.append(f"\nThe heat of {', '.join(heat)} failed at {size}:\n\n```\n{error}\n```")
                print(f"| failed: {', '.join(heat)} | | | {str(error).strip().splitlines()[-1]} | | |", flush=True)
            else:
                rows.setdefault(size, []).extend(report(results))
    print(*failures, sep="\n", end="")
    if args.chart and not failures:
        draw(rows, args.chart, title)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
