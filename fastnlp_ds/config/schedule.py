"""The `optimizer` and `scheduler` sections of a config, reconciled with the Trainer's own."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime import lr_schedules

from fastnlp_ds import overrides
from fastnlp_ds.config.optimizers import Lamb, UncorrectedAdam
from fastnlp_ds.config.presets import AUTO, Config
from fastnlp_ds.messages import suggestion, warn_once

_OPTIMIZERS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
} | {"lamb": Lamb}
_SCHEDULERS = {
    **{name: getattr(torch.optim.lr_scheduler, name) for name in torch.optim.lr_scheduler.__all__},
    **{name: getattr(lr_schedules, name) for name in lr_schedules.VALID_LR_SCHEDULES},
}
_BESIDE_MUON = ("muon_lr", "adam_lr", "betas")
_OTHER_ADAMS = ("fusedadam", "cpuadam", "cpu_adam", "deepspeedcpuadam")
_COMPRESSED_ADAMS = ("onebitadam", "zerooneadam")
_COMPRESSION_KEYS = re.compile(r"cuda_aware|comm_backend_name|(var_)?freeze_step|var_update_scaler|local_step_\w+")
_DEEPSPEED_ADAM_KEYS = (
    "adam_w_mode",
    "adamw_mode",
    "bias_correction",
    "torch_adam",
    "set_grad_none",
    "fp32_optimizer_states",
)


def optimizer_recipe(section: Config) -> tuple[Callable[..., torch.optim.Optimizer], dict[str, Any]]:
    """The torch class and arguments that compute what DeepSpeed would for this section, with no compiler."""
    name = str(section.get("type")).lower()
    params = {key: value for key, value in section.get("params", {}).items() if value != AUTO}
    if name in _COMPRESSED_ADAMS:
        warn_once(f"The config's {section['type']} runs as Adam, since compressing gradients changes the result.")
        params = {key: value for key, value in params.items() if not _COMPRESSION_KEYS.fullmatch(key)}
    name = "adam" if name in (*_OTHER_ADAMS, *_COMPRESSED_ADAMS) else name
    if name not in _OPTIMIZERS:
        raise ValueError(
            f"The config's optimizer type {section.get('type')!r} is not Lamb or one of torch's. "
            f"{suggestion(name, _OPTIMIZERS)} For any other, build it and pass it as `optimizers`."
        )
    kind: Any = _OPTIMIZERS[name]
    if name in ("adam", "adamw"):
        own = {key: params.pop(key) for key in _DEEPSPEED_ADAM_KEYS if key in params}
        # DeepSpeed's "Adam" is AdamW unless told otherwise.
        decoupled = name == "adamw" or bool(own.get("adam_w_mode", own.get("adamw_mode", True)))
        kind = torch.optim.AdamW if decoupled else torch.optim.Adam
        params.setdefault("weight_decay", 0.0)
        if not own.get("bias_correction", True):
            params = {key: value for key, value in params.items() if (key, value) != ("amsgrad", False)}
            kind = UncorrectedAdam
            params["adam_w_mode"] = decoupled
    beside_muon = _BESIDE_MUON if name == "muon" else ()
    _check_arguments("optimizer", kind, {key: v for key, v in params.items() if key not in beside_muon})
    return kind, {key: tuple(v) if isinstance(v, list) else v for key, v in params.items()}


def new_optimizers(section: Config, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Build what a section names. Muon takes the hidden layers' matrices, as in DeepSpeed, and AdamW the rest."""
    kind, arguments = optimizer_recipe(section)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if kind is not _OPTIMIZERS.get("muon"):
        return [kind(list(trained.values()), **arguments)]
    matrices = {p for name, p in trained.items() if len(getattr(p, "ds_shape", p.shape)) == 2 and "lm_head" not in name}
    matrices -= {module.weight for module in model.modules() if hasattr(module, "num_embeddings")}
    hidden = [parameter for parameter in trained.values() if parameter in matrices]
    rest = [parameter for parameter in trained.values() if parameter not in matrices]
    shared = {"weight_decay": arguments.pop("weight_decay", 0.0)}
    rates = [{"lr": arguments.pop(key, arguments.get("lr", 1e-3))} for key in ("muon_lr", "adam_lr")]
    adam = {key: arguments.pop(key) for key in ("betas", "eps") if key in arguments}
    recipes: Any = [(kind, hidden, arguments | shared | rates[0]), (torch.optim.AdamW, rest, adam | shared | rates[1])]
    return [make(parameters, **settings) for make, parameters, settings in recipes if parameters]


