"""One model and one stream of batches, trained in each of the ways that the step benchmark compares."""

import itertools
import sys

import fastnlp_ds  # isort: skip
import deepspeed
import torch
import torch.distributed as dist
from fastNLP import Callback, Trainer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.turns import sized
from fastnlp_ds.config.memory import measure
from fastnlp_ds.config.options import Options
from fastnlp_ds.config.resolve import Hardware, Run, resolve

VOCABULARY, TOKENS = 30_522, sized(32, 128)
SIZES = {  # layers, width, samples a rank
    "10M": (4, 256, sized(16, 64)),
    "100M": (11, 768, sized(4, 16)),
    "400M": (29, 1024, sized(1, 8)),
    "1B": (19, 2048, sized(1, 4)),
}


class Encoder(nn.Module):
    def __init__(self, size):
        super().__init__()
        layers, width, _ = SIZES[size]
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(layers)
        )
        self.head = nn.Linear(width, 2)

    def forward(self, ids, target):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return {"loss": nn.functional.cross_entropy(self.head(hidden.mean(1)), target)}


def loader(size, count=4096):
    samples = [{"ids": ids, "target": ids[0] % 2} for ids in torch.randint(VOCABULARY, (count, TOKENS))]
    return DataLoader(samples, SIZES[size][2], shuffle=True)


def adamw(model, **arguments):
    return torch.optim.AdamW(model.parameters(), lr=1e-5, **arguments)


def _loop(turn, size, step):
    for batch in itertools.chain.from_iterable(itertools.repeat(loader(size))):
        turn.tick()
        step({key: value.to(turn.device) for key, value in batch.items()})


def _plain(turn, size, model, optimizer):
    def step(batch):
        model(**batch)["loss"].backward()
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()

    _loop(turn, size, step)


def forward_and_backward(turn, size):
    _plain(turn, size, Encoder(size).to(turn.device), None)


def ddp(turn, size, fused):
    dist.init_process_group(turn.accelerator.backend)
    model = nn.parallel.DistributedDataParallel(Encoder(size).to(turn.device))
    _plain(turn, size, model, adamw(model, fused=fused))


def fsdp2(turn, size):
    dist.init_process_group(turn.accelerator.backend)
    model, mesh = Encoder(size).to(turn.device), init_device_mesh(turn.device.type, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    _plain(turn, size, model, adamw(model, fused=True))


def bare(turn, size, stage, our_config):
    """With DeepSpeed's defaults, or with the config and the fused optimizer that the Trainer would give it."""
    dist.init_process_group(turn.accelerator.backend)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    model = Encoder(size)
    optimizer = adamw(model, fused=our_config or None)
    config = {"train_micro_batch_size_per_gpu": SIZES[size][2], "zero_optimization": {"stage": stage}}
    config["gradient_clipping"] = 0.0  # its default of 1.0 would be more work than the others do
    if our_config:
        run = Run(optimizer=optimizer, batch_size=SIZES[size][2])
        hardware = Hardware(world_size=dist.get_world_size(), accelerator=turn.accelerator)
        config, _ = resolve(Options(strategy=f"deepspeed_stage_{stage}"), run, measure(model), hardware)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch):
        engine.backward(engine(**batch)["loss"])
        engine.step()

    _loop(turn, size, step)


class Tick(Callback):
    def __init__(self, turn):
        self.turn = turn

    def on_train_batch_begin(self, trainer, batch, indices):
        self.turn.tick()


def ours(turn, size, strategy):
    model = Encoder(size)
    trainer = Trainer(
        model,
        loader(size),
        adamw(model),
        driver="torch",
        deepspeed_kwargs={"strategy": strategy},
        n_epochs=10**6,
        callbacks=[Tick(turn)],
        progress_bar=None,
    )
    chosen = trainer.driver.strategy
    turn.value = chosen, fastnlp_ds.estimate_memory(model, devices=trainer.driver.world_size)[chosen].device_bytes
    trainer.run()


def train_by_turns(turn, model, optimizer, batches, strategy):
    """`batches` are this rank's own."""
    Trainer(
        model,
        DataLoader(batches, collate_fn=lambda alone: alone[0]),
        optimizer,
        driver="torch",
        deepspeed_kwargs={"strategy": strategy},
        n_epochs=10**6,
        callbacks=[Tick(turn)],
        use_dist_sampler=False,
        progress_bar=None,
    ).run()
