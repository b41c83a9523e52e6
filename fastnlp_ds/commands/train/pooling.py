"""How an embedding model makes one vector of a text, as the files of sentence-transformers say it."""

from dataclasses import dataclass
from typing import Any

import torch

from fastnlp_ds.commands.train.base_model import BaseModel

_FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_SETTINGS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class Pooling:
    """Which tokens make the vector, and the `prompts` that come before a query and before a document."""

    mode: str
    prompts: dict[str, str]

    @staticmethod
    def of(base: BaseModel, prefix: str | None) -> "Pooling":
        """That of a sentence-transformers model, or else the mean. `prefix` takes the place of the query's prompt."""
        if base.config.is_encoder_decoder:
            raise ValueError(f"{base.name} is an encoder-decoder. For embedding, start from an encoder or a decoder.")
        modules = {each["type"].rpartition(".")[2]: each["path"] for each in base.json_file("modules.json") or []}
        stated = (base.json_file(f"{modules['Pooling']}/config.json") if "Pooling" in modules else None) or {}
        names = {flag: mode for mode, flag in _FLAGS.items()}
        modes = [names.get(key, key) for key, is_on in stated.items() if key.startswith("pooling_mode_") and is_on]
        mode = stated.get("pooling_mode") or "+".join(modes) or "mean"
        others = [*(modules.keys() - _MODULES.keys()), *([] if str(mode) in _FLAGS else [f"{mode} pooling"])]
        if others or stated.get("include_prompt") is False:
            raise ValueError(
                f"{base.name} makes its vectors with {' and '.join(others) or 'no prompt'}, which train cannot. Start "
                f"from a model that pools by the mean, the first token or the last, or train it in a script."
            )
        known = (base.json_file(_SETTINGS) or {}).get("prompts") or {}
        query = known.get("query") if prefix is None else prefix
        return Pooling(mode, {"query": query or "", "document": known.get("document") or known.get("passage") or ""})

    def __call__(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The vectors of rows that are padded on the right."""
        if self.mode == "cls":
            return states[:, 0]
        lengths = mask.sum(1, keepdim=True)
        if self.mode == "lasttoken":
            return states.gather(1, (lengths - 1)[..., None].expand(-1, -1, states.shape[-1]))[:, 0]
        return (states * mask[..., None]).sum(1) / lengths

    def prompted(self, query: str, documents: list[str]) -> list[str]:
        """The texts, each after its prompt."""
        return [self.prompts["query"] + query, *(self.prompts["document"] + each for each in documents)]

    def files(self, width: int, max_length: int) -> dict[str, Any]:
        """The JSON files by which sentence-transformers gives the same vectors, in the form that all releases read."""
        modules = [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
            for at, (name, path) in enumerate(_MODULES.items())
        ]
        flags = {flag: mode == self.mode for mode, flag in _FLAGS.items()}
        return {
            "modules.json": modules,
            "1_Pooling/config.json": {"word_embedding_dimension": width} | flags,
            "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
            _SETTINGS: {"prompts": self.prompts, "similarity_fn_name": "cosine"},
        }
