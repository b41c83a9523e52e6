"""Reading a config, and writing configs so that servers on Transformers 4 read them as version 5 does."""

import contextlib
import json
import tempfile
from typing import Any


def parse(kind: Any, content: dict[str, Any]) -> Any:
    """A config of this class from the content of its file. Only the reader of files decodes an infinity."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(content, file)
        file.flush()
        return kind.from_json_file(file.name)


def with_older_keys(config: Any, content: dict[str, Any]) -> dict[str, Any]:
    """The content of a config's file, with the rotary settings and the number of experts under their older keys too.

    Version 4 would take its defaults for them, without a word. They are added only if they change nothing here.
    """
    extended = _extended(config, content)
    with contextlib.suppress(Exception):  # a config's class may raise anything
        before, after = (parse(type(config), each).to_dict() for each in (content, extended))
        if _is_within(before, after):
            return extended
    return content


def in_older_words(tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """The content of a tokenizer_config.json, in the form that both versions read."""
    content = dict(tokenizer_config)
    if content.get("tokenizer_class") == "TokenizersBackend":
        content["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(content.get("extra_special_tokens"), list):
        content["additional_special_tokens"] = content.pop("extra_special_tokens")
    return content


def _extended(config: Any, content: dict[str, Any]) -> dict[str, Any]:
    inner = {key: value for key, value in content.items() if isinstance(value, dict) and "model_type" in value}
    added: dict[str, Any] = {key: _extended(getattr(config, key, None), value) for key, value in inner.items()}
    for older, key in getattr(config, "attribute_map", {}).items():
        if "experts" in older and key in content:
            added[older] = content[key]
    scaling = dict(content.get("rope_parameters") or {})
    if "rope_theta" in scaling:  # or there is one for each kind of layer
        added |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        if content.get("model_type", "").startswith("gpt_neox"):
            added |= {"rotary_emb_base": added["rope_theta"], "rotary_pct": added.get("partial_rotary_factor", 1.0)}
        if content.get("model_type") == "phi3" and "long_factor" in scaling:  # which takes these three keys alone
            scaling = {"type": "longrope"} | {key: scaling[key] for key in ("short_factor", "long_factor")}
        if scaling not in ({}, {"rope_type": "default"}):
            added["rope_scaling"] = scaling
    return content | added


def _is_within(part: Any, whole: Any) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_within(value, whole[key]) for key, value in part.items())
    return bool(part == whole)
