"""What the user's callbacks add to a step: one that touches nothing, clipping, FGM and a moving average.

python -m benchmarks.callbacks [--ranks 2] [--size 10M] [--stages 2 3] [--precision fp32] [--rounds 10]
"""

import torch
from fastNLP import Callback, Trainer

from benchmarks import contenders
from benchmarks.turns import hardware, parser_for, race, sized
from tests.support.pool import Pool


class Idle(Callback):
    """It has the events that cost most: each follows something that the driver does."""

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_before_backward(self, trainer, outputs):
        self.outputs = outputs

    def on_after_backward(self, trainer):
        self.outputs = None

    def on_after_optimizers_step(self, trainer, optimizers):
        self.batch = None


class Clipping(Callback):
    def on_before_optimizers_step(self, trainer, optimizers):
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1e-3)


class SecondPass(Callback):
    """FGM without its reads and edits."""

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        trainer.driver.backward(trainer.train_step(self.batch)["loss"])


class Fgm(SecondPass):
    def on_after_backward(self, trainer):
        weight = trainer.model.embedding.weight
        kept = weight.data.clone()
        weight.data.add_(0.5 * weight.grad / weight.grad.norm())
        super().on_after_backward(trainer)
        weight.data = kept


class MovingAverage(Callback):
    def on_train_begin(self, trainer):
        self.shadows = [parameter.data.clone() for parameter in trainer.model.parameters()]

    def on_train_batch_end(self, trainer):
        for shadow, parameter in zip(self.shadows, trainer.model.parameters(), strict=True):
            shadow.lerp_(parameter.data, 0.001)


KINDS = {"none": None, "touches nothing": Idle, "clip_grad_norm_": Clipping, "a second pass": SecondPass}
KINDS |= {"FGM on the embedding": Fgm, "a moving average": MovingAverage}


def train(turn, size, options, name):
    model = contenders.Encoder(size)
    trainer = Trainer(
        model,
        contenders.loader(size),
        contenders.adamw(model),
        driver="torch",
        deepspeed_kwargs=options,
        n_epochs=10**6,
        callbacks=[KINDS[name]()] if KINDS[name] else [],
        progress_bar=None,
    )
    trainer.check_batch_step_fn = turn.tick  # fastNLP calls it after each batch, and it is no callback
    trainer.run()


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--size", choices=contenders.SIZES, default=sized("10M", "400M"))
    parser.add_argument("--stages", type=int, nargs="+", choices=range(4), default=[2, 3])
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--rounds", type=int, default=10)
    args, pool = parser.parse_args(), Pool()
    print(hardware(args.ranks))
    for stage in args.stages:
        options = {"strategy": f"deepspeed_stage_{stage}", "precision": args.precision}
        heat = {name: (train, args.size, options, name) for name in KINDS}
        results = race(pool, heat, ranks=args.ranks, rounds=args.rounds)
        for name, result in results.items():
            time = f"{result.median * 1000:.0f} ms, {result.versus(results['none'], 3)} of none"
            print(f"stage {stage}, {name}: {time}, peak {result.peak_bytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    from benchmarks.callbacks import main  # the ranks find functions by their module's name

    main()
