"""A Qwen3-MoE with random weights under `expert_parallel`, beside stage 3 alone and DeepSpeed's AutoEP.

python -m benchmarks.experts [--ranks 2] [--tokens 256 1024] [--rounds 6]

All run Transformers' own forward on the same tokens, in fp32 with the fused AdamW. The rate is 0, to hold the routing.
The bytes sent are those that cross the loopback interface, so only CPU ranks have that figure.
"""

import statistics
import sys
from pathlib import Path

import fastnlp_ds  # noqa: F401  isort: skip
import deepspeed
import fastNLP
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.utils import configure_moe_param_groups
from torch.utils.data import DataLoader

from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool

WIDTH, LAYERS, EXPERTS, TOP_K, VOCABULARY = sized(512, 1024), sized(4, 8), 64, 8, 5120
ROW = 128  # tokens


def qwen():
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH * 3 // 8, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": WIDTH // 64, "num_key_value_heads": WIDTH // 128, "head_dim": 64}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(vocab_size=VOCABULARY, use_cache=False, **sizes, **heads, **routing)
    return transformers.Qwen3MoeForCausalLM(config)


def batch_of(turn, num_tokens):
    ids = torch.randint(VOCABULARY, (num_tokens // ROW, ROW), generator=torch.Generator().manual_seed(turn.rank))
    return {"input_ids": ids, "labels": ids}


class Steps:
    """Ends each step of a contender, and leaves the median of what a rank has sent in one as the turn's value."""

    def __init__(self, turn):
        self._turn, self._counts, self._before = turn, [], None

    def tick(self):
        if self._before is not None:
            self._counts.append(self._sent() - self._before)
            self._turn.value = statistics.median(self._counts) / dist.get_world_size()
        self._turn.tick()
        self._before = self._sent()

    @staticmethod
    def _sent():
        lines = Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if line.strip().startswith("lo:"))


def ours(turn, num_tokens, options):
    model, steps = qwen(), Steps(turn)
    rows = [{"input_ids": ids, "labels": ids} for ids in batch_of(turn, num_tokens)["input_ids"]]
    fastNLP.Trainer(
        model,
        DataLoader(rows * 200, len(rows)),
        torch.optim.AdamW(model.parameters(), lr=0),
        driver="torch",
        deepspeed_kwargs=options,
        n_epochs=1,
        use_dist_sampler=False,
        progress_bar=None,
        callbacks=[type("Tick", (fastNLP.Callback,), {"on_train_batch_end": lambda *_: steps.tick()})()],
    ).run()


def autoep(turn, num_tokens, stage):
    dist.init_process_group(turn.accelerator.backend)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": {"stage": stage}}
    config["zero_optimization"]["reduce_bucket_size"] = turn.accelerator.max_bucket_numel
    config["expert_parallel"] = {"enabled": True, "autoep_size": dist.get_world_size(), "preset_model": "qwen3_moe"}

    def adamw(parameters):
        return torch.optim.AdamW(configure_moe_param_groups(list(parameters)), lr=0, fused=True)

    engine, *_ = deepspeed.initialize(model=qwen(), optimizer=adamw, config=config)
    batch, steps = {name: ids.to(turn.device) for name, ids in batch_of(turn, num_tokens).items()}, Steps(turn)
    while True:
        steps.tick()
        engine.backward(engine(**batch).loss)
        engine.step()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=sized([256, 1024], [2048, 8192]), help="a rank")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    with torch.device("meta"):
        counts = {name: parameter.numel() for name, parameter in qwen().named_parameters()}
    share = sum(count for name, count in counts.items() if ".experts." in name) / sum(counts.values())
    print(f"{hardware(args.ranks)}. {sum(counts.values()):,} parameters, {share:.0%} of them in experts.\n")
    print("| Tokens a rank | | Step, s | Of stage 3's | Of AutoEP's | Peak, MiB | Sent, MiB |\n" + "| --- " * 7 + "|")
    spread = {"expert_parallel": args.ranks}
    for count in args.tokens:
        contenders = {
            "stage 3": (ours, count, {"strategy": "deepspeed_stage_3"}),
            "stage 2, `expert_parallel`": (ours, count, {"strategy": "deepspeed_stage_2"} | spread),
            "stage 3, `expert_parallel`": (ours, count, {"strategy": "deepspeed_stage_3"} | spread),
            "AutoEP, stage 2": (autoep, count, 2),
        }
        results = race(Pool(), contenders, ranks=args.ranks, rounds=args.rounds)
        for name, result in results.items():
            ratios = " | ".join(result.versus(results[other]) for other in ("stage 3", "AutoEP, stage 2"))
            sizes = f"{result.peak_bytes / 2**20:,.0f} | {result.value / 2**20:,.0f}"
            print(f"| {count:,} | {name} | {result.median:.2f} | {ratios} | {sizes} |", flush=True)


if __name__ == "__main__":
    from benchmarks.experts import main as importable_main  # the ranks import their functions by name

    importable_main()
