"""The reference: a script without `deepspeed_kwargs`, run by fastNLP's own driver in one process."""

from fastNLP import Callback, TorchSingleDriver, Trainer
from torch import nn
from torch.utils.data import DataLoader


class Recorded:
    """Gives each epoch the next of the batches that the ranks saw."""

    def __init__(self, batches, n_epochs):
        self._batches, self._count = iter(batches), len(batches) // n_epochs
        self.batch_size, self.sampler, self.drop_last = len(batches[0]), None, False  # which fastNLP reads

    def __len__(self):
        return self._count

    def __iter__(self):
        return (next(self._batches) for _ in range(self._count))


def run(model, optimizers, loader, callbacks, *, set_grad_to_none=None, trainer_class=Trainer, **arguments):
    """The driver is named, since a process that is a rank would otherwise get DDP."""
    driver = TorchSingleDriver(model, None, torch_kwargs={"set_grad_to_none": set_grad_to_none})
    quiet = {"progress_bar": None, "use_dist_sampler": False, "device": None}
    trainer_class(model, loader, optimizers, driver=driver, callbacks=callbacks, **quiet, **arguments).run()


class _MeanLoss(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def train_step(self, batches):
        return {"loss": sum(self.loss(self.model, batch) for batch in batches) / len(batches)}


class _Hooks(Callback):
    def __init__(self, before, after):
        self.before, self.after = before, after

    def on_before_optimizers_step(self, trainer, optimizers):
        self.before(trainer.global_forward_batches + 1)

    def on_after_optimizers_step(self, trainer, optimizers):
        self.after()


def run_by_parts(model, optimizers, steps, loss, before_step, after_step, **arguments):
    """Each step is a list of batches that `loss` sees one by one, as whatever mixes a batch's samples must."""
    loader = DataLoader(steps, collate_fn=lambda alone: {"batches": alone[0]})
    run(_MeanLoss(model, loss), optimizers, loader, [_Hooks(before_step, after_step)], n_epochs=1, **arguments)
