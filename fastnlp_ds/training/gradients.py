"""The gradients between a backward pass and the step: their norm, clipping them, editing them and dropping them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds.devices import foreach
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.parallel.layers import SpreadLayers
from fastnlp_ds.training.loss.weights import LossWeights, Weight
from fastnlp_ds.training.optimizers.outside import OutsideGradients
from fastnlp_ds.zero.build import keep_for_next_engine
from fastnlp_ds.zero.engine import Zero
from fastnlp_ds.zero.layout import Layout, OwnPart, layout_of
from fastnlp_ds.zero.optimizer.block_state import InMemory, Sliceable

Parameters = Iterable[torch.Tensor] | None
"""None stands for all that are trained."""


class Gradients:
    """The gradients as one process would have them, averaged and unscaled. Reading or editing them is collective."""

    def __init__(self, zero: Zero, layers: SpreadLayers, job: Job) -> None:
        self._layers = layers
        self.present: set[torch.Tensor] = set()  # the parameters whose `.grad` was not None after the last step
        self._inherited: dict[Layout, Sliceable] = {}  # what an earlier engine had accumulated
        self._inherited_factor: Weight = 1.0
        self._piles_up = False  # whether the last step's gradients are still there for the next to add to
        self.outside = OutsideGradients(job)
        self.attach(zero, reached=set())
        collective = self._reducer.during_backward or bool(layers)
        self.weights = LossWeights(job, self.scale, collective=collective, narrow=zero.scales_loss)

    def attach(self, zero: Zero, *, reached: set[torch.Tensor]) -> None:
        """Read this engine's gradients from now on. `reached` are the parameters that have got one in this step."""
        assert zero.reducer is not None
        self._zero = zero
        self._reducer = zero.reducer
        self._reducer.set_reached(reached)
        self._layouts = {parameter: zero.layout(parameter) for parameter in zero.sharding.pieces}
        self._names = {parameter: name for name, parameter in zero.model.named_parameters()}
        self._same_everywhere = zero.sharding.replicated and all(layout_of(p).is_common for p in self._names)
        self._stepped: dict[torch.Tensor, torch.Tensor] = {}  # this rank's part of the last step's, if they are kept
        self.tables = [table for table in self._layers.tables if table.is_trained]  # which the engine does not see
        self._are_all_alike = not self._layers.tables and (self._same_everywhere or not zero.sharding.replicated)
        self.clipped_norm: float | None = None  # of all gradients, from a clipping until they are next touched

    @property
    def have_piled_up(self) -> bool:
        """Whether the last step has left any that count in the next."""
        return self._piles_up and bool(self._stepped)

    @property
    def pending(self) -> bool:
        """Whether any wait for a step, in this engine or inherited from the one that it replaced."""
        return self._reducer.pending or bool(self._inherited)

    def note_present(self, parameters: Iterable[torch.Tensor]) -> None:
        """Note that these parameters have a `.grad` of zero, so that an optimizer steps them."""
        self.present.update(parameters)

    def keep_stepped(self, gradients: dict[torch.Tensor, torch.Tensor], *, piles_up: bool) -> None:
        """Show these pieces as the gradients until the next backward pass or `zero_grad`, as PyTorch would.

        :param piles_up: whether those that no `zero_grad` drops also count in the next step.
        """
        self._stepped = gradients
        self._piles_up = piles_up

    def take_up_stepped(self) -> None:
        """Begin the next step's gradients from those that have piled up, if any have."""
        stepped = self._stepped if self._piles_up else {}
        self.keep_stepped({}, piles_up=False)
        for parameter, layout in self._layouts.items() if stepped else ():
            if parameter in stepped:  # in a buffer that the next pass may fill
                self._inherited[layout] = InMemory(stepped[parameter].clone(), layout.piece.start)
                self._inherited_factor = 1.0
                self._reducer.reached.add(parameter)

    def _make_buffers(self) -> None:
        """Run a backward pass that reaches no parameter, unless any has run. Only a pass makes the engine's buffers."""
        if not self._reducer.pending:
            self.take_up_stepped()
            with torch.enable_grad():
                self._zero.backward(torch.zeros((), device=self._zero.device, requires_grad=True).clone())

    def finish(self) -> None:
        """Complete the weighing and the averaging, and add what an earlier engine had accumulated."""
        self._reducer.check()
        self.clipped_norm = None
        if self._inherited:
            self._make_buffers()
        self.weights.settle()
        self._reducer.finish()
        while self._inherited:
            layout, source = self._inherited.popitem()
            if not layout.is_in_engine:  # a table has kept its own
                continue
            gradient, scale = layout.gradient()
            values = layout.own_source(source).read(layout.piece.start, layout.piece.stop)
            gradient.add_(values.view(gradient.shape).to(gradient.device), alpha=scale * float(self._inherited_factor))
            layout.gradient_changed()

    def _finished(self, parameters: Parameters) -> list[Layout]:
        """The layouts of those that this rank trains, with their gradients ready to be read."""
        self.finish()
        wanted = set(self._names if parameters is None else parameters)
        return [layout for parameter, layout in self._layouts.items() if parameter in wanted]

    def scale(self, factor: Weight) -> None:
        """Multiply all that has accumulated, reduced or not."""
        if self._reducer.pending:
            self._reducer.scale(factor)
        if self._inherited:
            self._inherited_factor = self._inherited_factor * factor
        for table in self.tables:
            table.scale(factor)
        self.outside.scale(factor)

    def unscale(self) -> None:
        """Take out a loss scale that the engine does not know of. Only the update may follow."""
        if self._zero.own_scaler:
            self._reducer.scale(1 / self._zero.loss_scale)

    def norm(self, parameters: Parameters = None) -> float:
        """The 2-norm of these parameters' gradients, over all ranks."""
        return math.sqrt(self._squared_norms(parameters)[0])

    def _squared_norms(self, *wanted: Parameters) -> list[float]:
        """That of each set of parameters, for one exchange and one wait."""
        sums = []
        for parameters in wanted:
            total = torch.zeros((), device=self._zero.device)
            for divisor, gradients in self._by_divisor(parameters).items():
                for square in foreach.squared_norms(gradients):
                    total += square / divisor  # a card takes the host's number without a wait
            sums.append(total)
        squares = torch.stack(sums)
        if not self._same_everywhere and dist.get_world_size() > 1:
            dist.all_reduce(squares)
        return squares.tolist()

    def _by_divisor(self, parameters: Parameters) -> dict[float, list[torch.Tensor]]:
        """This rank's gradients, by what their squares must be divided by to count once and without the loss scale."""
        if parameters is None and self._are_all_alike:
            self.finish()
            return {self._zero.gradient_scale**2: self._zero.sharding.gradients()}
        found: dict[float, list[torch.Tensor]] = {}
        for layout in self._finished(parameters):
            gradient, scale = layout.gradient()
            found.setdefault(scale**2 * (1 if self._same_everywhere else layout.num_copies), []).append(gradient)
        return found

    def clip_norm(self, max_norm: float, parameters: Parameters = None) -> None:
        """Scale gradients down so that their norm is at most `max_norm`, as torch's `clip_grad_norm_` does."""
        parameters = None if parameters is None else list(parameters)
        squares = self._squared_norms(None) if parameters is None else self._squared_norms(parameters, None)
        factor = min(1.0, max_norm / (math.sqrt(squares[0]) + 1e-6))
        if factor < 1:
            self.multiply(factor, parameters)
        self.clipped_norm = math.sqrt(abs(squares[-1] - squares[0]) + squares[0] * factor**2)

    def multiply(self, factor: float, parameters: Parameters) -> None:
        """Multiply these parameters' gradients."""
        if parameters is None and self._are_all_alike:
            self.finish()
            foreach.multiply(self._zero.sharding.gradients(), factor)
            self._zero.sharding.gradients_changed()
            return
        layouts = self._finished(parameters)
        foreach.multiply([layout.gradient()[0] for layout in layouts], factor)
        for layout in layouts:
            layout.gradient_changed()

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
        own_parts: dict[Layout, OwnPart] = {}
        for layout in self._finished(layout_of(parameter).holder for parameter in wanted):
            gradient, scale = layout.gradient()
            values = gradient.float() if scale == 1 else gradient.float() / scale
            found = {layout.parameter: values}
            own_parts[layout] = lambda whole: whole
            if whole:
                found, own_parts[layout] = layout.show_gradient(values)
            shown |= {self._names[parameter]: values for parameter, values in found.items() if parameter in wanted}
        yield shown
        for layout, own_part in own_parts.items():
            if layout.parameter in wanted:
                layout.store_gradient(own_part(shown[self._names[layout.parameter]]))

    def whole(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """A copy of what `.grad` would be in one process now."""
        layout = self._zero.layout(parameter)
        has_any = any(layout.holder in each for each in (self._reducer.reached, self.present, self._stepped))
        if not collectives.maximum([has_any])[0]:
            return None
        if self.pending:
            self.finish()
            return layout.whole_gradient()
        stepped = self._stepped.get(layout.holder)
        if not collectives.maximum([stepped is not None])[0]:
            return torch.zeros(layout.shape, device=self._zero.device)
        size = layout.piece.stop - layout.piece.start
        return layout.whole_gradient(torch.zeros(size) if stepped is None else stepped.clone())

    def assign(self, edits: Mapping[nn.Parameter, torch.Tensor | None]) -> None:
        """Do what assigning these to `.grad` does in one process. They must be the same on all ranks."""
        given = {parameter: values for parameter, values in edits.items() if values is not None}
        if dropped := [parameter for parameter in edits if parameter not in given]:
            self.discard(dropped)
            self.set_to_none(dropped)
        if not self.pending and not any(values.any() for values in given.values()):
            self.discard(given)
            self.note_present(given)
        elif given:
            self._make_buffers()
            self._reducer.set_reached([*self._reducer.reached, *given])
            for layout in self._finished(given):
                layout.set_gradient(given[layout.parameter])

    def discard(self, parameters: Parameters = None) -> None:
        """Set gradients to zero. If that is all of them, no step is pending any more."""
        wanted = set(self._layouts if parameters is None else parameters)
        for table in self.tables if self._piles_up else ():
            if table.parameter in wanted:
                table.forget_gradient()
        self._stepped = {p: values for p, values in self._stepped.items() if p not in wanted}
        if self.pending and self._zero.sharding.trains_any(wanted):
            for layout in self._finished(wanted):
                layout.discard_gradient()
            if wanted.issuperset(self._layouts):
                self._reducer.reset()

    def set_to_none(self, parameters: Parameters = None) -> None:
        """Note that PyTorch would now have no `.grad` for these parameters, and skip them. No other rank takes part."""
        dropped = {*self.present, *self._reducer.reached} if parameters is None else set(parameters)
        self.present -= dropped
        self._reducer.set_reached(self._reducer.reached - dropped)

    def set_aside(self) -> None:
        """Copy what has accumulated, for an engine that is about to replace this one."""
        copies = {}
        self.take_up_stepped()
        if self.pending:
            for layout in self._finished(self._layouts):
                if layout.is_in_engine:
                    gradient, scale = layout.gradient()
                    copies[layout] = keep_for_next_engine(layout, gradient.float() / scale)
        self._inherited = copies
        self._inherited_factor = 1.0
