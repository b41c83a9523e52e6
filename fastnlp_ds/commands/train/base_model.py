"""The model that a run starts from: its config and tokenizer at once, and its weights only when they are wanted."""

import json
import os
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


class BaseModel:
    """A hub name or a folder, of a whole model or of an adapter. `kind` is peft's name for the head that is wanted."""

    def __init__(self, run: Run, kind: str) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        path = Path(run.model).expanduser()
        self.name = os.path.abspath(path) if path.exists() else run.model
        self._run = run
        self._kind = kind
        self._adapter: Any = None
        try:
            if self.json_file("adapter_config.json"):
                self._adapter = peft.PeftConfig.from_pretrained(self.name)
            self._whole = self._adapter.base_model_name_or_path if self._adapter else self.name
            self.config: Any = transformers.AutoConfig.from_pretrained(self._whole, trust_remote_code=False)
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
        name = self.name if self.json_file("tokenizer_config.json") else self._whole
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
        return int(count - 2 if count % 128 == 2 else count)  # RoBERTa and its kin count from 2

    @property
    def is_merged_first(self) -> bool:
        """Whether it is an adapter that this run does not train further, so that no folder holds the run's base."""
        adapter = self._adapter
        return bool(adapter) and (getattr(adapter, "r", 0), adapter.task_type) != (self._run.lora, self._kind)

    @property
    def changes_head(self) -> bool:
        """Whether it is an adapter for another kind of model, whose merged weights are then loaded into this kind."""
        return bool(self._adapter) and self._adapter.task_type in _CLASSES.keys() - {self._kind}

    def count_parameters(self) -> int:
        """Their number, without the memory for them."""
        with torch.device("meta"):
            model = _CLASSES[self._kind].from_config(transformers.AutoConfig.from_pretrained(self._whole))
        return int(model.num_parameters())

    def network(self, dtype: torch.dtype, compute_dtype: torch.dtype) -> Any:
        """The model with `config` and the run's adapter. A head of another size is made anew."""
        if os.environ.get("RANK", "0") != "0" or not os.isatty(2):
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        settings = {"config": self.config, "dtype": dtype, "ignore_mismatched_sizes": True}
        if self._run.quantize:
            settings["quantization_config"] = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=compute_dtype,
            )
        if self.changes_head:
            base = _CLASSES[self._adapter.task_type].from_pretrained(self._whole, dtype=dtype)
            weights = peft.PeftModel.from_pretrained(base, self.name).merge_and_unload().state_dict()
            kind = _CLASSES[self._kind]._model_mapping[type(self.config)]
            network = kind.from_pretrained(None, state_dict=weights, **settings)
        else:
            network = _CLASSES[self._kind].from_pretrained(self._whole, **settings)
            if self._adapter:
                network = peft.PeftModel.from_pretrained(network, self.name, is_trainable=True)
                if not self.is_merged_first:
                    return network
                network = network.merge_and_unload().requires_grad_()
        if not self._run.lora:
            return network
        rank = self._run.lora
        adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type=self._kind)
        return peft.get_peft_model(network, adapter)
