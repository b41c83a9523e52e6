"""Callbacks as users write them for plain PyTorch. What one reads, it appends to its `log`."""

import copy
import io

import torch
from fastNLP import Callback, TorchGradClipCallback
from torch.nn.utils import clip_grad_norm_, clip_grad_value_


class Logging(Callback):
    def __init__(self):
        self.log = []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def again(self, trainer):
        return trainer.train_step(self.batch)["loss"] / trainer.accumulation_steps


def is_first(trainer):
    return getattr(trainer.driver, "global_rank", 0) == 0


class Fgm(Logging):
    def on_after_backward(self, trainer):
        weight = trainer.model.embedding.weight
        if weight.grad is not None and weight.grad.any():
            kept = weight.data.clone()
            weight.data.add_(0.5 * weight.grad / weight.grad.norm())
            trainer.driver.backward(self.again(trainer))
            weight.data = kept


class Pgd(Logging):
    """It also calls `loss.backward()` and `zero_grad()`, and assigns gradients."""

    def on_after_backward(self, trainer):
        model, weight = trainer.model, trainer.model.embedding.weight
        if not weight.requires_grad or weight.grad is None or not weight.grad.any():
            return
        gradients = {p: p.grad.clone() for p in model.parameters() if p.grad is not None}
        kept = weight.data.clone()
        for is_last in (False, False, True):
            weight.data.add_(0.3 * weight.grad / torch.norm(weight.grad))
            change = weight.data - kept
            weight.data = kept + change * min(1, 0.5 / change.norm())
            model.zero_grad()
            for parameter, gradient in gradients.items() if is_last else ():
                parameter.grad = gradient
            self.again(trainer).backward()
        weight.data = kept


class Sam(Logging):
    def on_before_optimizers_step(self, trainer, optimizers):
        parameters = [p for p in trainer.model.parameters() if p.grad is not None]
        with torch.no_grad():
            norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
            changes = [0.05 * p.grad / norm for p in parameters]
            torch._foreach_add_(parameters, changes)
        trainer.driver.zero_grad()
        trainer.driver.backward(self.again(trainer))
        with torch.no_grad():
            for parameter, change in zip(parameters, changes, strict=True):
                parameter -= change


class Norms(Logging):
    """It reads at every moment of a step, on rank 0 alone."""

    def read(self, trainer, *_):
        for parameter in trainer.model.parameters() if is_first(trainer) else ():
            self.log += [parameter.norm().item(), -1.0 if parameter.grad is None else parameter.grad.norm().item()]

    def on_before_backward(self, trainer, outputs):
        self.read(trainer)

    def on_after_backward(self, trainer):
        self.read(trainer)

    def on_after_optimizers_step(self, trainer, optimizers):
        self.read(trainer)

    def on_train_batch_end(self, trainer):
        self.read(trainer)


class Clip(Logging):
    def on_before_optimizers_step(self, trainer, optimizers):
        model = trainer.model
        self.log.append(clip_grad_norm_(model.parameters(), 0.9).item())
        self.log.append(clip_grad_norm_(model.hidden.parameters(), 0.1, norm_type="inf").item())
        self.log.append(torch.nn.utils.clip_grad_norm_(model.head.weight, max_norm=0.3).item())
        clip_grad_value_(model.parameters(), 0.08)
        if model.hidden.bias.grad is not None:
            model.hidden.bias.grad.data = model.hidden.bias.grad.data.flip(0)
        model.norm.bias.grad = None


class Average(Logging):
    """The usual moving average. It is swapped in without a copy at the end of each epoch, and stays in the end."""

    def on_train_begin(self, trainer):
        self.shadow = {name: p.data.clone() for name, p in trainer.model.named_parameters()}

    def on_after_optimizers_step(self, trainer, optimizers):
        for name, parameter in trainer.model.named_parameters():
            self.shadow[name] = 0.7 * self.shadow[name] + 0.3 * parameter.data

    def on_train_epoch_end(self, trainer):
        backup = {}
        for name, parameter in trainer.model.named_parameters():
            backup[name], parameter.data = parameter.data, self.shadow[name]
        with torch.no_grad():
            device = next(trainer.model.parameters()).device
            words, x = torch.arange(8, device=device).view(2, 4), torch.ones(2, 5, device=device)
            self.log += trainer.model(words, x).flatten().tolist()
        for name, parameter in trainer.model.named_parameters():
            parameter.data = backup[name]

    def on_train_end(self, trainer):
        trainer.model.load_state_dict(self.shadow)


class Aliases(Logging):
    """It takes `state_dict()` once, and reads and edits through those tensors from then on."""

    def on_train_begin(self, trainer):
        self.state = trainer.model.state_dict()

    def on_train_batch_end(self, trainer):
        self.log.append(self.state["hidden.weight"].sum().item())
        self.state["head.weight"].mul_(0.95)
        self.state["hidden.bias"].data.neg_()


class Clamp(Logging):
    def on_after_optimizers_step(self, trainer, optimizers):
        for parameter in trainer.model.parameters():
            parameter.data.clamp_(-0.8, 0.8)


class Penalty(Logging):
    def on_before_backward(self, trainer, outputs):
        outputs["loss"] = outputs["loss"] + 0.01 * sum(p.pow(2).sum() for p in trainer.model.parameters())


class Copies(Logging):
    """Rank 0 alone pickles and copies the model, and runs what it gets."""

    def on_train_epoch_end(self, trainer):
        if is_first(trainer):
            file = io.BytesIO()
            torch.save(trainer.model, file)
            for model in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(trainer.model)):
                assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}
                self.log += model.cpu()(torch.arange(8).view(2, 4), torch.ones(2, 5)).flatten().tolist()
            self.log += trainer.model.head.state_dict()["bias"].tolist()


ALL = (Fgm, Pgd, Sam, Norms, Clip, Average, Aliases, Clamp, Penalty, Copies)


def clip_twice(optimizer):
    return [TorchGradClipCallback(0.8), TorchGradClipCallback(0.05, "value")]


def plain_clip_twice(model, *_):
    clip_grad_norm_(model.parameters(), 0.8)
    clip_grad_value_(model.parameters(), 0.05)


class Overflow(Callback):
    def on_before_backward(self, trainer, outputs):
        if trainer.global_forward_batches == 2 and trainer.driver.global_rank == 1:
            outputs["loss"] = outputs["loss"] * 1e4
