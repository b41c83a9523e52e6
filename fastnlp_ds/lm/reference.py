"""DPO's reference, which is the model as it was given: making it, running it, and finding it in saved weights."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import modules_of
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.hf.adapters import is_adapters
from fastnlp_ds.hf.models import adapters_of
from fastnlp_ds.hf.names import without_wrappers
from fastnlp_ds.training.full_tensors.sources import runtime_of
from fastnlp_ds.zero.attributes import shard_of
from fastnlp_ds.zero.parallel.slices import slice_of
from fastnlp_ds.zero.parameters import own_class
from fastnlp_ds.zero.stage3 import sharded_init

NAME = "reference"  # of DPO's attribute, and so the start of its keys in a state dict
_IS_BARE = f"{NAME}._extra_state"


def copy_of(model: nn.Module) -> nn.Module:
    """A reference that is the model as it is now. With an adapter it copies only what can change."""
    with sharded_init.reopened(model):
        if adapters_of(model) or any(map(_has_function_for_forward, model.modules())):
            return AdapterCopy(model)
        return copy.deepcopy(model, {id(p): _frozen_copy(p) for p in model.parameters() if _is_in_engine(p)})


def _has_function_for_forward(module: nn.Module) -> bool:
    """As after `module.forward = torch.compile(module.forward)`. In a copy, that would still run the original."""
    return inspect.isfunction(overrides.beneath_ours(vars(module).get("forward")))


def _is_in_engine(parameter: nn.Parameter) -> bool:
    """Whether an earlier Trainer still holds it, perhaps sharded or rounded. A callback is shown whole weights."""
    is_held = runtime_of(parameter) is not None and own_class(parameter) is nn.Parameter
    return is_held and not (collectives.alone() or in_user_code())


def _frozen_copy(parameter: nn.Parameter) -> nn.Parameter:
    if _is_in_engine(parameter):
        return nn.Parameter(runtime_of(parameter).layout(parameter).whole_weight().to(CPU), False)
    return nn.Parameter(parameter.detach().clone(), False)


class AdapterCopy(nn.Module):
    """Frozen copies of a model's adapters, and of any other weights that it trains. The rest it shares with the model.

    They lie outside the model, so peft never saves or merges them. An engine shards them as it does any parameter.
    """

    is_saved_with_trained = True  # so `trainable_only` keeps it, since the frozen model does not tell what it was

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.is_bare = False  # whether the reference is the model with its adapter off, as in older checkpoints
        self._places: list[tuple[nn.Module, str, str]] = []  # a module, its name for a weight, and the copy's name
        names = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or (adapters_of(model) and is_adapters(model, name)):
                names[parameter] = without_wrappers(name).replace(".", "-")
                self.register_parameter(names[parameter], _frozen_copy(parameter))
        for module in model.modules():
            self._places += [(module, name, names[p]) for name, p in module._parameters.items() if p in names]

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.is_bare)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.is_bare = bool(state)

    def originals(self) -> dict[Any, str]:
        """The name of each weight's copy. It reads past stage 3's dicts of parameters, which would gather them."""
        return {dict.get(module._parameters, name): own for module, name, own in self._places}

    def frozen_copies(self) -> dict[Any, Any]:
        """Each weight's copy. A rank needs them to run its experts for another rank's pass of the reference."""
        return {weight: dict.get(self._parameters, own) for weight, own in self.originals().items()}

    def forward(self, model: Any, run: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        """`run(model)` with the copies in place. As this is a module's forward, stage 3 gathers them all at once."""
        with overrides.evaluation_mode(model):
            if self.is_bare:
                with _adapter_off(model):
                    return run(model)
            self._check_the_rest_is_frozen(model)
            with self._in_place():
                return run(model)

    def _check_the_rest_is_frozen(self, model: nn.Module) -> None:
        copied = self.originals()
        others = (p for m in modules_of(model) for p in m._parameters.values() if p is not None and p not in copied)
        if trained := {parameter for parameter in others if parameter.requires_grad}:
            names = [name for name, parameter in model.named_parameters() if parameter in trained]
            raise RuntimeError(
                f"{messages.some(names, 3)} became trainable after DPO was made, so the reference has no copy of them, "
                f"and would change as they do. Have them trainable as you make DPO, or pass it a reference."
            )

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        """Stage 3 must find the same parameters in a module at each call, so there an attribute hides each one."""
        replaced = []
        hiding = []
        try:
            for module, name, own in self._places:
                parameter = dict.__getitem__(module._parameters, name)
                assert parameter is not None
                values = getattr(self, own)
                if values.dtype != parameter.dtype:
                    values = values.to(parameter.dtype)
                if (part := slice_of(parameter)) and not part.is_exchanged:  # experts take their own part
                    values = part.stand_in(values)
                if shard_of(parameter) is parameter:
                    replaced.append((module, name, parameter))
                    module._parameters[name] = values
                else:
                    hiding.append((module, name))
                    vars(module)[name] = values
            yield
        finally:
            for module, name, parameter in replaced:
                module._parameters[name] = parameter
            for module, name in hiding:
                del vars(module)[name]


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in model.parameters():  # peft unfreezes the whole adapter as it comes back on
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
        if hasattr(model, "disable_adapter"):
            stack.enter_context(model.disable_adapter())
        else:
            model.disable_adapters()
            stack.callback(model.enable_adapters)
        yield


def is_its_key(key: str) -> bool:
    """Whether a key of a state dict, or of its `_metadata`, belongs to a reference."""
    return key.partition(".")[0] == NAME


def entries_like(reference: nn.Module, model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that make a reference from `copy_of` the model which `state` holds."""
    saved = {key.removeprefix("model."): value for key, value in state.items() if key.startswith("model.")}
    if not isinstance(reference, AdapterCopy):
        own = reference.state_dict(keep_vars=True)
        return {f"{NAME}.{key}": value for key, value in saved.items() if key in own}
    originals = reference.originals()
    keys = {key: originals[p] for key, p in model.named_parameters(remove_duplicate=False) if p in originals}
    entries = {f"{NAME}.{own}": saved[key] for key, own in keys.items() if key in saved}
    return entries and entries | {_IS_BARE: torch.tensor(False)}


def entries_for_bare_model() -> dict[str, Any]:
    """The entries that an adapter's DPO checkpoint lacks, if it is from before they held their reference."""
    return {_IS_BARE: torch.tensor(True)}
