"""The loss that balances the routers of Transformers' models, computed from sums that add up over batches.

It is the number of experts times the dot product of two means over all tokens and layers: how often each expert was
chosen, and its probability. So a batch adds two short vectors and a count, and no token need be gathered.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf.models import base_of, is_transformers
from fastnlp_ds.hf.trial import attempt
from fastnlp_ds.tensors import raw

_FUNCTION = "load_balancing_loss_func"

Pool = Callable[[torch.Tensor], torch.Tensor]
"""Takes a batch's `statistics`, and stacks those of all the batches that share the loss."""

_pools: dict[nn.Module, Pool] = {}
_replaced: set[int] = set()  # the ids of the namespaces in which the function is ours now


def routed_models(root: nn.Module) -> list[Any]:
    """The models within `root` that compute that loss when they are asked for their routers' logits."""
    return list(filter(is_routed, root.modules()))


def is_routed(model: Any) -> bool:
    """Whether it is such a model."""
    return is_transformers(model) and _namespace_of(model.__class__) is not None


def is_asked_for(model: Any) -> bool:
    """Whether its config asks for them."""
    return any(getattr(each, "output_router_logits", False) for each in (model.config, model.config.get_text_config()))


@functools.cache
def _namespace_of(kind: type) -> dict[str, Any] | None:
    """Where a model's forward finds the function, if that is the usual one."""
    for forward in (inspect.unwrap(vars(each)["forward"]) for each in kind.__mro__ if "forward" in vars(each)):
        if inspect.isfunction(forward) and _FUNCTION in forward.__code__.co_names:
            return forward.__globals__ if _is_usual(forward.__globals__.get(_FUNCTION)) else None
    return None


def _is_usual(function: Any) -> bool:
    with torch._C.DisableTorchFunction(), torch.autocast(CPU, enabled=False):
        logits = tuple(torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float32))
        for mask in (None, torch.tensor([[1, 1, 1], [1, 0, 0]])):
            theirs = attempt(functools.partial(function, logits, 5, 2, mask))
            if not (isinstance(theirs, torch.Tensor) and theirs.isclose(of_one_batch(logits, 2, mask))):
                return False
    return True


def statistics(logits: tuple[torch.Tensor, ...], top_k: int, weights: torch.Tensor | None) -> torch.Tensor:
    """Each expert's sum of probabilities, then how often each was chosen, and last the number of tokens.

    :param weights: how many times each token counts, such as an attention mask.
    """
    joined = torch.cat(logits)
    with raw(), torch.autocast(joined.device.type, enabled=False):  # a trial would take topk for a choice of rows
        probabilities = joined.softmax(-1, dtype=torch.float32)
        if weights is None:
            counts = probabilities.new_ones(len(probabilities))
        else:
            counts = weights.reshape(-1).to(probabilities).repeat(len(logits))
        chosen = probabilities.detach().topk(top_k).indices
        choices = counts.new_zeros(joined.shape[1]).scatter_add_(0, chosen.T.flatten(), counts.repeat(top_k))
        return torch.cat([counts @ probabilities, choices, counts.sum()[None]])


def _loss(sums: torch.Tensor) -> torch.Tensor:
    num_experts = len(sums) // 2
    with raw():
        means = sums / sums.detach()[-1].clamp(min=1)
        products = means[:num_experts] * means.detach()[num_experts:-1] * num_experts
    return products.sum()


def loss_of(model: Any, own: torch.Tensor) -> torch.Tensor:
    """The loss from a batch's statistics, and within `pooling` from those of all batches. That is collective."""
    pool = _pools.get(base_of(model))
    with raw():
        sums = own if pool is None else pool(own).sum(0)
    return _loss(sums)


def coefficient_of(model: Any) -> float:
    """What the model multiplies that loss by, as it adds it to its own."""
    model = base_of(model)
    in_config = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    return getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", in_config))


@contextmanager
def computed_by(model: Any, function: Callable[..., Any]) -> Iterator[None]:
    """In a block, have a model call `function(logits, top_k, mask)` for that loss. The outermost such block holds."""
    namespace = _namespace_of(base_of(model).__class__)
    if namespace is None or id(namespace) in _replaced:
        yield
        return
    original = namespace[_FUNCTION]

    def replacement(logits: Any, num_experts: int, top_k: int = 2, attention_mask: Any = None) -> Any:
        return function(logits, top_k, attention_mask) if isinstance(logits, tuple) and logits else 0

    _replaced.add(id(namespace))
    namespace[_FUNCTION] = replacement
    try:
        yield
    finally:
        namespace[_FUNCTION] = original
        _replaced.remove(id(namespace))


def of_one_batch(*given: Any) -> torch.Tensor:
    """A function for `computed_by` that takes no other batch into account."""
    return _loss(statistics(*given))


@contextmanager
def pooling(model: Any, pool: Pool) -> Iterator[None]:
    """A block in which a model's loss is that of all the batches that `pool` stacks."""

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with computed_by(model, lambda *given: loss_of(model, statistics(*given))):
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        if model in _pools:
            stack.callback(_pools.__setitem__, model, _pools[model])
        else:
            stack.callback(_pools.pop, model)
            stack.enter_context(overrides.around_forward(model, run))
        _pools[model] = pool
        yield
