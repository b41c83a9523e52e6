"""The model that a run starts from: its config and tokenizer at once, and its weights only when they are wanted."""

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from fastnlp_ds import messages
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.sources import nearest_path

_CLASSES: dict[str, Any] = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "SEQ_2_SEQ_LM": transformers.AutoModelForSeq2SeqLM,
    "FEATURE_EXTRACTION": transformers.AutoModel,
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
}
"""By peft's names for the kinds of model."""
_GENERATING = ("SEQ_2_SEQ_LM", "CAUSAL_LM")


class BaseModel:
    """A hub name or a folder, of a whole model or of an adapter. `kind` is peft's name for the head that is wanted.

    :ivar whole: the name of the whole model, which for an adapter is its base's.
    """

    def __init__(self, run: Run, kind: str) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        path = Path(run.model).expanduser()
        self.name = os.path.abspath(path) if path.exists() else run.model
        self._run = run
        self._kind = kind
        self._adapter: Any = None
        self.has_new_labels = False  # so that its head is of no use, even if it has their number
        try:
            if self.json_file("adapter_config.json"):
                self._adapter = peft.PeftConfig.from_pretrained(self.name)
            self.whole = self._adapter.base_model_name_or_path if self._adapter else self.name
            self.config: Any = transformers.AutoConfig.from_pretrained(self.whole, trust_remote_code=False)
        except (OSError, ValueError) as error:
            hint = "" if path.exists() else f" If it is a folder: {nearest_path(path)}"
            reason = str(error).strip().splitlines()[0]
            raise ValueError(f"model is {run.model!r}, which cannot be opened: {reason}{hint}") from None
        if type(self.config) not in _CLASSES[kind]._model_mapping:
            raise ValueError(
                f"{run.model} is a {self.config.model_type}, which Transformers has no {run.task} head for."
            )
        if getattr(self.config, "quantization_config", None) and not run.lora:
            raise ValueError(f"{run.model} has quantised weights, which cannot be trained. Add an adapter: lora: 16.")
        if run.quantize:
            messages.require("bitsandbytes", "quantize", extra="qlora")
        if self.is_merged_first and run.quantize:
            raise ValueError(f"{run.model} is an adapter, and 4 bits cannot take it in. Give lora its own rank.")
        self.dtype: torch.dtype = self.config.dtype or torch.float32

    def tokenizer(self, **settings: Any) -> Any:
        """The model's tokenizer. An adapter may leave that to its base."""
        name = self.name if self.json_file("tokenizer_config.json") else self.whole
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **settings)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # Transformers makes one up
            raise ValueError(f"{self._run.model} has no tokenizer. Copy its files into the folder.")
        return tokenizer

    def json_file(self, name: str) -> Any:
        """The content of one of the model's files, or None if it has no such file."""
        path = transformers.utils.hub.cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
        return json.loads(Path(path).read_bytes()) if path else None

    @property
    def width(self) -> int:
        """The size of a token's state."""
        return int(self.config.get_text_config().hidden_size)

    @property
    def num_positions(self) -> int | None:
        """The most tokens that the model can take, if it has a limit."""
        count = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not count or count < 0:
            return None
        skips_two = count % 128 == 2  # as RoBERTa and its kin do, whose 514 positions begin at 2
        return int(count - 2 if skips_two else count)

    @property
    def is_merged_first(self) -> bool:
        """Whether it is an adapter that this run does not train further, so that no folder holds the run's base."""
        adapter = self._adapter
        is_same = bool(adapter) and (getattr(adapter, "r", 0), adapter.task_type) == (self._run.lora, self._kind)
        return bool(adapter) and not (is_same and self._kind in _GENERATING)

    @property
    def changes_head(self) -> bool:
        """Whether it is an adapter for another kind of model, whose merged weights are then loaded into this kind."""
        return bool(self._adapter) and self._adapter.task_type in _CLASSES.keys() - {self._kind}

    def without_weights(self) -> Any:
        """The model on the meta device."""
        with torch.device("meta"):
            return _CLASSES[self._kind].from_config(copy.deepcopy(self.config))

    def network(self, dtype: torch.dtype, compute_dtype: torch.dtype, heads: list[str]) -> Any:
        """The model with `config` and the run's adapter.

        :param heads: what `heads_of` gives for it.
        """
        network = self._load(dtype, compute_dtype, heads)
        if not self._run.lora or isinstance(network, peft.PeftModel):
            return network
        in_heads = [name for name, _ in network.named_modules() if _is_within(name, heads)]
        adapter = peft.LoraConfig(
            r=self._run.lora,
            lora_alpha=2 * self._run.lora,
            target_modules="all-linear",
            exclude_modules="|".join(map(re.escape, in_heads)) or None,
            task_type=self._kind if self._kind in _GENERATING else None,
        )
        adapted = peft.get_peft_model(network, adapter)
        for name in heads:  # which are trained whole, and saved with the merged model
            network.get_submodule(name).requires_grad_()
        return adapted

    def heads_of(self, model: Any) -> list[str]:
        """The modules that a pretrained model may lack, by name: a pooler, and a head that is no language model's."""
        if self._kind in _GENERATING:
            return []
        poolers = [name for name, _ in model.named_modules() if name.rpartition(".")[2] == "pooler"]
        others = [name for name, child in model.named_children() if model.base_model not in (model, child)]
        return [*dict.fromkeys(poolers + others)]

    def _load(self, dtype: torch.dtype, compute_dtype: torch.dtype, heads: list[str]) -> Any:
        if os.environ.get("RANK", "0") != "0" or not os.isatty(2):
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        settings = {"config": self.config, "dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
        if self._run.quantize:
            settings["quantization_config"] = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=compute_dtype,
                llm_int8_skip_modules=heads or None,
            )
        if self.changes_head:
            base = _CLASSES[self._adapter.task_type].from_pretrained(self.whole, dtype=dtype)
            weights = peft.PeftModel.from_pretrained(base, self.name).merge_and_unload().state_dict()
            kind = _CLASSES[self._kind]._model_mapping[type(self.config)]
            network, report = kind.from_pretrained(None, state_dict=weights, **settings)
        else:
            network, report = _CLASSES[self._kind].from_pretrained(self.whole, **settings)
        self._check_new_weights(
            network, {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}, heads
        )
        if not self._adapter or self.changes_head:
            return network
        network = peft.PeftModel.from_pretrained(network, self.name, is_trainable=True)
        return network.merge_and_unload().requires_grad_() if self.is_merged_first else network

    def _check_new_weights(self, network: Any, unloaded: set[str], heads: list[str]) -> None:
        """Raise if Transformers has drawn other weights at random than a head's. Draw a head of other labels anew."""
        names = [name for name, _ in network.named_parameters()]
        if lost := [name for name in names if name in unloaded and not _is_within(name, heads)]:
            raise ValueError(
                f"{self.whole} has no weights of the right names and sizes for {messages.some(lost, 3)}, which would "
                f"be random. Start from a model that has them, as its own save_pretrained wrote it."
            )
        linear = [name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear)]
        if self.has_new_labels and _is_within(linear[-1], heads) and f"{linear[-1]}.weight" not in unloaded:
            network.get_submodule(linear[-1]).reset_parameters()
            unloaded.add(f"{linear[-1]}.weight")
        if new := dict.fromkeys(name.rpartition(".")[0] for name in names if name in unloaded):
            messages.info(f"These layers are new, and start at random: {messages.some(new)}.")


def _is_within(name: str, modules: list[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)
