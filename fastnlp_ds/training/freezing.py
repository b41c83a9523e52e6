"""Following a run that unfreezes parameters or adds groups, and doing the same when it is resumed."""

import functools
from typing import Any

from torch import nn

from .. import messages
from ..distributed import consistency
from ..parallel import tables, tensor
from ..zero import user_optimizer


class Freezing:
    """Has a runtime's engine rebuilt when there is more to train. A parameter that is frozen again stays in it."""

    def __init__(self, runtime: Any) -> None:
        self._runtime, self._model = runtime, runtime.model
        self._at_start = self._describe() if runtime.optimizer else {}
        self._frozen: set[nn.Parameter] = set()  # as the accumulation began, from where a resume would replay it

    def _describe(self) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        groups = [[[names.get(p) for p in g["params"]] for g in each.param_groups] for each in self._runtime.optimizer]
        return {"frozen": [name for parameter, name in names.items() if not parameter.requires_grad], "groups": groups}

    def follow(self) -> None:
        """Take on any parameter that has become trainable. Collective, if there is one."""
        runtime, layout = self._runtime, self._runtime.zero.layout
        held = runtime.optimizer.by_parameter()
        if not runtime.step.pending:
            self._frozen = {parameter for parameter in self._model.parameters() if not parameter.requires_grad}
        if any(p.requires_grad and layout.holder(p) not in layout.pieces for p in held):
            self._check(held)
            runtime.rebuild(set())
        elif not held.keys().isdisjoint(runtime.zero.idle):  # added, and still frozen
            runtime.zero.idle = [parameter for parameter in runtime.zero.idle if parameter not in held]

    def _check(self, held: dict[nn.Parameter, Any]) -> None:
        runtime = self._runtime
        if runtime.zero.adopted:
            raise RuntimeError(
                "Parameters were unfrozen or added to the optimizer, and an engine that you initialised would never "
                "update them. Pass the Trainer the model itself."
            )
        if consistency.compare("the unfreezing of parameters", self._describe()).differing:
            raise RuntimeError("The ranks have unfrozen or added different parameters. Do the same on every rank.")
        user_optimizer.check(runtime.optimizer, self._model)
        tables.check(self._model, runtime.optimizer)
        tensor.check_optimizers(self._model, runtime.split.plan, runtime.optimizer)
        if piled := [name for name, p in self._model.named_parameters() if p in held and p in runtime.step.left_out]:
            raise RuntimeError(
                f"{messages.some(piled)} joined an optimizer after being trainable outside it, so PyTorch would step "
                f"them on all the gradients that have piled up. Keep them frozen until then, or call zero_grad() on "
                f"their module as you add them."
            )
        for expert in dict.fromkeys(runtime.layers.experts.sets.values()):
            if len({(member.requires_grad, held.get(member)) for member in expert.members}) > 1:
                raise RuntimeError("Spread experts must be unfrozen together. Do that, or pass expert_parallel_size=1.")

    def state(self) -> dict[str, Any] | None:
        """What a resumed run must repeat, or None if the run has changed nothing."""
        now, names = self._describe(), {p: name for name, p in self._model.named_parameters()}
        if self._runtime.step.pending:
            now["frozen"] = [name for parameter, name in names.items() if parameter in self._frozen]
        enrolled = [names[parameter] for group in self._runtime.trained_groups() for parameter in group]
        if now == self._at_start and set(enrolled).isdisjoint(now["frozen"]):
            return None
        return now | {"enrolled": enrolled}

    def fits(self, saved: dict[str, Any]) -> bool:
        """Whether each optimizer's groups are the first of those that it had in the saved run."""
        own = self._describe()["groups"]
        return len(own) == len(saved["groups"]) and all(
            a == b[: len(a)] for a, b in zip(own, saved["groups"], strict=True)
        )

    def resume(self, saved: dict[str, Any]) -> None:
        """Freeze, unfreeze and add groups as the saved run had. Collective."""
        runtime, parameters = self._runtime, dict(self._model.named_parameters())
        for optimizer, groups in zip(runtime.optimizer, saved["groups"], strict=True):
            added = [[parameters[name] for name in names] for names in groups[len(optimizer.param_groups) :]]
            for group in added:
                optimizer.add_param_group({"params": group})
            if added:
                optimizer.add_param_group = functools.partial(_add_unless_resumed, optimizer, list(map(set, added)))
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in saved["frozen"])
        enrolled = {parameters[name] for name in saved["enrolled"]}
        if not all(runtime.zero.layout.holder(parameter) in runtime.zero.layout.pieces for parameter in enrolled):
            runtime.rebuild(enrolled)


def _add_unless_resumed(optimizer: Any, resumed: list[set[nn.Parameter]], group: dict[str, Any]) -> None:
    """A resumed run repeats the start of its epoch, and so may add a group that the checkpoint has brought."""
    given = group["params"]
    group["params"] = [given] if isinstance(given, nn.Parameter) else list(given)
    if {each[1] if isinstance(each, tuple) else each for each in group["params"]} not in resumed:
        type(optimizer).add_param_group(optimizer, group)
