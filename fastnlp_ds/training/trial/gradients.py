"""A term's gradient at the layers' outputs, as a few numbers that add up over the parts of a batch.

They do not depend on how the rows are laid out or padded, and no gradient of ZeRO's is touched.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from fastnlp_ds.training.loss.terms import Term
from fastnlp_ds.training.unrounded import plain

_MOST_WEIGHTS = 8  # whose gradients are sketched, of those that a term reads outside any layer
_MATCHED_FEATURES = 64
_MATCHED_AT_ONCE = 256
_MOST_PAIRS = 2**25


class AtLayer(NamedTuple):
    """A gradient's `sums` against some functions of the outputs, its squared norm, and the outputs' first dimension."""

    sums: torch.Tensor
    square: float
    length: int
    is_blank: bool = False  # whether the outputs are all 0, which hides what the layer was given


Sketch = dict[str, AtLayer]


class Outputs:
    """Cuts the graph at the layers' outputs. A part gets the whole's where they differ by rounding."""

    def __init__(self, weights: Mapping[str, torch.Tensor], is_coarse: bool) -> None:
        self._weights = {weight: name for name, weight in weights.items()}
        self._rounding = 0.03 if is_coarse else 2e-5
        self._whole: dict[tuple[str, int], list[torch.Tensor]] = {}
        self._scales: dict[str, float] = {}
        self._leaves: dict[Any, tuple[str, torch.Tensor]] = {}  # by the nodes of the outputs
        self.is_part = False
        self.are_matched = True  # whether every part has got the whole's outputs

    def begin_part(self) -> None:
        """Take the next outputs for a part's."""
        self.is_part = True
        self._leaves = {}

    def cut(self, layer: str, output: torch.Tensor) -> torch.Tensor:
        """An output whose graph begins here."""
        if output.grad_fn is None or output.layout is not torch.strided:
            return output
        values = output.detach()
        vectors = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1) if values.numel() else None
        if vectors is not None and self.is_part:
            values = self._matched(vectors, self._whole.get((layer, vectors.shape[1]))).view(output.shape)
        elif vectors is not None:
            self._whole.setdefault((layer, vectors.shape[1]), []).append(vectors)
        result = values.detach().requires_grad_().clone()
        result.__class__ = type(output)
        self._leaves[result.grad_fn] = layer, values
        return result

    def _matched(self, vectors: torch.Tensor, whole: list[torch.Tensor] | None) -> torch.Tensor:
        """Near a minimum, the gradient would magnify the least difference in rounding."""
        if not whole or len(vectors) * sum(map(len, whole)) > _MOST_PAIRS:
            self.are_matched = False
            return vectors
        known = torch.cat(whole) if len(whole) > 1 else whole[0]
        own, others = (_finite(each[:, :_MATCHED_FEATURES]).cpu().double() for each in (vectors, known))
        places = torch.cat([torch.cdist(block, others).argmin(1) for block in own.split(_MATCHED_AT_ONCE)])
        nearest = known[places.to(known.device)]
        sizes = _finite(vectors).norm(dim=1)
        is_near = (_finite(nearest) - _finite(vectors)).norm(dim=1) <= self._rounding * (sizes + sizes.mean())
        self.are_matched &= bool(is_near.all())
        return torch.where(is_near[:, None], nearest, vectors)

    def sketch(self, term: Term) -> Sketch:
        """The gradient of a term at slope 1."""
        cuts = [node for node in term.ends if node in self._leaves]
        variables = [getattr(node, "variable", None) for node in term.ends]
        weights = sorted((v for v in variables if v in self._weights), key=self._weights.__getitem__)[:_MOST_WEIGHTS]
        if not cuts and not weights:
            return {}
        shown = term.node._input_metadata[term.output]
        one = torch.ones(shown.shape, dtype=shown.dtype, device=self._device_of(cuts, weights))
        inputs = [*(GradientEdge(node, 0) for node in cuts), *weights]
        with torch._C.DisableTorchFunction():
            gradients = torch.autograd.grad(
                GradientEdge(term.node, term.output), inputs, one, retain_graph=True, allow_unused=True
            )
            places = [1 + torch.arange(w.numel(), device=w.device).remainder(997).view(w.shape) for w in weights]
            ends = [*(self._leaves[node] for node in cuts), *zip(map(self._weights.get, weights), places, strict=True)]
            sketch: Sketch = {}
            for (name, values), gradient in zip(ends, gradients, strict=True):
                if gradient is not None and name is not None and gradient.layout is torch.strided:
                    found = self._at_layer(name, _finite(values), plain(gradient).float())
                    before = sketch.get(name, AtLayer(torch.zeros(()), 0.0, 0))
                    sketch[name] = AtLayer(*map(operator.add, before, found))
            return sketch

    def _device_of(self, cuts: list[Any], weights: list[Any]) -> torch.device:
        return (self._leaves[cuts[0]][1] if cuts else weights[0]).device

    def _at_layer(self, name: str, values: torch.Tensor, gradient: torch.Tensor) -> AtLayer:
        if name not in self._scales:
            self._scales[name] = float((values * gradient).norm() / gradient.norm().clamp(min=1e-30)) or 1.0
        angles = values / self._scales[name]
        sums = [(gradient * torch.cos(rate * angles + phase)).sum() for rate, phase in ((0.5, 1), (1, 2), (2, 4))]
        return AtLayer(
            torch.stack(sums).cpu().double(),
            float(gradient.norm()) ** 2,
            len(torch.atleast_1d(values)),
            not values.any(),
        )


def _finite(values: torch.Tensor) -> torch.Tensor:
    """A mask's huge numbers would drown the others."""
    values = values.float()
    return torch.where(values.abs() < 1e4, values, 0.0)
