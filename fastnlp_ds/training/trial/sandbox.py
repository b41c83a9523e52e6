"""The torch function mode of a trial. It keeps the step from leaving traces, and notes what numbers would not show."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds.authorship import OURS
from fastnlp_ds.devices.accelerator import CPU, PACKAGES
from fastnlp_ds.tensors import is_raw
from fastnlp_ds.training.draws import DRAWS, is_one_decision
from fastnlp_ds.training.trial import fixed_draws
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.writes import written_by
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, name_of, tensors_among

_ORDERING = {"topk": 2, "sort": 1, "argsort": 1, "kthvalue": 2, "median": 1, "quantile": 2}  # where `dim` is
_SELECTING = {"__getitem__", "select", "all", "max", "min", "amax", "amin", "argmax", "argmin"}
_PASSING_ON = {"torch", *PACKAGES, "typing_extensions", "wrapt", *sys.stdlib_module_names}  # a call to a group
_READING = {"item", "tolist", "__int__", "__float__", "__bool__"}
_COMPARING = {name for kind in ("gt", "ge", "lt", "le", "eq", "ne") for name in (kind, f"__{kind}__")}


class LossFound(BaseException):
    """Ends a trial's run where the script would go backward."""

    def __init__(self, loss: torch.Tensor) -> None:
        self.loss = loss


@dataclass
class Findings:
    """What a run has done, besides computing a loss."""

    mixing: dict[str, list[nn.Module]] = field(default_factory=dict)  # why, and in which modules
    calls_backward: bool = False
    differentiates_weights: bool = False
    calls_distributed: bool = False
    reads_totals: bool = False  # whether a sum or a mean has been compared, or has gone to the host
    num_decisions: int = 0  # draws of a single number from torch's generators
    draws_on_host: bool = False  # of more than a single number
    num_bytes: int = 0  # of all the tensors that it has made
    largest_bytes: int = 0
    kept_bytes: int = 0  # of those that need a gradient, while `is_measuring`


class Sandbox(TorchFunctionMode):
    """Watches one run. `modules` are those that are running, and `in_step` says whether `train_step` is.

    :param distortion: multiplies each sum or mean that the step compares or reads, to show if it branches on one.
    """

    def __init__(self, weight_shapes: set[torch.Size], distortion: float = 1) -> None:
        super().__init__()
        self.found = Findings()
        self.modules: list[nn.Module] = []
        self.in_step = False
        self.is_trusting = False  # within a layer of ours
        self.is_measuring = True
        self.on_use: Callable[[list[torch.Tensor]], None] = lambda _: None
        self.snapshots: list[Snapshot] = []  # which are told before a tensor is changed
        self._weight_shapes = weight_shapes
        self._distortion = distortion
        self._totals = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name in NEEDS_NOTHING or is_raw():
            return func(*args, **kwargs)
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.found.calls_backward |= self.in_step
            raise LossFound(tensors_among(args[:1])[0])
        if func is torch.autograd.grad:
            return self._pretend_gradients(tensors_among(args[1]))
        if name in fixed_draws.DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})

        given = tensors_among((args, kwargs))
        self.on_use(given)
        for tensor in written_by(name, args, kwargs):
            for snapshot in self.snapshots:
                snapshot.before_write(tensor)
        if not self.is_trusting:
            self._note_mixing(name, args, kwargs, given)
            if (name in _READING or name in _COMPARING) and any(tensor in self._totals for tensor in given):
                self.found.reads_totals = True
                args = [self._distorted(arg) for arg in args]
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not isinstance(result, nn.Parameter):
            if name in DRAWS:
                result = self._fix_draw(name, result, args, kwargs)
            self._note_result(name, result, given)
        return result

    def _pretend_gradients(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        self._mixes("the step calls torch.autograd.grad")
        self.found.differentiates_weights |= any(isinstance(tensor, nn.Parameter) for tensor in inputs)
        return tuple(torch.ones_like(tensor) for tensor in inputs)

    def _mixes(self, why: str) -> None:
        self.found.mixing.setdefault(why, []).extend(self.modules)

    def _note_mixing(self, name: str, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]) -> None:
        """A few rows would not show these: the hardest 40 tokens are all of them."""
        if name in _ORDERING and given[0].is_floating_point() and given[0].ndim:
            dim = [*args[_ORDERING[name] :], kwargs.get("dim", -1 if name.endswith(("topk", "sort", "value")) else 0)][
                0
            ]
            if math.prod(given[0].shape[: (dim or 0) % given[0].ndim]) == 1:
                self._mixes(f"the step calls {name} along the batch")
        elif name == "roll" and [*args[2:], kwargs.get("dims")][0] in (0, None, (0,), [0]):
            self._mixes("the step calls roll along the batch")
        elif name == "randperm":
            self._mixes("the step shuffles")
        elif given and given[0] in self._totals:
            has_ceiling = name.startswith(("clamp", "clip")) and [*args[2:], kwargs.get("max")][0] is not None
            if has_ceiling or name in ("minimum", "clamp_max") or (name == "min" and len(given) > 1):
                self._mixes("the step limits a sum or a mean over the batch")

    def _distorted(self, value: Any) -> Any:
        if self._distortion == 1 or not isinstance(value, torch.Tensor) or value not in self._totals:
            return value
        scaled = value.detach().float() * self._distortion
        return scaled if value.is_floating_point() and value != value.round() else scaled.ceil().to(value.dtype)

    def _fix_draw(self, name: str, drawn: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        is_decision = is_one_decision(drawn)
        self.found.num_decisions += is_decision
        self.found.draws_on_host |= not is_decision and drawn.device.type == CPU
        if name not in fixed_draws.ELEMENTWISE or not drawn.ndim:
            return drawn
        return fixed_draws.fixed(name, drawn, args, kwargs)

    def _note_result(self, name: str, result: torch.Tensor, given: list[torch.Tensor]) -> None:
        if not result.ndim and not self.is_trusting and (result.dtype != torch.bool or name == "any"):
            is_total = name not in _SELECTING and any(tensor.ndim for tensor in given)
            if is_total or any(tensor in self._totals for tensor in given):
                self._totals[result] = True
        is_new = not result._is_view() and all(result is not tensor for tensor in given)
        if is_new and result.layout is torch.strided and result.shape not in self._weight_shapes:
            found = self.found
            found.num_bytes += result.nbytes
            found.largest_bytes = max(found.largest_bytes, result.nbytes)
            found.kept_bytes += result.nbytes * (self.is_measuring and result.requires_grad)

    def note_exchange(self) -> None:
        """Note a call to a process group, unless it is this package's or DeepSpeed's."""
        frame: Any = sys._getframe(2)
        while frame and (frame.f_code.co_name == "__torch_function__" or _package(frame) in _PASSING_ON):
            frame = frame.f_back
        self.found.calls_distributed |= bool(frame) and _package(frame) not in (OURS, "deepspeed")


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
