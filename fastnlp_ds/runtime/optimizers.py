"""The user's optimizer: checked for what ZeRO can compute, and made as fast as torch can make it."""

import copy
import inspect
import re
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import nn, optim

from .. import messages
from ..data import randomness

_ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_DEEPSPEED_ELEMENTWISE = re.compile(r"(Fused|DeepSpeedCPU)(Adam|Lion|Adagrad)")
_SHAPED = re.compile(r"adafactor|muon|lamb(?!da)|lars|shampoo|soap|novograd|galore", re.IGNORECASE)


def check(optimizer: optim.Optimizer, model: nn.Module, stage: int) -> None:
    name = type(optimizer).__name__
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise ValueError(f"DeepSpeed cannot run {name}, which needs a closure or sparse gradients. Use Adam or SGD.")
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
            f"parameters, and make anything else that trains (a loss with weights, say) a submodule of the model."
        )
    if len(set(held)) != len(held):
        raise ValueError("The optimizer holds a parameter twice, which steps it twice. List a tied weight once.")
    if not any(parameter.requires_grad for parameter in held):
        raise ValueError("Every parameter of the optimizer is frozen. Set requires_grad=True on those to train.")
    check_elementwise(optimizer, stage)


def _renormalises(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


def check_elementwise(optimizer: optim.Optimizer, stage: int) -> None:
    if stage > 0 and not _is_elementwise(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} is not elementwise: its update depends on a parameter's shape or norm, and "
            f"ZeRO stage {stage} gives it flat slices. Use strategy 'deepspeed_stage_0', or an optimizer such as AdamW."
        )


def _is_elementwise(optimizer: optim.Optimizer) -> bool:
    name = type(optimizer).__name__
    if type(optimizer) in _ELEMENTWISE or _DEEPSPEED_ELEMENTWISE.fullmatch(name):
        return True
    if _SHAPED.search(name):
        return False
    try:
        with randomness.seeded(0):
            return _agrees_on_slices(optimizer)
    except Exception as error:
        messages.warn(
            f"{name} could not be tried on flat slices ({type(error).__name__}: {error}). ZeRO is only right for an "
            f"elementwise optimizer: if its update uses shapes or norms, use strategy 'deepspeed_stage_0'."
        )
        return True


def _agrees_on_slices(optimizer: optim.Optimizer) -> bool:
    """Step small tensors whole, and again as two ranks would: as flat halves, one group at a time."""
    trial = [settings(group) | {"lr": 0.01} for group in optimizer.param_groups]
    shape = (160, 130)  # some optimizers only factor their state from 128 rows up
    whole = [nn.Parameter(torch.randn(shape) * torch.linspace(0.1, 2, shape[0])[:, None]) for _ in trial]
    halves = [[nn.Parameter(p.detach().flatten().chunk(2)[rank].clone()) for p in whole] for rank in range(2)]
    first = [p.detach().clone() for p in whole]
    plain, *ranks = (clone(optimizer, trial, parameters) for parameters in (whole, *halves))
    for _ in range(8):
        for parameter in whole:
            parameter.grad = torch.randn(shape) * torch.linspace(2, 0.1, shape[0])[:, None] + 0.3
        for rank, sliced in enumerate(ranks):
            groups = sliced.param_groups
            for group, half, parameter in zip(groups, halves[rank], whole, strict=True):
                assert parameter.grad is not None
                half.grad = parameter.grad.flatten().chunk(2)[rank].clone()
                sliced.param_groups = [group]
                sliced.step()
            sliced.param_groups = groups
        plain.step()
    for p, a, b, start in zip(whole, *halves, first, strict=True):
        pairs = [(torch.cat([a, b]).view(shape) - start, p - start)]
        for key, value in plain.state[p].items():  # under a long warm-up of its own, only the state has moved
            if isinstance(value, torch.Tensor) and value.shape == shape and value.is_floating_point():
                pairs.append((torch.cat([ranks[0].state[a][key], ranks[1].state[b][key]]).view(shape), value))
        if not all(torch.allclose(sliced, expected, rtol=1e-3, atol=2e-6) for sliced, expected in pairs):
            return False
    return True


def num_states(optimizer: optim.Optimizer) -> int:
    """How many tensors of a parameter's size it keeps."""
    trial = nn.Parameter(torch.ones(8, 8))
    trial.grad = torch.ones_like(trial)
    try:
        other = clone(optimizer, [settings(optimizer.param_groups[0])], [trial])
        with randomness.seeded(0):
            other.step()
    except Exception:
        return 2
    return sum(torch.is_tensor(value) and value.numel() == trial.numel() for value in other.state[trial].values())


def settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def clone(optimizer: optim.Optimizer, options: list[dict[str, Any]], held: list[nn.Parameter]) -> optim.Optimizer:
    """One of the same kind, without state or hooks, and with a group for each parameter."""
    other = view(optimizer, [copy.deepcopy(own) | {"params": [p]} for own, p in zip(options, held, strict=True)])
    other.state = defaultdict(dict)
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        setattr(other, name, OrderedDict())
    if any(isinstance(value, optim.Optimizer) for value in vars(other).values()):
        raise TypeError("it wraps another optimizer")
    return other


def view(optimizer: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
    """The same optimizer, sharing its state and hooks, over another list of groups."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups)
    vars(other).pop("step", None)  # a scheduler's wrapper, which is bound to the original
    return other


def fuse(optimizer: optim.Optimizer, device: torch.device | str) -> None:
    """Switch on torch's fused implementation, where it has one for `device` and the user chose none."""
    kind, groups = type(optimizer), optimizer.param_groups
    if kind not in _ELEMENTWISE or "fused" not in inspect.signature(kind).parameters:
        return
    if any(g.get("fused") is not None or g.get("foreach") is not None or g.get("differentiable") for g in groups):
        return
    if not all(p.is_contiguous() and p.is_floating_point() for group in groups for p in group["params"]):
        return
    trial = nn.Parameter(torch.zeros(2, device=device))
    trial.grad = torch.zeros_like(trial)
    try:
        kind([trial], fused=True).step()  # type: ignore[call-arg]
    except (RuntimeError, NotImplementedError):
        return
    for group in (optimizer.defaults, *groups):
        group["fused"] = True
