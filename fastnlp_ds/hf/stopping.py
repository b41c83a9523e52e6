"""The tokens at which a causal model stops. A base model knows the end of a text, and not that of a turn."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.hf.models import is_causal, is_transformers, outermost

ADAPTER_DOES_NOT_STOP = (
    "The base model does not stop at the end of a turn, and an adapter is opened with its base's generation config. "
    "Merge the adapter as you save it, or generate with generation_config=GenerationConfig.from_pretrained({folder!r})."
)
_ANSWER = "qxanswer"


def stop_tokens_of(generation_config: Any) -> list[int]:
    """Those that a generation config has."""
    ends = generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or [])


def end_of_turn(tokenizer: Any) -> list[int]:
    """The added token that a tokenizer's or processor's chat template writes right after an answer, if there is one."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    with contextlib.suppress(Exception):  # it has no template, or one that refuses this chat
        after = tokenizer.apply_chat_template(chat, tokenize=False).split(_ANSWER)[1].lstrip()
        added = getattr(tokenizer, "tokenizer", tokenizer).added_tokens_decoder
        return [number for number, token in added.items() if str(token).strip() and after.startswith(str(token))][:1]
    return []


@contextlib.contextmanager
def also_at(model: nn.Module, tokens: Collection[int]) -> Iterator[bool]:
    """A block in which the causal models within `model` stop at these tokens too. Gives whether any was new."""
    is_changed = False
    with contextlib.ExitStack() as stack:
        for _, each in outermost(model, is_transformers) if tokens else ():
            config = getattr(each, "generation_config", None)
            if config is None or not is_causal(each):
                continue
            if new := [token for token in tokens if token not in stop_tokens_of(config)]:
                is_changed = True
                stack.enter_context(overrides.attribute(config, "eos_token_id", stop_tokens_of(config) + new))
                stack.enter_context(overrides.own_attribute(config, "_from_model_config", None))  # so readers keep it
        yield is_changed
