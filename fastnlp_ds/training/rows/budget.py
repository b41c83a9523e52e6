"""How many rows a pass may take at a time, by `micro_batch_size` or by the memory that is free.

A model that cuts its batches itself has the attribute `cuts_its_batches = True`, and calls `runs` in its forward pass.
The backbones of any other model are cut by `training/chunks/`.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.config.memory import gib
from fastnlp_ds.config.presets import strategy_of
from fastnlp_ds.devices import malloc, randomness
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.attention.groups import rounded_shape
from fastnlp_ds.training.chunks import room
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.meter import Meter
from fastnlp_ds.training.trial.snapshot import Snapshot

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

CUTS_ITSELF = "cuts_its_batches"
CHUNKS_SHARE = 0.5  # of the room. A larger chunk would save no work
_passes: list["Allowance"] = []


def runs(module: nn.Module, lengths: Sequence[int], probe: Callable[[int], Any], growth: float = 1) -> list[range]:
    """The runs of consecutive rows that a model is to take at a time. There is one if nothing is to be cut.

    Call it within a forward pass of training or evaluation, and run each of several runs through `recompute.run`.
    Where the ranks keep step, as at stage 3, it is collective and all get equally many runs. The last ones are then
    empty on a rank that has too few rows. For each of those, run a short row, and give its outputs a gradient of 0.

    :param module: the one that does the work. What is measured is kept for it, with gradients and without.
    :param lengths: the number of tokens of each row. For rows that will be padded, give the padded length.
    :param probe: runs the row of this index alone, as a chunk would but not through `recompute.run`. It is called
        once, on all ranks that keep step, and only if a batch might not fit. Its random draws are undone. All that it
        allocates counts for each token, so leave out what has a fixed size, such as a head that works in chunks.
    :param growth: how many times as much a row may keep when it is run again in backward.
    """
    if not _passes or _passes[-1].budget.runtime.trial:
        return [range(len(lengths))]
    allowance = _passes[-1]
    most = allowance.budget.most_rows
    found = _filled([1] * len(lengths), most) if most else _by_memory(allowance, module, lengths, probe, growth)
    count = allowance.maximum([len(found)])[0]
    if most and count > 1 and allowance.is_training:
        allowance.budget.show(f"{most} rows at a time")
    while len(found) < count:
        at = max(range(len(found)), key=lambda number: len(found[number]))
        half = (len(found[at]) + 1) // 2
        found[at : at + 1] = found[at][:half], found[at][half:]
    return sorted(found, key=lambda run: not run)


def maximum(values: Sequence[int]) -> Sequence[int]:
    """The largest of each integer among the ranks that keep step in this pass. It is collective among those."""
    return values if not _passes or _passes[-1].budget.runtime.trial else _passes[-1].maximum(values)


def is_tight(module: nn.Module, lengths: Sequence[int], growth: float) -> bool:
    """Whether rows that `runs` has left whole might no longer fit, if they kept `growth` times as much."""
    if not _passes:
        return False
    allowance = _passes[-1]
    size = Size.of_rows(lengths)
    cost = allowance.costs.get(_key_of(allowance.budget, module))
    need = growth * cost.of(size) if cost else allowance.budget.bound_for(module).of(size)
    return need > (allowance.known_room or 0)


def _key_of(budget: "Budget", module: nn.Module) -> str:
    return f"{budget.names.get(module)}, {'with' if torch.is_grad_enabled() else 'without'} gradients"


def _by_memory(
    allowance: "Allowance", module: nn.Module, lengths: Sequence[int], probe: Callable[[int], Any], growth: float
) -> list[range]:
    budget = allowance.budget
    size = Size.of_rows(lengths)
    if allowance.is_training:
        budget.follow_freezing()
    key = _key_of(budget, module)
    if key not in allowance.costs:
        if not allowance.maximum([len(lengths) > 1 and budget.bound_for(module).of(size) > allowance.room])[0]:
            return [range(len(lengths))]
        longest = max(range(len(lengths)), key=lengths.__getitem__)
        cost = allowance.costs[key] = _measured(budget, functools.partial(probe, longest), size)
        if allowance.is_training:
            num_tokens = (allowance.room - cost.fixed) // cost.for_entry
            budget.show(f"a batch of over {num_tokens:,.0f} tokens is cut, as {gib(allowance.room)} are free for it")
    cost = allowance.costs[key]
    if cost.of(size) <= allowance.room:
        return [range(len(lengths))]
    needs = [cost.of(Size.of_rows([length])) - cost.fixed for length in lengths]
    return _filled(needs, CHUNKS_SHARE * (allowance.room - cost.fixed) / growth)


def _measured(budget: "Budget", run: Callable[[], Any], size: Size) -> Cost:
    meter = Meter({size.length, rounded_shape(1, size.length, budget.runtime.device)[1]})
    with budget.unseen(), Snapshot(users_hooks(budget.names)).undoing(), meter:
        run()
    return meter.total.cost(Size.of_rows([size.length]))


def _filled(needs: Sequence[float], most: float) -> list[range]:
    """Runs that each need at most so much, or have a single row."""
    found = []
    start = 0
    total = 0.0
    for at, need in enumerate(needs):
        if total + need > most and at > start:
            found.append(range(start, at))
            start = at
            total = 0
        total += need
    return [*found, range(start, len(needs))]


class Among(enum.Enum):
    """The ranks that keep step in a pass, and so must cut it alike."""

    NONE = enum.auto()
    GROUP = enum.auto()  # those that share its batch
    ALL = enum.auto()


@dataclass(eq=False)
class Allowance:
    """What one kind of pass may take, and the `costs` that have been measured for it."""

    budget: "Budget"
    is_training: bool
    among: Among
    costs: dict[str, Cost] = field(default_factory=dict)
    known_room: int | None = None

    @property
    def keeps_step(self) -> bool:
        """Whether other ranks do."""
        return self.among is not Among.NONE

    def maximum(self, values: Sequence[int]) -> Sequence[int]:
        """The largest that any of those ranks has of each integer. No card waits for that."""
        if self.among is Among.ALL:
            return consistency.compare("the cutting of a batch", None, *values).maxima
        return self.budget.runtime.group.maximum(*values) if self.keeps_step else values

    @property
    def room(self) -> int:
        """The bytes for its activations. The first use is collective among those ranks."""
        if self.known_room is None:
            own = (room.for_training if self.is_training else room.for_evaluation)(self.budget.runtime)
            self.known_room = -self.maximum([-own])[0]
        return self.known_room


class Budget:
    """One model's `most_rows` in a chunk, or else what each kind of pass may take."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.most_rows: int | None = None
        self.names = {module: name for name, module in runtime.model.named_modules()}
        self._allowances = {(on, among): Allowance(self, on, among) for on in (True, False) for among in Among}
        self._training = [self._allowances[True, among] for among in Among]
        self._parameters = list(runtime.model.parameters())
        self.wrapped: list[nn.Module] = []  # the modules that are compiled, recomputed or split
        self._setting = ""  # all that the costs depend on
        self.num_trained: int | None = None
        self._is_agreed = False
        self.is_probing = False  # within `unseen`
        self._bounds: dict[nn.Module, Cost] = {}
        self._shown: set[str] = set()

    def configure(self, micro_batch_size: int | str) -> None:
        """Take the option, once the model is set up."""
        self.most_rows = micro_batch_size if isinstance(micro_batch_size, int) else None
        runtime = self.runtime
        self.wrapped = [m for m in self.names if "forward" in vars(m) or m._compiled_call_impl]
        recomputed = len(self.wrapped), sum(bool(getattr(m, "gradient_checkpointing", False)) for m in self.names)
        layout = strategy_of(runtime.config).stage, runtime.mesh.size, runtime.split.size, runtime.device.type
        self._setting = repr((*layout, recomputed, runtime.precision.dtype, runtime.precision.autocast))

    @contextmanager
    def in_pass(self, *, with_all_ranks: bool, by_rows: bool = False) -> Iterator[Allowance]:
        """A forward pass, which all ranks make together or else only those that share its batch."""
        runtime = self.runtime
        is_training = torch.is_grad_enabled()
        among = Among.NONE
        if runtime.mesh.size > 1 and ((by_rows and is_training) or not runtime.runs_alone) and not collectives.alone():
            among = Among.ALL if with_all_ranks else Among.GROUP if runtime.group.size > 1 else Among.NONE
        _passes.append(self._allowances[is_training, among])
        try:
            yield _passes[-1]
        finally:
            _passes.pop()

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """A block for trying a module within a pass. The engine does not see it, and its random draws are undone."""
        runtime = self.runtime
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(overrides.attribute(self, "is_probing", True))
            stack.enter_context(randomness.reseeded(runtime.device, (0,), but=()))  # so that all ranks decide alike
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if runtime.accelerator.on_cpu:
                stack.enter_context(malloc.returning_freed_memory())
            if torch.is_grad_enabled() and not (runtime.trial or runtime.sharding.is_whole):
                stack.enter_context(runtime.zero.on_trial(()))
            yield

    def begin_round(self) -> None:
        """Agree on the room for training, before the first round. A checkpoint's holds if it fits. Collective."""
        if self._is_agreed:
            return
        self._is_agreed = True
        now = -collectives.maximum([-room.for_training(self.runtime)])[0]
        for allowance in self._training:
            saved = allowance.known_room
            allowance.known_room = saved if saved and saved * room.USABLE_SHARE <= now else now

    def begin_evaluation(self) -> None:
        """Look at the free memory anew."""
        for among in Among:
            self._allowances[False, among].known_room = None

    def follow_freezing(self) -> None:
        """Measure anew if more parameters are trained than were."""
        count = sum(parameter.requires_grad for parameter in self._parameters)
        for allowance in self._training if self.num_trained is not None and count > self.num_trained else ():
            allowance.known_room = None
            allowance.costs.clear()
        self.num_trained = max(count, self.num_trained or 0)

    def describe(self) -> dict[str, Any]:
        """What a resumed run needs to cut its batches as this one would, and so to draw the same dropout."""
        return {
            "setting": self._setting,
            "num_trained": self.num_trained,
            "rooms": [allowance.known_room for allowance in self._training],
            "costs": [{name: asdict(cost) for name, cost in each.costs.items()} for each in self._training],
        }

    def restore(self, saved: dict[str, Any] | None) -> None:
        """Go on from what `describe` gave, unless a pass now has other costs."""
        self._is_agreed = False
        if saved and saved["setting"] == self._setting:
            self.num_trained = saved["num_trained"]
            for allowance, known_room, costs in zip(self._training, saved["rooms"], saved["costs"], strict=True):
                allowance.known_room = known_room
                allowance.costs = {name: Cost(**cost) for name, cost in costs.items()}

    def bound_for(self, module: nn.Module) -> Cost:
        """More than a module can cost."""
        if module not in self._bounds:
            self._bounds[module] = Cost.bound_for(module)
        return self._bounds[module]

    def show(self, line: str) -> None:
        """Log a line of the run's summary, once."""
        if line not in self._shown:
            messages.table({"Chunks:": line})
        self._shown.add(line)