def fill_optimizer(section: Config, optimizer: Any) -> list[str]:
    """Fill the section's "auto" values in place, and return its conflicts with the Trainer's optimizer."""
    kind, stated = optimizer_recipe(section)
    params = section.setdefault("params", {})
    if optimizer is None:
        if params.get("lr") == AUTO:
            return ["optimizer.params.lr is 'auto', but `optimizers` is None. Write the rate, or pass an optimizer."]
        section["params"] = {key: value for key, value in params.items() if value != AUTO}
        return []

    conflicts = []
    undecayed = not any(group.get("weight_decay") for group in optimizer.param_groups)
    same_algorithm = {kind, type(optimizer)} == {torch.optim.Adam, torch.optim.AdamW} and undecayed
    if type(optimizer) is not kind and not same_algorithm:
        conflicts.append(
            f"optimizer: the Trainer has {type(optimizer).__name__}, and the config's {section['type']!r} is "
            f"{getattr(kind, '__name__', kind)}. Pass optimizers=None, or remove the config's section."
        )
    for key, value in list(params.items()):
        own = [group[key] for group in optimizer.param_groups if key in group]
        if key == "lr":  # a scheduler built earlier has already changed it
            own = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        if value == AUTO and own:
            params[key] = own[0]
        elif value == AUTO:
            del params[key]
        elif own and key in stated and stated[key] not in own:
            conflicts.append(f"optimizer.params.{key}: the Trainer's optimizer has {own[0]}, and the config {value}.")
    return conflicts


def new_scheduler(section: Config, optimizer: Any) -> Any:
    """Build what a `scheduler` section names."""
    kind: Any = _scheduler_class(section)
    if section["params"].get("warmup_num_steps") != 0:
        return kind(optimizer, **section["params"])
    return type(kind.__name__, (_WithoutWarmUp, kind), {})(optimizer, **section["params"] | {"warmup_num_steps": 1})


class _WithoutWarmUp:
    """Starts one of DeepSpeed's schedules at its full rate. By itself it would warm up for two steps or more."""

    def get_lr(self: Any) -> Any:
        step = self.last_batch_iteration + 1
        rates = super().get_lr  # type: ignore[misc]
        is_cosine = isinstance(self, lr_schedules.WarmupCosineLR)  # which counts a step further than the others
        if is_cosine and not step:
            return list(self.org_lrs)
        with (
            overrides.attribute(self, "warmup_num_steps", 0),
            overrides.attribute(self, "last_batch_iteration", step - is_cosine),
        ):
            return rates()


def _scheduler_class(section: Config) -> Callable[..., Any]:
    """The class that a `scheduler` section names."""
    if section.get("type") not in _SCHEDULERS:
        kind = section.get("type")
        raise ValueError(f"Unknown scheduler type {kind!r} in the config. {suggestion(kind, _SCHEDULERS)}")
    found: Callable[..., Any] = _SCHEDULERS[section["type"]]
    return found


def fill_scheduler(section: Config, rates: list[float], num_steps: int | None) -> list[str]:
    """Fill the section's "auto" values in place, and return the keys that nothing can fill."""
    params = section.setdefault("params", {})
    _check_arguments("scheduler", _scheduler_class(section), params, complete=True)
    known = {
        "warmup_min_lr": 0.0,
        "warmup_max_lr": rates[0] if len(set(rates)) == 1 else rates,
        "warmup_num_steps": 0,  # the Trainer has no warm-up of its own
        "total_num_steps": num_steps,
    }
    problems = []
    for key, value in params.items():
        if value == AUTO and known.get(key) is None:
            problems.append(f"scheduler.params.{key} is 'auto', but the Trainer has no such value. Write a number.")
        elif value == AUTO:
            params[key] = known[key]
        elif key.endswith("_steps") and isinstance(value, float) and value.is_integer():
            params[key] = int(value)
    return problems


def _check_arguments(section: str, kind: Callable[..., Any], params: Config, *, complete: bool = False) -> None:
    accepted = dict(list(inspect.signature(kind).parameters.items())[1:])
    for key, value in params.items():
        if key not in accepted:
            raise ValueError(f"Unknown config key '{section}.params.{key}'. {suggestion(key, accepted)}")
        default = accepted[key].default
        items = value if isinstance(value, list) else [] if value == AUTO else [value]
        is_needed = section == "optimizer" or key in ("warmup_min_lr", "warmup_num_steps")
        is_missing = is_needed and None in items and not (isinstance(default, tuple) and None in default)
        if type(default) in (int, float, tuple) and (is_missing or any(isinstance(x, str) or x is True for x in items)):
            raise ValueError(f"The config key '{section}.params.{key}' cannot be {json.dumps(value)}. Write its value.")
    for name, parameter in accepted.items():
        if complete and parameter.default is parameter.empty and name not in params:
            raise ValueError(f"The config's {section} needs '{section}.params.{name}'. Add it.")
