"""Running a model's norms, rotary embeddings and gated MLPs on a card's fused kernels.

Each such module gets a forward of ours, once. It stays until the engine lets go of the model, so a layer that backward
runs again takes the same way, and the engine leaves it out of copies.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.authorship import HOOKS, OURS, global_hooks, hooks_of, is_users_hook, package_of
from fastnlp_ds.devices.fused import gate, norm, rotary
from fastnlp_ds.hf import formulas
from fastnlp_ds.zero.attributes import is_module_mark

_DONE = "ds_has_fused_kernels"  # named as an engine's marks are, so it goes with them


def use_kernels(model: nn.Module, device: torch.device) -> None:
    """Have a model that an engine holds use the kernels of its device from now on."""
    if _DONE in vars(model) or not norm.is_offered(device) or not any(map(is_module_mark, vars(model))):
        return
    kinds: dict[type[_Fused], Callable[[nn.Module], bool]] = {_Norm: formulas.is_rms_norm}
    if rotary.is_offered(device) and formulas.has_plain_angles(model):
        kinds[_Attention] = formulas.is_rotating
    if gate.is_offered(device):
        kinds[_Mlp] = formulas.is_gated_mlp
    for module in model.modules():
        for kind, fits in kinds.items():
            if fits(module):
                overrides.put_innermost(module, kind)
    vars(model)[_DONE] = True


class _Fused(overrides.Forward):
    """A forward that tries a kernel. It gives way to the compiler, and to a later patch of the module's class."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._recognised = type(module).forward
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Any:
        return types.MethodType(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.module).forward
        if torch.compiler.is_compiling() or forward is not self._recognised:
            return forward(self.module, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _Norm(_Fused):
    def _run(self, hidden_states: torch.Tensor) -> Any:
        output = norm.rms_norm(hidden_states, self.module.weight, self.module.variance_epsilon)
        return self.__wrapped__(hidden_states) if output is None else output


class _Attention(_Fused):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._rerouted = formulas.Rerouted(type(module), _rotate)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._rerouted.forward if self._rerouted.is_current() else self._recognised
        return forward(self.module, *args, **kwargs)


def _rotate(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rotated = rotary.rotate(*args) if len(args) == 4 and not kwargs else None
    return rotated or usual(*args, **kwargs)


class _Mlp(_Fused):
    """The linear layers run as they are, with their adapters and hooks. Only `act_fn` is passed over."""

    _needs_act_fn = True

    def _run(self, x: torch.Tensor) -> Any:
        module = self.module
        if torch._C._current_graph_task_id() < 0:  # a replay goes as forward did, even if a hook has come or gone
            self._needs_act_fn = _is_more_than_silu(module.act_fn)
        if self._needs_act_fn:
            return self.__wrapped__(x)
        gates = module.gate_proj(x)
        ups = module.up_proj(x)
        if gates.shape == ups.shape and gates.dtype == ups.dtype and gate.can_swiglu(gates, -1):
            return module.down_proj(gate.swiglu(torch.cat([gates, ups], -1), -1))
        return module.down_proj(module.act_fn(gates) * ups)


def _is_more_than_silu(activation: nn.Module) -> bool:
    if type(activation) not in formulas.silu_classes() or "forward" in vars(activation):
        return True
    if hooks_of(activation):
        _remove_engines_hooks(activation)
        if hooks_of(activation):
            return True
    return any(map(is_users_hook, global_hooks()))


def _remove_engines_hooks(activation: nn.Module) -> None:
    """It has no weight to gather. Stage 3 would still record its calls, and refuse ranks that differ in those."""
    for table in (getattr(activation, name) for name in HOOKS):
        for key in [key for key, hook in table.items() if package_of(hook) in ("deepspeed", OURS)]:
            del table[key]
