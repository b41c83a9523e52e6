"""A training step of MoE beside deepspeed.moe.layer.MoE with drop_tokens=False: same experts, router and tokens.

python -m benchmarks.moe [--ranks 2] [--tokens 1024 2048 4096] [--rounds 5]

Both run at stage 0 with a fused AdamW, so that the layers are all that differs. The rate is 0, to hold the routing.
"""

import os
import sys

import fastnlp_ds  # isort: skip
import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE as TheirMoE
from torch import nn

from benchmarks.contenders import train_by_turns
from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = sized(256, 1024), sized(512, 2048), 8, 2


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.scale, self.layer = nn.Parameter(torch.ones(HIDDEN)), layer

    def forward(self, x):
        output, balance_loss, _ = self.layer(x * self.scale)
        return {"loss": output.square().mean() + 0.01 * balance_loss}


def built(turn, num_tokens, skewed):
    """Skewed tokens lean towards the first expert."""
    torch.manual_seed(0)
    layer = fastnlp_ds.nn.MoE(HIDDEN, INTERMEDIATE, num_experts=EXPERTS, top_k=TOP_K)
    torch.manual_seed(1 + turn.rank)
    x = torch.randn(num_tokens, HIDDEN) + 3 * skewed * layer.router.weight[0].detach()
    counts = layer.router(x).topk(TOP_K).indices.flatten().bincount()
    turn.value = float(counts.max() / counts.float().mean())
    return layer, x


def ours(turn, num_tokens, skewed):
    layer, x = built(turn, num_tokens, skewed)
    model = Model(layer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    train_by_turns(turn, model, optimizer, [{"x": x}] * 100, "deepspeed_stage_0")


def theirs(turn, num_tokens, skewed):
    dist.init_process_group(turn.accelerator.backend)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    same, x = built(turn, num_tokens, skewed)
    options = {"ep_size": dist.get_world_size(), "k": TOP_K, "drop_tokens": False, "top2_2nd_expert_sampling": False}
    layer = TheirMoE(HIDDEN, same.experts[0], EXPERTS, **options)
    layer.deepspeed_moe.gate.wg.load_state_dict(same.router.state_dict())
    for number, expert in enumerate(experts := layer.deepspeed_moe.experts.deepspeed_experts):
        expert.load_state_dict(same.experts[turn.rank * len(experts) + number].state_dict())
    del same
    model, x = Model(layer).to(turn.device), x.to(turn.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    while True:
        turn.tick()
        engine.backward(engine(x)["loss"])
        engine.step()


def experts_alone(turn, num_tokens, skewed):
    """The floor: a rank's experts on an even share of the rows, with no routing, exchange or optimizer."""
    layer, x = built(turn, num_tokens, skewed)
    experts = layer.experts[: EXPERTS // int(os.environ["WORLD_SIZE"])].to(turn.device)
    shares = [rows.requires_grad_() for rows in x.to(turn.device).repeat(TOP_K, 1).chunk(len(experts))]
    while True:
        turn.tick()
        torch.autograd.backward([expert(rows) for expert, rows in zip(experts, shares, strict=True)], shares)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=sized([1024, 2048, 4096], [4096, 8192]), help="a rank")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if EXPERTS % args.ranks:
        parser.error(f"--ranks must divide the {EXPERTS} experts")
    pool = Pool()
    print(hardware(args.ranks))
    print("\n| Busiest expert | Tokens | Ours, ms | Theirs, ms | Ratio | Floor | Ours, MiB | Theirs, MiB |")
    print("| --- " * 8 + "|")
    for skewed in (False, True):
        contenders = {f"{f.__name__} {n}": (f, n, skewed) for n in args.tokens for f in (ours, theirs, experts_alone)}
        results = race(pool, contenders, ranks=args.ranks, rounds=args.rounds)
        for count in args.tokens:
            own, other = results[f"ours {count}"], results[f"theirs {count}"]
            times = f"{own.median * 1000:.1f} | {other.median * 1000:.1f} | {own.versus(other)}"
            times += f" | {results[f'experts_alone {count}'].ratio(other)[0]:.2f}"
            peaks = f"{own.peak_bytes / 2**20:.0f} | {other.peak_bytes / 2**20:.0f}"
            print(f"| {own.value:.1f} x the mean | {count} | {times} | {peaks} |", flush=True)


if __name__ == "__main__":
    from benchmarks.moe import main  # the ranks find functions by their module's name

    main()
