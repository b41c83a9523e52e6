"""What an exact loss costs: by weights beside a stated `loss_weight`, and by rows beside a gather by hand under DDP.

python -m benchmarks.losses [--ranks 2] [--size 10M] [--rounds 30]
"""

import itertools

import fastnlp_ds  # noqa: F401  # isort: skip
import torch
import torch.distributed as dist
from fastNLP import Trainer
from torch import nn
from torch.distributed.nn import all_gather
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks import contenders
from benchmarks.contenders import SIZES, TOKENS, VOCABULARY, Tick, adamw
from benchmarks.turns import hardware, parser_for, race
from tests.support.pool import Pool


class Backbone(contenders.Encoder):
    def forward(self, ids):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


class Tagger(nn.Module):
    """Its `terms` are a mean over the samples, a mean over the tokens that have a tag, or both."""

    def __init__(self, size, *, terms, stated):
        super().__init__()
        self.backbone, self.terms, self.stated = Backbone(size), terms, stated

    def train_step(self, ids):
        scores, tags = self.backbone.head(self.backbone(ids)), (ids % 2).masked_fill(ids % 3 == 0, -100)
        loss, count = 0, len(ids)
        if "samples" in self.terms:
            loss = loss + functional.cross_entropy(scores.mean(1), ids[:, 0] % 2)
        if "tokens" in self.terms:
            loss, count = loss + functional.cross_entropy(scores.flatten(0, 1), tags.flatten()), (tags >= 0).sum()
        return {"loss": loss, "loss_weight": count} if self.stated else {"loss": loss}


class DualEncoder(nn.Module):
    def __init__(self, size, gather=lambda own: own):
        super().__init__()
        self.backbone, self.gather = Backbone(size), gather
        del self.backbone.head

    def forward(self, ids):
        queries, passages = (self.gather(self.backbone(half).mean(1)) for half in ids.chunk(2, 1))
        scores = functional.normalize(queries) @ functional.normalize(passages).T / 0.05
        return {"loss": functional.cross_entropy(scores, torch.arange(len(scores), device=ids.device))}


def loader(size):
    return DataLoader([{"ids": ids} for ids in torch.randint(VOCABULARY, (4096, TOKENS))], SIZES[size][2], shuffle=True)


def ours(turn, size, kind, settings):
    torch.manual_seed(0)
    model = kind(size, **settings)
    arguments = {"n_epochs": 10**6, "callbacks": [Tick(turn)], "progress_bar": None}
    options = {"strategy": "deepspeed_stage_1"}
    Trainer(model, loader(size), adamw(model), driver="torch", deepspeed_kwargs=options, **arguments).run()


def by_hand(turn, size):
    dist.init_process_group(turn.accelerator.backend)
    model = DualEncoder(size, lambda own: torch.cat(all_gather(own)))
    model = nn.parallel.DistributedDataParallel(model.to(turn.device))
    optimizer = adamw(model, fused=True)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader(size))):
        turn.tick()
        model(batch["ids"].to(turn.device))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--size", choices=SIZES, default="10M")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    size, pool = arguments.size, Pool()
    heats = {
        f"{terms}, by weights": [(ours, size, Tagger, {"terms": terms, "stated": stated}) for stated in (False, True)]
        for terms in ("samples", "tokens", "samples and tokens")
    }
    heats["dual encoder, by rows"] = [(ours, size, DualEncoder, {}), (by_hand, size)]
    print(hardware(arguments.ranks), "\n\n| Loss | Step, ms | Its peer's | Ratio |\n| --- | --- | --- | --- |")
    for name, (own, peer) in heats.items():
        results = race(
            pool, {"ours": own, "peer": peer}, ranks=arguments.ranks, rounds=arguments.rounds, steps_per_turn=5
        )
        own, peer = results["ours"], results["peer"]
        print(f"| {name} | {1000 * own.median:.0f} | {1000 * peer.median:.0f} | {own.versus(peer, 3)} |", flush=True)


if __name__ == "__main__":
    main()
