"""The names and layouts that a Transformers model's weights have on disk, which may differ from those in memory.

Transformers converts a whole state dict at once. Here its rules are cut into groups, which need a few tensors each.
"""

import copy
import functools
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]
_WRAPPED = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
)  # what torch's wrappers call their module
_IN_NAME = re.compile(r"(?<!\w)(?:{0})\\?\.|\\?\.(?:{0})(?![\w\\.])".format("|".join(_WRAPPED)))


def without_wrappers(name: str) -> str:
    """A name, or a pattern of names, as it would be without torch.compile's wrapper and its like."""
    return "" if name in _WRAPPED else _IN_NAME.sub("", name)


def unwrap(module: nn.Module) -> Any:
    """Take those wrappers out of a copy of a model."""
    for name in _WRAPPED:
        if (inner := module._modules.get(name)) is not None:
            return unwrap(inner)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else unwrap(child)
    return module


@dataclass(frozen=True)
class Group:
    """Tensors that are converted together. One that is only renamed has its `new_name`, and others have `convert`."""

    keys: list[str]
    new_name: str = ""
    convert: Callable[[Tensors], Tensors] | None = None


def has_rules(model: Any) -> bool:
    """Whether Transformers may convert a model's weights. Version 4, and so the copy in fastNLP, does not."""
    is_upstreams = any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__)
    return is_upstreams and "transformers.core_model_loading" in sys.modules


def forget_unpacking(model: Any) -> None:
    """Take from a copy of a model the rule that read its 4-bit weights, which no save can undo."""
    if rules := getattr(model, "_weight_conversions", None):
        steps = (getattr(rule, "operations", None) or () for rule in rules)
        is_own = (not any("bitsandbytes" in type(step).__module__ for step in each) for each in steps)
        model._weight_conversions = list(itertools.compress(rules, is_own))


def groups_to_save(model: Any, keys: Collection[str]) -> Iterator[Group]:
    """How the model's own `save_pretrained` converts the tensors of these names."""
    from transformers import core_model_loading as upstream

    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = [rule for rule in _all_rules(model, legacy=False) if not isinstance(rule, upstream.PrefixChange)]
    renamings, converters = _by_kind([rule.reverse_transform() for rule in reversed(rules)])
    convert = functools.partial(upstream.revert_weight_conversion, model)
    groups: dict[str, list[str]] = {}
    for key in sorted(set(keys) - left_out(model), key=upstream.dot_natural_key):
        name, pattern = upstream.rename_source_key(key, renamings, converters, reverse=True)
        if pattern is None:
            yield Group([key], name)
        else:
            groups.setdefault(name, []).append(key)
    yield from (Group(members, convert=convert) for members in groups.values())


def ways_to_load(model: Any, keys: Collection[str]) -> list[list[Group]]:
    """How `from_pretrained` converts a file's tensors: by the usual rules, and by those that the model came with."""
    own = getattr(model, "_weight_conversions", None)
    return [list(_groups_to_load(model, keys, rules)) for rules in (_all_rules(model), copy.deepcopy(own)) if rules]


def _groups_to_load(model: Any, keys: Collection[str], rules: list[Any]) -> Iterator[Group]:
    from transformers import core_model_loading as upstream

    renamings, converters = _by_kind(rules)
    state = model.state_dict()
    unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    groups: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=upstream.dot_natural_key):
        name, pattern = upstream.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            if key in state or not any(re.search(each, name) for each in unused):
                yield Group([key], key)
        elif pattern is None:
            yield Group([key], name)
        else:
            groups.setdefault(name, {})[key] = pattern
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, patterns in groups.items():
        converter = by_pattern[next(iter(patterns.values()))]
        yield Group(list(patterns), convert=functools.partial(_load, model, converter, name, patterns))


def _load(model: Any, converter: Any, name: str, patterns: dict[str, str], tensors: Tensors) -> Tensors:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, tensors.pop(key))
    converted = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


def left_out(model: Any) -> set[str]:
    """The keys that `save_pretrained` does not write, since the model makes those tensors itself."""
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ()) if has_rules(model) else set()


def describe_rules(model: Any) -> list[str] | None:
    """For a manifest: the rules by which `from_pretrained` loaded a model, which are those that a save undoes."""
    rules = getattr(model, "_weight_conversions", None)
    return None if rules is None else [_describe(rule) for rule in rules]


def restore_rules(model: Any, described: list[str] | None) -> None:
    """Give a model the rules of `describe_rules`. If this Transformers lacks one, the model keeps the usual ones."""
    known = {_describe(rule): rule for rule in _all_rules(model)}
    if described is not None and known.keys() >= set(described):
        model._weight_conversions = [known[each] for each in described]


def _describe(rule: Any) -> str:
    scope = getattr(rule, "scope_prefix", None) or ""
    return f"{scope}: {' '.join(rule.source_patterns)} -> {' '.join(rule.target_patterns)}"


def _all_rules(model: Any, *, legacy: bool = True) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model, add_legacy=legacy))


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]
