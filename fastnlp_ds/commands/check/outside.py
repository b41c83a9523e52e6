"""What a script trains outside its model, under names that are the same in both runs. It imports no torch by itself."""

import os
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastnlp_ds.authorship import OURS

if TYPE_CHECKING:
    from torch import Tensor

_optimizers: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_made_at: Counter[str] = Counter()


def note_optimizer(original: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
    """Wrap `Optimizer.__init__`, and name each of the script's optimizers by the line that makes it."""
    original(*args, **kwargs)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    frame = next(frame for frame in frames if frame.f_code.co_name not in ("__init__", "__call__"))
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in (OURS, "deepspeed"):
        place = f"{type(optimizer).__name__} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        _made_at[place] += 1
        _optimizers[place + (f" (no. {_made_at[place]})" if _made_at[place] > 1 else "")] = optimizer


def parameters_of(optimizer: Any) -> list["Tensor"]:
    """Those of all its groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Outside:
    """The parameters of the script's optimizers that are not the model's.

    :param before_step: gets the name of each that is about to be stepped with a gradient.
    """

    def __init__(self, model: Any, before_step: Callable[[str], None]) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self.parameters: dict[str, Tensor] = {}
        self._model = model
        self._before_step = before_step
        register_optimizer_step_pre_hook(self._on_step)

    def find_new(self) -> dict[str, "Tensor"]:
        """Those that are not among `parameters` yet."""
        known = {*self._model.parameters(), *self.parameters.values()}
        names: dict[Tensor, str] = {}
        for place, optimizer in list(_optimizers.items()):
            for number, parameter in enumerate(parameters_of(optimizer), 1):
                if parameter not in known:
                    names.setdefault(parameter, f"parameter {number} of the {place}")
        return {name: parameter for parameter, name in names.items()}

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        stepped = set(parameters_of(optimizer))
        for name, parameter in self.parameters.items():
            if parameter in stepped and parameter.grad is not None:
                self._before_step(name)
