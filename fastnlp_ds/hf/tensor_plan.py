"""Which layers tensor parallelism splits, and how: a Transformers model's own plan, checked against the model."""

import enum
import re
from typing import Any

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.hf import quantized
from fastnlp_ds.hf.models import transformers_models

INSTEAD = "Leave tensor_parallel out: strategy 'deepspeed_stage_3' shards the weights of any model."


class Style(enum.Enum):
    """How a layer is split. The values are Transformers' names."""

    COLUMNS = "colwise"  # each rank computes some of the outputs
    GATHERED_COLUMNS = "colwise_gather_output"
    ROWS = "rowwise"  # each rank has some of the inputs, and the results are summed
    SCATTERED_ROWS = "rowwise_split_input"
    VOCABULARY = "embedding_rowwise"

    @property
    def dim(self) -> int:
        """The dimension along which the layer's weight is cut."""
        return int(self in (Style.ROWS, Style.SCATTERED_ROWS))


Plan = dict[Any, Style]
"""By linear layer or embedding."""

_STYLES = {style.value: style for style in Style}
_STYLES |= {"colwise_rep": Style.GATHERED_COLUMNS, "rowwise_rep": Style.SCATTERED_ROWS}


def plan_for(model: Any, size: int) -> Plan:
    """The layers to split over `size` ranks. Raises if the model cannot be split so."""
    adapters = (config for module in model.modules() for config in (vars(module).get("_peft_config") or {}).values())
    if any(config.peft_type == "PREFIX_TUNING" for config in adapters):
        raise ValueError(f"A tuned prefix holds keys for all heads, and tensor_parallel cannot cut it. {INSTEAD}")
    plan: Plan = {}
    for part in transformers_models(model):
        own = _own_plan(part)
        if any(style.dim for style in own.values()):  # or it names only the head
            _check_heads(part, own, size)
            plan |= own
    if not plan:
        names = [type(part).__name__ for part in transformers_models(model)] or [type(model).__name__]
        raise ValueError(
            f"tensor_parallel splits a Transformers model by its `tp_plan`, and {messages.some(names)} has none. "
            f"{INSTEAD}"
        )
    return _without_partly_tied(model, plan)


def dims_of(plan: Plan) -> dict[Any, int]:
    """The parameters that a plan cuts, each with its dimension. A bias that is added to a sum stays whole."""
    dims = {module.weight: style.dim for module, style in plan.items()}
    return dims | {m.bias: 0 for m, style in plan.items() if not style.dim and getattr(m, "bias", None) is not None}


def _own_plan(model: Any) -> Plan:
    plan: Plan = {}
    stated = getattr(model, "tp_plan", None) or {}
    for path, module in model.named_modules():
        for name in (path, *(f"{path}.{key}" for key in module._parameters)):
            word = stated.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), "replicated")
            if word.startswith("replicated"):
                continue
            if word not in _STYLES or name != path:
                raise ValueError(
                    f"The plan of {type(model).__name__} splits {name} as {word!r}, which DeepSpeed's AutoTP cannot "
                    f"do for it. {INSTEAD}"
                )
            is_outer = module in (model.get_input_embeddings(), model.get_output_embeddings())
            plan |= _plain_only(module, _STYLES[word]) if is_outer else _with_adapters(path, module, _STYLES[word])
    return plan


def _is_linear(module: Any) -> bool:
    """Whether it is torch's linear layer, with a weight that neither pruning nor a parametrization computes."""
    return type(module).forward is nn.Linear.forward and "weight" in module._parameters


def _plain_only(module: Any, style: Style) -> Plan:
    """The embedding and the head take and give whole tensors, so one that has an adapter can stay whole."""
    if style is Style.VOCABULARY:
        return {module: style} if getattr(module, "scale_grad_by_freq", None) is False else {}
    return (
        {module: style}
        if style is Style.GATHERED_COLUMNS and type(module).__name__ == "Linear" and _is_linear(module)
        else {}
    )


def _with_adapters(path: str, module: Any, style: Style) -> Plan:
    """Of LoRA's two matrices, the one that meets the split side of the layer is split as the layer is."""
    if style is Style.VOCABULARY:
        return _plain_only(module, style)
    if _is_linear(module):
        return {module: style}
    if quantized.layers_of(module):
        raise ValueError(f"tensor_parallel cannot cut the packed 4-bit weight of {path}. {INSTEAD}")
    is_lora = type(module).__module__ == "peft.tuners.lora.layer" and _is_linear(module.base_layer)
    if not is_lora or module.lora_variant or any(getattr(module, "lora_bias", {}).values()):
        variant = " with a variant such as DoRA" if is_lora else ""
        raise ValueError(
            f"tensor_parallel splits linear layers, neither pruned nor with another adapter than LoRA, and {path} is a "
            f"{type(module).__module__}.{type(module).__name__}{variant}. {INSTEAD}"
        )
    return dict.fromkeys([module.base_layer, *(module.lora_A if style.dim else module.lora_B).values()], style)


def _check_heads(model: Any, plan: Plan, size: int) -> None:
    config = model.config.get_text_config()
    counts = {name: getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads")}
    attentions = [module for module in model.modules() if hasattr(module, "head_dim")]
    if not any(plan.get(inner) is Style.COLUMNS for module in attentions or [model] for inner in module.modules()):
        return
    for name, count in counts.items():
        if isinstance(count, int) and count % size:
            fitting = [n for n in range(2, count + 1) if not any(c % n for c in counts.values() if isinstance(c, int))]
            fix = f"Choose {' or '.join(map(str, fitting))}." if fitting else INSTEAD
            raise ValueError(
                f"tensor_parallel={size} gives each rank whole attention heads, and {type(model).__name__} has "
                f"{name}={count}. {fix}"
            )


def _without_partly_tied(model: Any, plan: Plan) -> Plan:
    """A weight can be cut only if all the layers that hold it cut it alike."""
    cuts: dict[Any, set[int | None]] = {}
    for module in model.modules():
        own = dims_of({module: plan[module]}) if module in plan else {}
        for parameter in module.parameters(recurse=False):
            cuts.setdefault(parameter, set()).add(own.get(parameter))
    tied = [module for module in plan if any(len(cuts[p]) > 1 for p in module.parameters(recurse=False))]
    if inner := [module for module in tied if plan[module] in (Style.COLUMNS, Style.ROWS)]:
        paths = [path for path, module in model.named_modules() if module in inner]
        raise ValueError(f"{messages.some(paths)} shares a weight with a layer that is split otherwise. {INSTEAD}")
    return {module: style for module, style in plan.items() if module not in tied}
