"""Autograd in the user's code: graphs that start at whole tensors, `loss.backward()` and `torch.autograd.grad`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds.tensors import nodes_behind
from fastnlp_ds.training.full_tensors.sources import runtime_of
from fastnlp_ds.training.optimizers import outside_loss
from fastnlp_ds.zero import parameters
from fastnlp_ds.zero.layout import layout_of

if TYPE_CHECKING:
    from fastnlp_ds.training.full_tensors.user_code import Access

FUNCTIONS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def attached(parameter: Any, values: torch.Tensor) -> torch.Tensor:
    """`values`, whose gradient goes to the parameter, however little of that this rank holds."""
    with parameters.with_shape(parameter):
        result: torch.Tensor = _ToParameter.apply(parameter, [values.data])  # type: ignore[no-untyped-call]
    return result


class _ToParameter(torch.autograd.Function):
    """Gives a weight's whole values, and leads their gradient back to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: nn.Parameter, values: list[torch.Tensor]) -> torch.Tensor:
        ctx.parameter = parameter
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        layout = layout_of(ctx.parameter)
        if layout.is_exchanged:
            raise RuntimeError(
                "The loss uses the weights of a ShardedEmbedding or of spread experts outside their layer, as a "
                "penalty on model.parameters() does. Leave them out, or use the optimizer's weight_decay."
            )
        parameters.give_shape(ctx.parameter)
        if layout.is_common:
            return gradient, None
        return layout.own(gradient) * layout.peers.size, None  # each peer has all of it, and ZeRO's mean counts them


def run(access: "Access", func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of FUNCTIONS. A backward pass into an engine's parameters is that of the driver."""
    roots = [args[0]] if isinstance(args[0], torch.Tensor) else list(args[0])
    runtimes = _reached_by(roots)
    given = [kwargs.get(name) for name in ("gradient", "grad_tensors", "inputs")]
    is_plain = len(roots) == 1 and not kwargs.get("create_graph") and all(x is None or x == () for x in given)
    if not runtimes:
        candidates = access.runtimes if is_plain and func is not torch.autograd.grad else []
        runtime = next((runtime for runtime in candidates if outside_loss.is_of_a_batch(runtime, roots[0])), None)
        if runtime is None or not access.all_go_backward():
            return func(*args, **kwargs)
        return outside_loss.backward(runtime, roots[0], retain_graph=bool(kwargs.get("retain_graph")))
    if func is torch.autograd.grad:
        is_collective = not all(runtime.runs_alone for runtime in runtimes)
        with access.paused("torch.autograd.grad" if is_collective else None), ExitStack() as stack:
            for runtime in runtimes:
                stack.enter_context(runtime.zero.differentiating())
            return func(*args, **kwargs)
    if len(runtimes) > 1 or not is_plain:
        raise RuntimeError(
            "Under DeepSpeed, backward() takes one loss of one Trainer's model, and no argument but retain_graph. Sum "
            "what you would pass into one loss, or use torch.autograd.grad."
        )
    if runtimes[0].step is None:
        raise RuntimeError("This loss reaches a model that no Trainer trains. Run that model under torch.no_grad().")
    runtimes[0].step.backward(roots[0], retain_graph=bool(kwargs.get("retain_graph")))
    return None


def _reached_by(roots: list[torch.Tensor]) -> list[Any]:
    """The runtimes whose parameters would get a gradient."""
    nodes = nodes_behind(root for root in roots if isinstance(root, torch.Tensor))
    weights = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
    return list(dict.fromkeys(filter(None, map(runtime_of, weights))))
