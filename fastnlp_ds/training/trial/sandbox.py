"""The torch function mode of a trial. It keeps the step from leaving traces, and notes what numbers would not show."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastnlp_ds.authorship import OURS, is_users
from fastnlp_ds.devices.accelerator import CPU, PACKAGES
from fastnlp_ds.tensors import is_raw
from fastnlp_ds.training.draws import DRAWS, is_one_decision
from fastnlp_ds.training.trial import fixed_draws
from fastnlp_ds.training.trial.mixing import Mixing
from fastnlp_ds.training.trial.snapshot import Snapshot
from fastnlp_ds.training.trial.writes import written_by
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, name_of, tensors_among

_PASSING_ON = {"torch", *PACKAGES, "typing_extensions", "wrapt", *sys.stdlib_module_names}  # a call to a group


class LossFound(BaseException):
    """Ends a trial's run where the script would go backward."""

    def __init__(self, loss: torch.Tensor) -> None:
        self.loss = loss


@dataclass
class Findings:
    """What a run has done, besides computing a loss."""

    mixing: dict[str, list[nn.Module]] = field(default_factory=dict)  # why, and in which modules
    operations: Mixing = field(default_factory=Mixing)
    weights_read: set[int] = field(default_factory=set)  # the ids of those that it has used outside the layers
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

    def __init__(self, weight_shapes: set[torch.Size], distortion: float = 1, *, keeps_dropout: bool = False) -> None:
        super().__init__()
        self.found = Findings()
        self.modules: list[nn.Module] = []
        self.in_step = False
        self.in_layer = False
        self.is_trusting = False  # within a layer of ours
        self.is_measuring = True
        self.on_use: Callable[[list[torch.Tensor]], None] = lambda _: None
        self.on_save: Callable[[torch.Tensor], None] = lambda _: None  # is told what a layer would keep for backward
        self.on_gradient_use: Callable[[list[torch.Tensor]], None] = lambda _: None  # hooked, kept or asked for
        self.decision: float | None = None  # between 0 and 1, what each draw of a single number is to give
        self.forbids_exchanges = False  # of the script's, where other ranks may not be in the same run
        self.snapshots: list[Snapshot] = []  # which are told before a tensor is changed
        self._weight_shapes = weight_shapes
        self._distortion = distortion
        self._keeps_dropout = keeps_dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if name == "register_hook" and not args[0].is_leaf and is_users(args[1]):  # it must see the big batch's
            self._mixes("the step hooks a gradient")
        if name == "retain_grad" or (name == "register_hook" and is_users(args[1])):
            self.on_gradient_use([args[0]])
        if name in NEEDS_NOTHING or is_raw():
            return func(*args, **kwargs)
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.found.calls_backward |= self.in_step
            raise LossFound(tensors_among(args[:1])[0])
        if func is torch.autograd.grad:
            return self._pretend_gradients(tensors_among(args[1]))
        if name in fixed_draws.DROPOUTS and not self._keeps_dropout:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and not self._keeps_dropout:
            args, kwargs = ((*args[:4], 0.0, *args[5:]), kwargs) if args[4:] else (args, kwargs | {"dropout_p": 0.0})

        given = tensors_among((args, kwargs))
        self.on_use(given)
        if not self.in_layer:
            self.found.weights_read.update(id(tensor) for tensor in given if isinstance(tensor, nn.Parameter))
        for tensor in written_by(name, args, kwargs):
            for snapshot in self.snapshots:
                snapshot.before_write(tensor)
        if self.is_trusting:
            result = func(*args, **kwargs)
        else:
            self._mixes(self.found.operations.before(name, args, kwargs, given))
            if self.found.operations.reads_total(name, given):
                self.found.reads_totals = True
                args = [self._distorted(arg) for arg in args]
            result = func(*args, **kwargs)
            self._mixes(self.found.operations.after(name, args, given, result, in_layer=self.in_layer))
        if isinstance(result, torch.Tensor) and not isinstance(result, nn.Parameter):
            if name in DRAWS:
                result = self._fix_draw(name, result, args, kwargs)
            self._note_bytes(result, given)
        return result

    def _pretend_gradients(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        self._mixes("the step calls torch.autograd.grad")
        self.on_gradient_use(inputs)
        self.found.differentiates_weights |= any(isinstance(tensor, nn.Parameter) for tensor in inputs)
        return tuple(torch.ones_like(tensor) for tensor in inputs)

    def _mixes(self, why: str | None) -> None:
        if why:
            self.found.mixing.setdefault(why, []).extend(self.modules)

    def _distorted(self, value: Any) -> Any:
        if self._distortion == 1 or not self.found.operations.is_total(value):
            return value
        scaled = value.detach().float() * self._distortion
        return scaled if value.is_floating_point() and value != value.round() else scaled.ceil().to(value.dtype)

    def _fix_draw(self, name: str, drawn: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        is_decision = is_one_decision(drawn)
        self.found.num_decisions += is_decision
        self.found.draws_on_host |= not is_decision and drawn.device.type == CPU
        if name in fixed_draws.ELEMENTWISE and is_decision and self.decision is not None:
            return fixed_draws.fixed(name, drawn, args, kwargs, self.decision)
        if name not in fixed_draws.ELEMENTWISE or not drawn.ndim:
            return drawn
        return fixed_draws.fixed(name, drawn, args, kwargs)

    def _note_bytes(self, result: torch.Tensor, given: list[torch.Tensor]) -> None:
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
        if self.found.calls_distributed and self.forbids_exchanges:
            raise RuntimeError("This trial cannot call torch.distributed.")


class NothingSaved(RuntimeError):
    """Backward has entered a layer."""


def saving_nothing(on_save: Callable[[torch.Tensor], None]) -> AbstractContextManager[None]:
    """A block whose graph keeps no tensor, so that it takes the memory of an evaluation."""

    def unpack(_: None) -> torch.Tensor:
        raise NothingSaved

    return torch.autograd.graph.saved_tensors_hooks(on_save, unpack)


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
