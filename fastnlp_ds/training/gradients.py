"""The gradients between a backward pass and the step: their norm, clipping them, editing them and dropping them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.parallel.layers import SpreadLayers
from fastnlp_ds.training.loss.weights import LossWeights, Weight
from fastnlp_ds.zero.attributes import own_part, whole_shape_of
from fastnlp_ds.zero.build import for_successor
from fastnlp_ds.zero.engine import Zero
from fastnlp_ds.zero.optimizer.block_state import Sliceable, for_this_rank
from fastnlp_ds.zero.sharding import Piece

Parameters = Iterable[torch.Tensor] | None
"""None stands for all that are trained."""


class Gradients:
    """Presents the gradients as one process would have them, averaged and unscaled. Every method is collective."""

    def __init__(self, zero: Zero, layers: SpreadLayers, job: Job) -> None:
        assert zero.reducer is not None
        self._zero, self._sharding, self._reducer = zero, zero.sharding, zero.reducer
        self._names = {parameter: name for name, parameter in zero.model.named_parameters()}
        self._same_everywhere = self._sharding.replicated and not (layers or self._sharding.slices)
        self.tables = {p: table for p, table in layers.tables.items() if p in self._sharding.pieces}
        self.present: set[torch.Tensor] = set()  # the parameters whose `.grad` was not None at the end of the last step
        self._inherited: dict[nn.Parameter, Sliceable] = {}
        self._inherited_factor: Weight = 1.0
        self.stepped: dict[torch.Tensor, torch.Tensor] = {}  # this rank's part of the last step's, if they are kept
        collective = self._reducer.during_backward or bool(layers)
        self.weights = LossWeights(job, self.scale, collective=collective, narrow=zero.scales_loss)

    @property
    def pending(self) -> bool:
        """Whether any wait for a step, in this engine or inherited from the one that it replaced."""
        return self._reducer.pending or bool(self._inherited)

    def _make_buffers(self) -> None:
        """Run a backward pass that reaches no parameter, unless any has run. Only a pass makes the engine's buffers."""
        if not self._reducer.pending:
            self.stepped = {}
            with torch.enable_grad():
                nothing = torch.zeros((), device=self._zero.engine.device, requires_grad=True)
                self._reducer.backward(nothing.clone(), self._zero.loss_scale)

    def finish(self) -> None:
        """Complete the weighing and the averaging, and add what an earlier engine had accumulated."""
        self._reducer.check()
        if self._inherited:
            self._make_buffers()
        self.weights.settle()
        self._reducer.finish()
        while self._inherited:
            parameter, source = self._inherited.popitem()
            gradient, scale = self._stored(piece := self._sharding.pieces[parameter])
            values = for_this_rank(parameter, source).read(piece.start, piece.stop)
            values = values.view(gradient.shape).to(gradient.device)
            gradient.add_(values, alpha=scale * float(self._inherited_factor))
            self._sharding.gradient_changed(piece)

    def scale(self, factor: Weight) -> None:
        """Multiply all that has accumulated, reduced or not."""
        if self._reducer.pending:
            self._reducer.scale(factor)
        if self._inherited:
            self._inherited_factor = self._inherited_factor * factor
        for table in self.tables.values():
            table.scale(factor)

    def unscale(self) -> None:
        """Take out a loss scale that the engine does not know of. Only the update may follow."""
        if self._zero.own_scaler:
            self._reducer.scale(1 / self._zero.loss_scale)

    def _pieces(self, parameters: Parameters) -> list[Piece]:
        """This rank's parts, ready to be read. For another rank's expert, that is the part of its own in that place."""
        self.finish()
        wanted = None if parameters is None else set(map(self._sharding.holder, parameters))  # type: ignore[arg-type]
        return [piece for parameter, piece in self._sharding.pieces.items() if wanted is None or parameter in wanted]

    def _own_pieces(self, parameters: Parameters) -> list[Piece]:
        wanted = set(self._names if parameters is None else parameters)
        return [piece for piece in self._pieces(None) if piece.parameter in wanted]

    def _stored(self, piece: Piece) -> tuple[torch.Tensor, float]:
        """This rank's part, to be edited in place, and the loss scale that is still in it."""
        if piece.parameter in self.tables:
            return self.tables[piece.parameter].gradient(self._zero.gradient_scale), 1.0
        return self._sharding.gradient(piece), self._zero.gradient_scale

    def norm(self, parameters: Parameters = None) -> float:
        """The 2-norm of these parameters' gradients, over all ranks."""
        return math.sqrt(self._squared_norm(parameters).item())

    def _squared_norm(self, parameters: Parameters) -> torch.Tensor:
        alike: dict[tuple[torch.device, float], list[torch.Tensor]] = {}
        for piece in self._own_pieces(parameters):
            gradient, scale = self._stored(piece)
            once = self._same_everywhere or piece.parameter in self.tables
            divisor = scale * math.sqrt(1 if once else self._sharding.num_copies(piece.parameter))
            if gradient.numel():
                norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
                alike.setdefault((gradient.device, divisor), []).append(norm)
        squares = torch.zeros((), device=self._zero.engine.device)
        for (_, divisor), norms in alike.items():
            squares += (torch.stack(norms) / divisor).square().sum()  # a card takes the host's number without a wait
        if not self._same_everywhere:
            dist.all_reduce(squares)
        return squares

    def clip_norm(self, max_norm: float, parameters: Parameters = None) -> None:
        """Scale gradients down so that their norm is at most `max_norm`, as torch's `clip_grad_norm_` does."""
        parameters = None if parameters is None else list(parameters)
        factor = max_norm / (self._squared_norm(parameters).sqrt() + 1e-6)
        if factor.device.type != CPU and not self._zero.engine.zero_offload_optimizer():
            # This is cheaper than a wait for the card. Without a dimension, it would be rounded to the gradient's type.
            self.multiply(factor.nan_to_num(1.0).clamp(max=1.0).view(1), parameters)
        elif (value := factor.item()) < 1:
            self.multiply(value, parameters)

    def multiply(self, factor: Weight, parameters: Parameters) -> None:
        """Multiply these parameters' gradients."""
        for piece in self._own_pieces(parameters):
            torch.atleast_1d(self._stored(piece)[0]).mul_(factor)
            self._sharding.gradient_changed(piece)

    def clip_value(self, limit: float, parameters: Parameters = None) -> None:
        """Clamp each element, as torch's `clip_grad_value_` does."""
        with self.exposed(parameters, whole=False) as gradients:
            for gradient in gradients.values():
                gradient.clamp_(-limit, limit)

    @contextmanager
    def exposed(self, parameters: Parameters, *, whole: bool) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the gradients by name in fp32, whole or as this rank's elements, and then store any edits."""
        if not self.pending:
            raise RuntimeError("There are no gradients now. Read them in on_before_optimizers_step.")
        wanted = set(self._names if parameters is None else parameters)
        shown: dict[str, torch.Tensor] = {}
        stored = []
        for piece in self._pieces(wanted):
            gradient, scale = self._stored(piece)
            values = gradient.float() if scale == 1 else gradient.float() / scale
            found: Iterable[tuple[nn.Parameter, torch.Tensor]] = [(piece.parameter, values)]
            own: Any = slice(None)
            if whole and piece.parameter in self.tables:
                values, own = self.tables[piece.parameter].whole_gradient()
                found = [(piece.parameter, values)]
            elif whole:
                found, own = self._sharding.assemble(piece, values), slice(piece.start, piece.stop)
            shown |= {self._names[parameter]: values for parameter, values in found if parameter in wanted}
            stored += [(piece, gradient, scale, own)] if piece.parameter in wanted else []
        yield shown
        for piece, gradient, scale, own in stored:
            values = shown[self._names[piece.parameter]]
            values = own_part(piece.parameter, values) if whole else values
            self._store(piece, gradient, scale, (values if piece.parameter in self.tables else values.reshape(-1))[own])

    def _store(self, piece: Piece, gradient: torch.Tensor, scale: float, values: torch.Tensor) -> None:
        values = values.view(gradient.shape)
        if scale != 1 or self._zero.scales_loss:  # an edit must not hide an overflow from the loss scaler
            values = torch.where(gradient.isfinite(), values.to(gradient.device) * scale, gradient)
        if values.data_ptr() != gradient.data_ptr():
            gradient.copy_(values)
        self._sharding.gradient_changed(piece)

    def whole(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """A copy of what `.grad` would be in one process now."""
        piece, table = self._sharding.pieces[self._sharding.holder(parameter)], self.tables.get(parameter)
        has_any = any(piece.parameter in each for each in (self._reducer.reached, self.present, self.stepped))
        if not collectives.maximum([has_any])[0]:
            return None
        device, stepped = self._zero.engine.device, self.stepped.get(piece.parameter)
        if self.pending:
            self.finish()
            values, scale = self._stored(piece)
            values = table.dense_gradient() if table else values.to(torch.float32, copy=True).reshape(-1).div_(scale)
        elif collectives.maximum([stepped is not None])[0]:
            values = (torch.zeros(piece.stop - piece.start) if stepped is None else stepped).clone()
        else:
            return torch.zeros(table.shape if table else whole_shape_of(parameter), device=device)
        if table:
            return table.gathered(values).to(device)
        return dict(self._sharding.assemble(piece, values.to(device)))[parameter]

    def set_whole(self, edits: Mapping[nn.Parameter, torch.Tensor]) -> None:
        """Replace gradients by tensors that are the same on all ranks."""
        self._make_buffers()
        self._reducer.reached.update(edits)
        for piece in self._own_pieces(edits):
            values = edits[piece.parameter]
            if table := self.tables.get(piece.parameter):
                table.set_gradient(values, self._zero.gradient_scale)
            else:
                own = own_part(piece.parameter, values).reshape(-1)[piece.start : piece.stop]
                self._store(piece, *self._stored(piece), own)

    def spread_overflow(self) -> None:
        """Make all gradients NaN if a table's is not finite. The engine sees no tables, and must skip the step."""
        if self.tables and not math.isfinite(self.norm(self.tables)):
            for piece in self._pieces(None):
                self._sharding.gradient(piece).fill_(math.nan)
                self._sharding.gradient_changed(piece)

    def discard(self, parameters: Parameters = None) -> None:
        """Set gradients to zero. If that is all of them, no step is pending any more."""
        wanted = set(self._sharding.pieces if parameters is None else parameters)
        self.stepped = {p: values for p, values in self.stepped.items() if p not in wanted}
        if self.pending and self._sharding.trains_any(wanted):
            for piece in self._own_pieces(wanted):
                if piece.parameter in self.tables:
                    self.tables[piece.parameter].discard()
                self._sharding.gradient(piece).zero_()
                self._sharding.gradient_changed(piece)
            if wanted.issuperset(self._sharding.pieces):
                self.reset()

    def set_to_none(self, parameters: Parameters = None) -> None:
        """Note that PyTorch would now have no `.grad` for these parameters, and skip them. No other rank takes part."""
        dropped = {*self.present, *self._reducer.reached} if parameters is None else set(parameters)
        self.present -= dropped
        self._reducer.reached -= dropped

    def hand_over(self) -> Callable[["Gradients"], None]:
        """Copy what has accumulated, and return the function that gives it to the gradients of a new engine."""
        pieces = self._pieces(None) if self.pending else []
        stored = {piece: self._stored(piece) for piece in pieces if piece.parameter not in self.tables}
        copies = {
            p.parameter: for_successor(self._sharding, p, values.float() / scale)
            for p, (values, scale) in stored.items()
        }
        present, reached = self.present, self._reducer.reached

        def give(other: Gradients) -> None:
            other._inherited, other.present, other._reducer.reached = copies, present, reached
            other.weights = self.weights
            other.weights.scale = other.scale

        return give

    def reset(self) -> None:
        """Forget the gradients, which have been stepped or zeroed."""
        self._reducer.reset()
