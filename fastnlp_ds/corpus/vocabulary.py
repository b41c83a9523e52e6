"""A tokenizer from a folder or the Hugging Face hub, with the ids that masking needs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, Tokenizer

from fastnlp_ds.corpus.masking import MaskIds, ids_digest

_USUAL_SPECIAL_TOKENS = {
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>"),
}
_UNKNOWN = ("[UNK]", "<unk>")
_UNUSED = re.compile(r"\[unused\d+\]|<unused_?\d+>|<extra_id_\d+>|<[ST]>|madeupword\d+|<\|.*\|>|\|\|\|.*\|\|\|")
Finder = Callable[[str], Path | None]


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's definition and special ids, in a form that can be sent to workers."""

    definition: str
    """A tokenizer.json that adds nothing to its text, and finds no special token in it."""
    cls: int
    sep: int
    pad: int
    unknown: int | None
    masking: MaskIds
    ids_digest: str

    @property
    def digest(self) -> str:
        """A hash of all that decides the tokens."""
        parts = json.loads(self.definition)
        parts["model"] = {key: parts["model"].get(key) for key in ("type", "vocab", "merges")}
        ids = self.cls, self.sep, self.pad, self.masking.mask
        deciding = [parts["model"], parts["normalizer"], parts["pre_tokenizer"], ids, self.ids_digest]
        return xxhash.xxh3_64_hexdigest(json.dumps(deciding, sort_keys=True).encode())


def load(name: str) -> Vocabulary:
    """Load a tokenizer from a file, a folder or a Hugging Face name."""
    find = _finder(name)
    config = _read_json(find("tokenizer_config.json"))
    tokenizer = _tokenizer(name, find, config)
    if "cls_token" not in config:
        config |= _read_json(find("special_tokens_map.json"))
    listed = {entry["content"]: int(i) for i, entry in config.get("added_tokens_decoder", {}).items()}
    listed = listed or ({} if find("tokenizer.json") else _read_json(find("added_tokens.json")))
    new_tokens = [token for token in listed if tokenizer.token_to_id(token) is None]
    tokenizer.add_tokens(sorted(new_tokens, key=listed.__getitem__))
    tokens = tokenizer.get_vocab()

    def special(role: str, usual: tuple[str, ...]) -> int | None:
        stated = config.get(f"{role}_token")
        stated = stated["content"] if isinstance(stated, dict) else stated
        return next((tokens[token] for token in (stated, *usual) if token in tokens), None)

    ids = {role: found for role, usual in _USUAL_SPECIAL_TOKENS.items() if (found := special(role, usual)) is not None}
    if missing := [usual[0] for role, usual in _USUAL_SPECIAL_TOKENS.items() if role not in ids]:
        raise ValueError(
            f"The tokenizer {name} has no {', '.join(missing)} token or its like. Use one that was made for a masked "
            f"language model, such as google-bert/bert-base-chinese."
        )
    unknown = special("unk", _UNKNOWN)
    specials = {*ids.values(), *(i for i, added in tokenizer.get_added_tokens_decoder().items() if added.special)}
    if unknown is not None:
        specials.add(unknown)
    ordinary = sorted(i for token, i in tokens.items() if i not in specials and not _UNUSED.fullmatch(token))
    definition = _definition(tokenizer, {token for token, i in tokens.items() if i in specials}, config)
    masking = MaskIds.of(ids["mask"], ordinary)
    return Vocabulary(definition, ids["cls"], ids["sep"], ids["pad"], unknown, masking, ids_digest(tokens))


def _finder(name: str) -> Finder:
    path = Path(name).expanduser()
    if path.is_file():
        role = "vocab.txt" if path.suffix == ".txt" else "vocab.json" if path.name == "vocab.json" else "tokenizer.json"
        beside = _finder(str(path.parent))
        return lambda file: path if file == role else None if file in ("tokenizer.json", "vocab.txt") else beside(file)
    if path.is_dir():
        return lambda file: path / file if (path / file).is_file() else None
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII):
        raise ValueError(f"There is no tokenizer at {path.absolute()}: the path does not exist.")
    from huggingface_hub import errors, hf_hub_download

    def download(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError):
            return None

    return download


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None


def _tokenizer(name: str, find: Finder, config: dict[str, Any]) -> Any:
    try:
        if file := find("tokenizer.json"):
            return Tokenizer.from_file(str(file))
        if file := find("vocab.txt"):
            return BertWordPieceTokenizer(str(file), lowercase=config.get("do_lower_case", True))._tokenizer
        if (file := find("vocab.json")) and (merges := find("merges.txt")):
            prefix = bool(config.get("add_prefix_space"))
            return ByteLevelBPETokenizer(str(file), str(merges), add_prefix_space=prefix)._tokenizer
    except Exception as error:  # the library raises no class of its own
        raise ValueError(f"Cannot read the tokenizer {name}: {error}") from None
    raise ValueError(
        f"Found no tokenizer.json, vocab.txt or vocab.json at {name!r}, as a folder or on the Hugging Face hub. Check "
        f"the name and the connection. Transformers' AutoTokenizer.save_pretrained converts other formats."
    )


def _definition(tokenizer: Any, specials: set[str], config: dict[str, Any]) -> str:
    parts = json.loads(tokenizer.to_str()) | dict.fromkeys(("truncation", "padding", "post_processor"))
    model = parts["model"]
    normalizer = parts["normalizer"] or {}
    if normalizer.get("type") == "BertNormalizer":  # as in Transformers, the config wins
        renamed = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}
        normalizer |= {renamed.get(key, key): config[key] for key in (*renamed, "strip_accents") if key in config}
    if (parts["pre_tokenizer"] or {}).get("type") == "ByteLevel" and "add_prefix_space" in config:
        parts["pre_tokenizer"]["add_prefix_space"] = bool(config["add_prefix_space"])
    if model["type"] == "BPE":
        model["dropout"] = None
    else:
        # These models would find a special token in their own vocabulary. No corpus holds a NUL.
        def hidden(token: str) -> str:
            return f"\0{token}" if token in specials else token

        pairs = model["vocab"].items() if isinstance(model["vocab"], dict) else model["vocab"]
        model["vocab"] = type(model["vocab"])((hidden(token), value) for token, value in pairs)
        if "unk_token" in model:
            model["unk_token"] = hidden(model["unk_token"])
        for added in parts["added_tokens"]:
            added["content"] = hidden(added["content"])
    for added in parts["added_tokens"]:
        if added["content"].lstrip("\0") in specials:
            added |= {"special": True, "normalized": False}
    return json.dumps(parts)
