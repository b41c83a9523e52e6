"""Fine-tuning a language model, beside Transformers' Trainer, TRL and Lightning.

python -m benchmarks.finetune --data chats.jsonl [--model NAME] [--lora] [--rows 64] [--batch-size 8] [--peers ...]

It needs `pip install trl lightning`, best in an environment of its own. All contenders train on the same tokens and
labels, and a turn is one epoch over them. They do not fit in memory together, so they run in heats, with ours in each.
"""

from benchmarks import finetuners
from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool

PEERS = {
    "floor": ("forward and backward alone", finetuners.floor),
    "trainer": ("Transformers' Trainer", finetuners.transformers_trainer, "random"),
    "rebalanced": ("Transformers' Trainer, batch_rebalance", finetuners.transformers_trainer, "batch_rebalance"),
    "trl": ("TRL, padding-free", finetuners.trl_trainer, False),
    "packing": ("TRL, packing", finetuners.trl_trainer, True),
    "lightning": ("Lightning", finetuners.lightning_trainer),
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--data", required=True, help="a file that ChatDataset reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", action="store_true", help="of rank 16, on all linear layers")
    parser.add_argument("--rows", type=int, default=sized(64, 512), help="how many are drawn from the file")
    parser.add_argument("--batch-size", type=int, default=8, help="rows a rank")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--strategy", default="deepspeed_stage_2", help="ours")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-rounds", type=int, default=1)
    parser.add_argument("--together", type=int, default=1, help="how many peers share a heat")
    parser.set_defaults(precision="fp32")
    args = parser.parse_args()
    rows, pool = finetuners.drawn_rows(args), Pool()
    tokens = sum(len(row["input_ids"]) for row in rows)
    print(f"{hardware(args.ranks)}; {len(rows)} rows of {tokens} tokens in all\n")
    print("| Peer | Its tokens a second | Ours | Ours over its | Its peak, MiB | Ours, MiB |\n" + "| --- " * 6 + "|")
    for start in range(0, len(args.peers), args.together):
        chosen = map(PEERS.get, args.peers[start : start + args.together])
        heat = {"ours": (finetuners.ours, args, rows)} | {name: (run, args, rows, *more) for name, run, *more in chosen}
        results = race(pool, heat, ranks=args.ranks, rounds=args.rounds, steps_per_turn=1, warm_rounds=args.warm_rounds)
        ours = results.pop("ours")
        for name, peer in results.items():
            speeds = (f"{tokens / each.median:.0f}" for each in (peer, ours))
            peaks = (f"{each.peak_bytes / 2**20:.0f}" for each in (peer, ours))
            print(f"| {' | '.join([name, *speeds, peer.versus(ours), *peaks])} |", flush=True)


if __name__ == "__main__":
    main()
