"""The user's optimizers: seen as one, checked against the model, and made as fast as torch can make them."""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn, optim

from fastnlp_ds import messages
from fastnlp_ds.config.memory import OptimizerSize
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.devices.kernels import has_kernel
from fastnlp_ds.tensors import moved
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.optimizer.traits import ELEMENTWISE, Needs, needs_of, num_states

FUSED_BY_US = "ds_is_fused"  # an attribute of an optimizer


class Optimizers:
    """The optimizers of one Trainer, which hold different parameters."""

    def __init__(self, members: Iterable[optim.Optimizer]) -> None:
        members = list(members)
        if len(set(members)) < len(members):
            raise ValueError("`optimizers` lists an optimizer twice, which steps it twice. List each once.")
        self.needs: MutableMapping[optim.Optimizer, Needs] = {optimizer: needs_of(optimizer) for optimizer in members}
        self.name = "+".join(type(optimizer).__name__ for optimizer in self)

    def __iter__(self) -> Iterator[optim.Optimizer]:
        return iter(self.needs)

    def hold_weakly(self) -> None:
        """From now on, list only those that the user keeps."""
        self.needs = weakref.WeakKeyDictionary(self.needs)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all, in order."""
        return [group for optimizer in self for group in optimizer.param_groups]

    def by_parameter(self) -> dict[nn.Parameter, optim.Optimizer]:
        """Each parameter with the optimizer that holds it now."""
        return {p: optimizer for optimizer in self for group in optimizer.param_groups for p in group["params"]}

    def numbers(self) -> list[dict[str, Any]]:
        """For each optimizer, the counts and rates that a class of the user's keeps as its own attributes."""
        own = [{} if needs is Needs.ELEMENTS else vars(optimizer) for optimizer, needs in self.needs.items()]
        return [{key: value for key, value in each.items() if type(value) in (int, float)} for each in own]

    def size(self) -> OptimizerSize:
        """What they cost in memory, as means over the trained elements."""
        numels = dict.fromkeys(self, 0)
        for parameter, optimizer in self.by_parameter().items():
            numels[optimizer] += shape_of(parameter).numel() * parameter.requires_grad
        shares = {optimizer: numel / max(sum(numels.values()), 1) for optimizer, numel in numels.items()}
        whole, together = (
            sum(share for optimizer, share in shares.items() if self.needs[optimizer] is needs)
            for needs in (Needs.WHOLE_TENSORS, Needs.ALL_PARAMETERS)
        )
        return OptimizerSize(sum(share * num_states(optimizer) for optimizer, share in shares.items()), whole, together)


def check(optimizers: Optimizers, model: nn.Module) -> None:
    """Raise unless an engine can train the model with these optimizers."""
    held = [parameter for group in optimizers.param_groups for parameter in group["params"]]
    if any(isinstance(optimizer, optim.SparseAdam) for optimizer in optimizers):
        raise ValueError("DeepSpeed cannot run SparseAdam, which needs sparse gradients. Use Adam or SGD.")
    if sparse := [path for path, module in model.named_modules() if getattr(module, "sparse", None) is True]:
        raise ValueError(f"ZeRO needs dense gradients. Build {messages.some(sparse)} with sparse=False.")
    if capped := [path for path, module in model.named_modules() if _renormalises(module)]:
        raise ValueError(
            f"With max_norm, each rank would change the rows of {messages.some(capped)} that its own batch reads, and "
            f"the ranks would drift apart. Remove max_norm, and normalise the layer's output instead."
        )
    if strangers := set(held) - set(model.parameters()):
        raise ValueError(
            f"The optimizer holds {len(strangers)} parameter(s) that are not in the model. Build it from this model's "
            f"parameters. Make anything else that trains (a loss with weights, say) a submodule of the model, or step "
            f"its optimizer in a callback. "
            f"If you have replaced a layer, take its old parameters out."
        )
    if len(set(held)) != len(held):
        raise ValueError("The optimizers hold a parameter twice, which steps it twice. List each, tied or not, once.")
    if not any(parameter.requires_grad for parameter in held):
        raise ValueError("Every parameter of the optimizer is frozen. Set requires_grad=True on those to train.")


def _renormalises(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


def fuse(optimizer: optim.Optimizer, device: torch.device | str) -> None:
    """Switch on torch's fused implementation, where it has one for `device` and the user chose none."""
    kind = type(optimizer)
    groups = optimizer.param_groups
    if kind not in ELEMENTWISE or "fused" not in inspect.signature(kind).parameters:
        return
    if any(g.get("fused") is not None or g.get("foreach") is not None or g.get("differentiable") for g in groups):
        return
    if kind is optim.SGD and any(group["momentum"] for group in groups):
        return  # its kernel fails on a parameter whose first gradient comes later than the others'
    if not all(p.is_contiguous() and p.is_floating_point() for group in groups for p in group["params"]):
        return
    if not all(has_fused_kernel(optimizer, group, torch.device(device)) for group in groups):
        return
    for group in (optimizer.defaults, *groups):
        group["fused"] = True
    vars(optimizer)[FUSED_BY_US] = True


def has_fused_kernel(optimizer: optim.Optimizer, group: Mapping[str, Any], device: torch.device) -> bool:
    """Whether the device itself can take a fused step for this group. An NPU would take it on the CPU instead."""
    name = "adamw" if group.get("decoupled_weight_decay") else type(optimizer).__name__.lower()
    overload = ".tensor_lr" if torch.is_tensor(group["lr"]) else ""
    return has_kernel(f"_fused_{name}_{overload}", device)


def move_state(optimizer: optim.Optimizer) -> None:
    """Put each parameter's state on its device. A step count stays on the CPU, unless a fused kernel reads it."""
    for group in optimizer.param_groups:
        on_device = group.get("fused") or group.get("capturable")
        for parameter in (parameter for parameter in group["params"] if parameter in optimizer.state):
            state = optimizer.state[parameter]
            state.update(
                {k: moved(v, CPU if k == "step" and not on_device else parameter.device) for k, v in state.items()}
            )
