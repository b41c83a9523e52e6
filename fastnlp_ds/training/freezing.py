"""Following a run that unfreezes parameters or adds groups, and doing the same when it is resumed."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.distributed import consistency
from fastnlp_ds.parallel import tables, tensor
from fastnlp_ds.tensors import on_raw
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer import user_optimizer
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.parameters import is_slice

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

Flags = tuple[list[nn.Parameter], list[bool]]
"""Parameters, and whether each requires a gradient. To walk the model for their names would slow every batch."""


class Freezing:
    """Has a runtime's engine rebuilt when there is more to train. A parameter that is frozen again stays in it."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._model = runtime.model
        self._optimizers = runtime.optimizer or Optimizers([])
        self._at_start = self._describe() if runtime.optimizer else {}
        # A resume replays the accumulation, and mutes events that may have frozen or unfrozen something in it.
        self._frozen_at: dict[int, Flags] = {}  # by the numbers of the accumulation's batches
        self._to_replay: list[tuple[float, list[str]]] = []  # the share of it that is done, and what is then frozen

    def _describe(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        groups = [[[names.get(p) for p in g["params"]] for g in each.param_groups] for each in self._optimizers]
        return {"frozen": self._frozen(), "groups": groups}

    def _flags(self) -> Flags:
        parameters = self._runtime.sharding.parameters
        return parameters, [parameter.requires_grad for parameter in parameters]

    def _frozen(self, flags: Flags | None = None) -> list[str]:
        """The names of the parameters that are frozen now, or were when `flags` were taken."""
        earlier = dict(zip(*flags, strict=True)) if flags else {}
        return [name for name, p in self._model.named_parameters() if not earlier.get(p, p.requires_grad)]

    def _freeze(self, names: list[str]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in names)

    def _share_done(self, batch: int) -> float:
        """How far into the accumulation a batch begins."""
        steps: int = self._runtime.config["gradient_accumulation_steps"]
        return (batch - min(self._frozen_at, default=batch)) / steps

    @on_raw
    def follow(self) -> None:
        """Take on any parameter that has become trainable. Collective, if there is one."""
        runtime = self._runtime
        pieces = runtime.sharding.pieces
        held = self._optimizers.by_parameter()
        batch = runtime.require_step().batch_number()
        is_repeat = len(self._frozen_at) > 1 and batch == max(self._frozen_at)  # perhaps after a callback's zero_grad
        if not (runtime.has_gradients or is_repeat):
            self._frozen_at = {}
        if batch not in self._frozen_at:
            self._frozen_at[batch] = self._flags()
        if any(p.requires_grad and p not in pieces and layout_of(p).holder not in pieces for p in held):
            self._check(held)
            runtime.rebuild(set())
        elif not held.keys().isdisjoint(runtime.zero.unstepped):  # added, and still frozen
            runtime.zero.note_held(held)

    def _check(self, held: dict[nn.Parameter, Any]) -> None:
        runtime = self._runtime
        if runtime.zero.adopted:
            raise RuntimeError(
                "Parameters were unfrozen or added to the optimizer, and an engine that you initialised would never "
                "update them. Pass the Trainer the model itself."
            )
        if consistency.compare("the unfreezing of parameters", self._describe()).differing:
            raise RuntimeError("The ranks have unfrozen or added different parameters. Do the same on every rank.")
        user_optimizer.check(self._optimizers, self._model)
        tables.check(self._model, self._optimizers)
        slices = list(filter(is_slice, self._model.parameters()))
        tensor.check_optimizers(self._model, slices, self._optimizers, runtime.sliced_by)
        if piled := [
            name for name, p in self._model.named_parameters() if p in held and p in runtime.require_step().left_out
        ]:
            raise RuntimeError(
                f"{messages.some(piled)} joined an optimizer after being trainable outside it, so PyTorch would step "
                f"them on all the gradients that have piled up. Keep them frozen until then, or call zero_grad() on "
                f"their module as you add them."
            )
        for expert in runtime.layers.experts.held:
            if len({(member.requires_grad, held.get(member)) for member in expert.members}) > 1:
                raise RuntimeError("Spread experts must be unfrozen together. Do that, or pass expert_parallel_size=1.")

    def state(self) -> dict[str, Any] | None:
        """What a resumed run must repeat, or None if the run has changed nothing."""
        now = self._describe()
        names = {p: name for name, p in self._model.named_parameters()}
        step = self._runtime.require_step()
        changes = []
        if step.pending and self._frozen_at:
            frozen_at = {batch: self._frozen(flags) for batch, flags in self._frozen_at.items()}
            frozen_at.setdefault(step.batch_number(), now["frozen"])
            listed = [(self._share_done(batch), frozen) for batch, frozen in frozen_at.items()]
            now["frozen"] = listed[0][1]
            changes = [later for earlier, later in itertools.pairwise(listed) if later[1] != earlier[1]]
        changes += self._to_replay
        enrolled = [names[parameter] for group in self._runtime.trained_groups() for parameter in group]
        if now == self._at_start and not changes and set(enrolled).isdisjoint(now["frozen"]):
            return None
        return now | {"enrolled": enrolled, "changes": [list(change) for change in changes]}

    def replay(self) -> None:
        """At the end of a batch, freeze and unfreeze what the saved run had by the same point of its accumulation."""
        while self._to_replay and self._to_replay[0][0] <= self._share_done(
            self._runtime.require_step().batch_number()
        ):
            self._freeze(self._to_replay.pop(0)[1])

    def fits(self, saved: dict[str, Any]) -> bool:
        """Whether each optimizer's groups are the first of those that it had in the saved run."""
        own = self._describe()["groups"]
        return len(own) == len(saved["groups"]) and all(
            a == b[: len(a)] for a, b in zip(own, saved["groups"], strict=True)
        )

    def resume(self, saved: dict[str, Any]) -> None:
        """Freeze, unfreeze and add groups as the saved run had. Collective."""
        runtime = self._runtime
        parameters = dict(self._model.named_parameters())
        for optimizer, groups in zip(self._optimizers, saved["groups"], strict=True):
            added = [[parameters[name] for name in names] for names in groups[len(optimizer.param_groups) :]]
            for group in added:
                optimizer.add_param_group({"params": group})
            if added:
                vars(optimizer)["add_param_group"] = functools.partial(
                    _add_unless_resumed, optimizer, list(map(set, added))
                )
        self._freeze(saved["frozen"])
        self._frozen_at = {}
        self._to_replay = list(saved["changes"])
        enrolled = {parameters[name] for name in saved["enrolled"]}
        if not all(runtime.layout(parameter).is_trained for parameter in enrolled):
            runtime.rebuild(enrolled)


def _add_unless_resumed(optimizer: Any, resumed: list[set[nn.Parameter]], group: dict[str, Any]) -> None:
    """A resumed run repeats the start of its epoch, and so may add a group that the checkpoint has brought."""
    given = group["params"]
    group["params"] = [given] if isinstance(given, nn.Parameter) else list(given)
    if {each[1] if isinstance(each, tuple) else each for each in group["params"]} not in resumed:
        type(optimizer).add_param_group(optimizer, group)
