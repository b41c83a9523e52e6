"""Generating the answers to a batch of prompts, with settings that leave the model's generation config as it is."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from fastnlp_ds import messages
from fastnlp_ds.devices.kernels import sent
from fastnlp_ds.hf.models import arguments_of, base_of, padding_token
from fastnlp_ds.hf.stopping import stop_tokens_of
from fastnlp_ds.lm import runs
from fastnlp_ds.lm.packing import Batch
from fastnlp_ds.lm.scoring import Route
from fastnlp_ds.lm.shortcuts import fused
from fastnlp_ds.training.rows import budget
from fastnlp_ds.zero.parameters import is_gathered_in_step

_USUAL_NEW_TOKENS = 20  # Transformers' own limit


def checked(model: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Raises unless these are arguments of the model's `generate`."""
    if not isinstance(settings, Mapping):
        raise TypeError(
            f'generation must be a dict, such as {{"max_new_tokens": 64}}, not a {type(settings).__name__}.'
        )
    for name in settings:
        known = {*vars(model.generation_config), *inspect.signature(base_of(model).generate).parameters, "tokenizer"}
        if name not in known - {"generation_config", "inputs", "kwargs"}:
            raise ValueError(f"generation has no setting {name!r}. {messages.suggestion(name, sorted(known))}")
    return dict(settings)


def answers(wrapper: Any, batch: Batch, stop_tokens: Any) -> list[list[int]]:
    """Each prompt's answer. The cost in memory is kept for the `wrapper`, since that of its model is for scoring.

    :param stop_tokens: those of the rows, if they have any.
    """
    model = wrapper.model
    settings = checked(model, wrapper.generation)
    if stop_tokens is not None:
        of_rows = [token for row in stop_tokens for token in torch.as_tensor(row).tolist()]
        settings.setdefault("eos_token_id", [*dict.fromkeys(stop_tokens_of(model.generation_config) + of_rows)] or None)
    config = copy.copy(model.generation_config)
    vars(config).update(settings)
    generate = functools.partial(_generate, model, config, settings)
    total = max(batch.widths()) + (config.max_new_tokens or config.max_length or _USUAL_NEW_TOKENS)
    parts = budget.runs(wrapper, [total] * len(batch), functools.partial(_probe, model, config, batch, total))
    if len(parts) == 1 or runs.stays_whole(model, batch, Route()):
        return generate(batch)
    return [answer for run in parts for answer in generate(runs.rows_for(batch, run))[: len(run)]]


def _generate(model: Any, config: Any, settings: dict[str, Any], batch: Batch) -> list[list[int]]:
    """`config` is the model's with the `settings` applied."""
    fused.use_kernels(model, batch.device)
    ends = stop_tokens_of(config)
    if batch.lengths is not None or batch.inputs.keys() <= {"attention_mask"}:
        batch = batch.padded(padding_token(model), "left")
    rooms: list[int | None] = [None] * len(batch)
    own = {
        "pad_token_id": ends[0] if ends and config.pad_token_id is None else config.pad_token_id,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
        "synced_gpus": is_gathered_in_step(model),
    }
    if config.max_new_tokens is None and config.max_length is not None:  # which would count the padding
        left = [max(config.max_length - len(prompt), 0) for prompt in batch.documents()[0]]
        rooms = [*left]
        own["max_length"] = batch.input_ids.shape[1] + max(*left, 1)
    sequences = model.generate(**batch.padded_inputs(), **settings | own)[:, batch.input_ids.shape[1] :].tolist()
    found = [each[:room] for each, room in zip(sequences, rooms, strict=True)]
    return [each[: next((at + 1 for at, token in enumerate(each) if token in ends), None)] for each in found]


def _probe(model: Any, config: Any, batch: Batch, total: int, _: int) -> None:
    """Fill a cache with `total` tokens for each beam. They are copies of a prompt, so no position is out of range."""
    prompt = max(batch.documents()[0], key=len)
    copies = (config.num_beams or 1) * -(-total // len(prompt))
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in arguments_of(model) else {}
    model(input_ids=sent(prompt, batch.device).expand(copies, -1), use_cache=True, **last_only)
