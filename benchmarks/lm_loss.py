"""A language model's head and loss, forward and backward: in chunks, against the whole logits.

python -m benchmarks.lm_loss [--tokens 8192] [--vocabulary 150000] [--width 896] [--rounds 2]

Every token has a label. The peaks include the gradients, and not the weight and the hidden states themselves.
"""

import torch
from torch import nn

from benchmarks.turns import hardware, parser_for, race
from fastnlp_ds.lm.shortcuts.head import log_probabilities
from tests.support.pool import Pool


def whole(head, hidden, targets):
    return nn.functional.cross_entropy(head(hidden), targets)


def in_chunks(head, hidden, targets):
    return -log_probabilities(head, [], hidden, slice(None), targets, summed=True) / len(targets)


def contender(turn, args, loss_of):
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    head = nn.Linear(args.width, args.vocabulary, bias=False, device=turn.device)
    hidden = torch.randn(args.tokens, args.width, device=turn.device, requires_grad=True)
    targets = torch.randint(args.vocabulary, (args.tokens,), device=turn.device)
    turn.base_bytes = turn.accelerator.peak_bytes()
    while True:
        turn.tick()
        loss = loss_of(head, hidden, targets)
        loss.backward()
        turn.value, head.weight.grad, hidden.grad = loss.item(), None, None


def main():
    parser = parser_for(__doc__, ranks=1)
    for name, default in ("tokens", 8192), ("vocabulary", 150_000), ("width", 896), ("rounds", 2), ("threads", 2):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    contenders = {"whole logits": (contender, args, whole), "in chunks": (contender, args, in_chunks)}
    on_card = int(bool((pool := Pool()).num_cards))
    results = race(pool, contenders, ranks=args.ranks, rounds=args.rounds, steps_per_turn=1, warm_rounds=on_card)
    print(f"{hardware(args.ranks)}\n\n| | Seconds | Ratio | Peak, MiB | Loss |\n" + "| --- " * 5 + "|")
    for name, result in results.items():
        ratio = result.versus(results["whole logits"])
        print(f"| {name} | {result.median:.2f} | {ratio} | {result.peak_bytes / 2**20:.0f} | {result.value:.5f} |")


if __name__ == "__main__":
    from benchmarks.lm_loss import main as importable_main  # the ranks import their functions by name

    importable_main()
