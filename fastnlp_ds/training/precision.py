"""The floating-point types in which a model runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.authorship import package_of
from fastnlp_ds.config.presets import Config
from fastnlp_ds.config.resolve import DTYPES, precision_of
from fastnlp_ds.hf import quantized
from fastnlp_ds.hf.trial import rounds_coarsely
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training import unrounded
from fastnlp_ds.training.unrounded import LOW, WIDE, Unrounded
from fastnlp_ds.zero.forward import Call


def in_present_autocast(compute: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`compute`, made to run under the autocast of this moment whenever it is called."""
    kind = device.type
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    return autocast(compute)  # type: ignore[no-any-return]


@dataclass
class Precision:
    """Runs the passes of a model whose weights have `dtype`: under autocast, or with its wide tensors unrounded."""

    dtype: torch.dtype
    autocast: torch.dtype | None = None
    of_layers: set[torch.dtype] = field(default_factory=set)  # those in which 4-bit layers compute
    _has_wide_tensors: bool = False
    _marks_new: bool = False  # which slows every operation, and which the buffers of torch and Transformers do not need
    _rnns: list[nn.RNNBase] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config) -> "Precision":
        """The precision that a config asks for."""
        name = precision_of(config)
        return cls(DTYPES[name], DTYPES[name.removesuffix("-mixed")] if name.endswith("-mixed") else None)

    def is_coarse(self, device: torch.device) -> bool:
        """Whether a pass has fewer digits than fp32, so that a trial must allow more."""
        return rounds_coarsely([self.dtype, self.autocast, *self.of_layers], device)

    def autocasting(self, device: torch.device) -> AbstractContextManager[Any]:
        """The autocast block of a pass. One that the user has entered holds, although the engine switches it off."""
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else self.autocast
        return nullcontext() if dtype is None else torch.autocast(device.type, dtype)

    def rounding(self) -> AbstractContextManager[Any]:
        """A block in which layers round their inputs. A backward pass needs it too, as it may run them again."""
        return unrounded.rounding_for_layers(self._rnns) if self._has_wide_tensors else nullcontext()

    def applied(self, call: Call, device: torch.device) -> Call:
        """`call`, made to run in this precision."""
        autocast = self.autocasting(device)

        def run(batch: Any) -> Any:
            given = tensors_in(batch) if self.dtype in LOW else []
            marked = {id(tensor): unrounded.as_unrounded(tensor) for tensor in given if tensor.dtype in WIDE}
            self._has_wide_tensors |= bool(marked)
            with autocast, self.rounding(), unrounded.MarkingNew() if marked or self._marks_new else nullcontext():
                outputs = call(map_tensors(batch, lambda t: marked.get(id(t), t)) if marked else batch)
            if torch.is_grad_enabled() or not marked:
                return outputs
            # A metric refuses a name that both the batch and the outputs have, unless it is the same object.
            originals = {id(marked[id(tensor)]): tensor for tensor in given if id(tensor) in marked}
            return map_tensors(outputs, lambda t: originals.get(id(t), t))

        return run

    @staticmethod
    def cast_outputs(outputs: Any) -> Any:
        """Widen 16-bit tensors to fp32, which metrics need."""
        return map_tensors(outputs, lambda t: t.float() if t.dtype in LOW else unrounded.plain(t))

    def check_model(self, model: nn.Module, *, held: bool) -> None:
        """Raise unless the model can be trained. `held` says that an earlier engine will give it back in fp32."""
        quantized.check(model)
        packed = {layer.weight for layer in quantized.layers_of(model).values()}
        dtypes = {parameter.dtype for parameter in model.parameters() if parameter not in packed}
        if odd := dtypes & {torch.float64, torch.complex64, torch.complex128}:
            raise ValueError(f"DeepSpeed cannot train {messages.some(odd)} parameters. Call model.float() first.")
        if self.dtype not in LOW and not self.autocast and not held and (low := dtypes & set(LOW)):
            messages.warn(
                f"The model has {messages.some(low)} parameters, and they are trained in fp32, the default. "
                f"Pass deepspeed_kwargs={{'precision': 'bf16'}} or 'fp16' to keep 16 bits."
            )

    def cast_buffers(self, model: nn.Module) -> None:
        """Give 16-bit buffers the type of the weights, or fp32 if they are running statistics. Wide ones stay."""
        for module in model.modules():
            dtype = torch.float32 if getattr(module, "track_running_stats", False) else self.dtype
            for buffer in module.buffers(recurse=False):
                buffer.data = buffer.data.to(dtype) if buffer.dtype in LOW else buffer.data

    def mark_buffers(self, model: nn.Module) -> Callable[[], None]:
        """Let the wide buffers of a 16-bit model meet its weights. Returns the function that undoes that."""
        if self.dtype not in LOW:
            return lambda: None
        self._rnns = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        for module in model.modules():
            for buffer in module.buffers(recurse=False):
                if type(buffer) is torch.Tensor and buffer.dtype in WIDE:
                    buffer.__class__ = Unrounded
                    self._has_wide_tensors = True
                    self._marks_new |= package_of(type(module)) not in ("torch", "transformers")

        def undo() -> None:
            for buffer in model.buffers():
                if isinstance(buffer, Unrounded):
                    buffer.__class__ = torch.Tensor  # type: ignore[assignment]

        return undo
