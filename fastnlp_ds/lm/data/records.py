"""The usual forms of fine-tuning records, read as documents."""

import os
from collections.abc import Mapping
from typing import Any

from fastnlp_ds.files.tables import Cell
from fastnlp_ds.lm.data.documents import Chat, Document, Segments, Text, Tokens
from fastnlp_ds.lm.data.turns import (
    MARKS,
    Message,
    messages_of,
    parsed,
    says_no,
    spells_messages,
    string,
    without_nulls,
)
from fastnlp_ds.lm.packing import IGNORED

CHAT_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("instruction", "question", "query")
ANSWER_KEYS = ("completion", "output", "response", "answer")
CHOSEN_KEYS = ("chosen", "chosen_response", "chosen_messages")
REJECTED_KEYS = ("rejected", "rejected_response", "rejected_messages")
TOKEN_KEYS = ("input_ids", "labels", "completion_mask", "assistant_masks", "attention_mask")
_MASKS = {"labels": IGNORED, "completion_mask": 0, "assistant_masks": 0}  # each with what it leaves out by
_CONTEXT_KEYS = ("context", "input")
_CHAT_EXTRAS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_MEDIA_KEYS = ("image", "images", "videos", "audios")
_PROMPT_PARTS = (*QUESTION_KEYS, *_CONTEXT_KEYS, "history", "system", "system_prompt", "choices", "options", "passage")
_FORMS = (*CHAT_KEYS, *QUESTION_KEYS, "prompt", "text", "segments", *CHOSEN_KEYS, *REJECTED_KEYS, *TOKEN_KEYS)
KEYS = tuple(
    dict.fromkeys((*_FORMS, *ANSWER_KEYS, *_PROMPT_PARTS, *_CHAT_EXTRAS, *_MEDIA_KEYS, *MARKS, "label", "kto_tag"))
)
"""All that are read."""
NAME_THE_COLUMNS = 'Say which is which, as with columns={"question": "my question", "answer": "my answer"}.'


def documents_of(record: Any, *, prompt_is_chat: bool) -> list[Document]:
    """A record's one document, or its chosen and its rejected one. Raises ValueError if it has no known form.

    :param prompt_is_chat: whether a string under "prompt" takes the template, as `is_of_a_chat` says of any record.
    """
    if not isinstance(record, Mapping):
        raise ValueError(f"a record must be an object with keys, and this is {record!r:.60}.")
    fields = _fields(record)
    if media := [key for key in _MEDIA_KEYS if fields.get(key)]:
        raise ValueError(f"it has {media[0]!r}, and only text can be read.")
    has_no_text = fields.keys().isdisjoint({*_FORMS} - {*TOKEN_KEYS})
    is_masked = any(isinstance(fields.get(key), list) and mark in fields[key] for key, mark in _MASKS.items())
    if "input_ids" in fields and (has_no_text or is_masked):
        return [_tokens(fields)]
    if isinstance(fields.get("segments"), list) and fields.keys().isdisjoint((*CHAT_KEYS, "text")):
        return [_segments(fields["segments"])]
    answers = _answers(fields)
    prompt = _prompt(fields, answers, is_chat=prompt_is_chat)
    if prompt is None or isinstance(prompt, str):
        if not any(isinstance(answer, list | Mapping) for answer in answers):
            return [*_texts(prompt, answers, fields, record)]
        prompt = [] if prompt is None else [{"role": "user", "content": prompt}]
    return [*_chats(prompt, [_answer(answer) for answer in answers], fields)]


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that a table has left empty. Messages that it holds as JSON are parsed."""
    fields = {key: value for key, value in record.items() if value is not None and value == value}
    if isinstance(answer := fields.get("answer"), list | Mapping) and not spells_messages(repr(answer)):
        del fields["answer"]  # it is for a metric. Of several that are right, the first is learnt
        fields |= {"answer": answer[0]} if isinstance(answer, list) and answer and isinstance(answer[0], str) else {}
    for key in (*CHAT_KEYS, *CHOSEN_KEYS, *REJECTED_KEYS, "prompt", "completion"):
        value = fields.get(key)
        if isinstance(value, Cell) and spells_messages(value):
            fields[key] = parsed(value, repr(key))
    return {key: value for key, value in fields.items() if value != "" or key not in (*CHAT_KEYS, *TOKEN_KEYS)}


def has_string_prompt(record: Any) -> bool:
    """Whether it is of the one form that may be a chat or a plain text."""
    return isinstance(record, Mapping) and isinstance(record.get("prompt"), str) and record.get("instruction") is None


def is_of_a_chat(record: Mapping[str, Any]) -> bool:
    """Whether its prompt is a chat's: it has a field that only those have, even empty, or alpaca's kind of answer."""
    keys = without_nulls(record).keys()
    is_answered = not keys.isdisjoint(ANSWER_KEYS[1:]) and keys.isdisjoint(("completion", "chosen"))
    return is_answered or not keys.isdisjoint(_CHAT_EXTRAS)


def is_marked_unlearnt(record: Mapping[str, Any], *, is_pair: bool) -> bool:
    """Whether it is marked so, or is an unpaired example of what not to say, as for KTO."""
    is_unpaired = record.keys() in ({"prompt", "completion", "label"}, {"messages", "label"})  # so 0 is no class
    label = record.get("label")
    is_bad = not is_pair and says_no(label) and (is_unpaired or str(label).strip().lower() == "false")
    return is_bad or any(says_no(record[key]) for key in ("kto_tag", *MARKS) if key in record)


def stated_answer(record: Mapping[str, Any]) -> Any:
    """What it has under "answer" for a metric: a text, or a list or an object of the user's own. Otherwise None."""
    answer = record.get("answer")
    if isinstance(answer, list | Mapping):
        return None if spells_messages(repr(answer)) else answer
    return None if answer is None or answer != answer else string(answer, "the answer", or_number=True)


def unread_keys(record: Mapping[str, Any], document: Document) -> list[str]:
    """The keys that sound like part of the prompt, and whose text the record's form leaves out."""
    keys = [key for key in _PROMPT_PARTS if record.get(key)]
    if record.get("text") and record.get("answer") and record.keys().isdisjoint((*CHAT_KEYS, *ANSWER_KEYS[:-1])):
        is_formatted = str(record.get("question") or record["answer"]).strip() in str(record["text"])
        keys += [] if is_formatted else ["answer" if isinstance(document, Text) else "text"]
    if not keys or isinstance(document, Tokens):
        return []
    read = "\n".join(_strings_in(vars(document)))
    values = {key: _history(record) if key == "history" and isinstance(document, Chat) else record[key] for key in keys}
    return [key for key in keys if any(text.strip() not in read for text in _strings_in(values[key]))]


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for each in value for text in _strings_in(each)]
    return [str(value)] if isinstance(value, str | int | float) and not isinstance(value, bool) else []


def _tokens(fields: dict[str, Any]) -> Tokens:
    columns = {key: parsed(fields[key], repr(key)) for key in TOKEN_KEYS if key in fields}
    ids = columns["input_ids"]
    for key, column in columns.items():
        if not (isinstance(column, list) and len(column) == len(ids) and all(isinstance(n, int) for n in column)):
            raise ValueError(f"{key!r} must have a whole number for each token, unlike {column!r:.60}.")
    labels = columns.get("labels", ids)
    if any(label not in (token, IGNORED) for token, label in zip(ids, labels, strict=True)):
        raise ValueError(f"each of the 'labels' must be its own token, unshifted, or {IGNORED}.")
    masks = [columns[key] for key in ("completion_mask", "assistant_masks") if key in columns]
    places = [at for at, is_real in enumerate(columns.get("attention_mask", [1] * len(ids))) if is_real]
    return Tokens([ids[at] for at in places], [labels[at] != IGNORED and all(m[at] for m in masks) for at in places])


def _segments(given: list[Any]) -> Segments:
    if not all(isinstance(each, Mapping) and each.get("label") is not None for each in given):
        raise ValueError(f"each of the 'segments' needs a text and a label, unlike {given!r:.60}.")
    return Segments([(string(each.get("text"), "a segment's text"), not says_no(each["label"])) for each in given])


def _answers(fields: dict[str, Any]) -> list[Any]:
    """No answer if it lies within a chat, or one, or the chosen and the rejected one."""
    given = _first_value(fields, ANSWER_KEYS)
    if fields.keys().isdisjoint((*ANSWER_KEYS[:-1], *QUESTION_KEYS, "prompt", "input", *CHAT_KEYS)):
        given = []  # an "answer" to nothing
    rejected = _first_value(fields, REJECTED_KEYS)
    if "chosen" not in fields and not rejected:
        pair = fields.get("output")
        return pair if "instruction" in fields and isinstance(pair, list) and len(pair) == 2 else given
    named = _first_value(fields, CHOSEN_KEYS)
    chosen = named or given or _first_value(fields, CHAT_KEYS)
    if not (chosen and rejected):
        missing = "rejected" if chosen else "chosen"
        raise ValueError(f"a preference pair needs 'chosen' and 'rejected', and this has no {missing!r}.")
    if not named and not given and isinstance(chosen[0], list) and isinstance(rejected[0], str):
        chosen = chosen[0][-1:]
    return chosen + rejected


def _first_value(fields: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    return [fields[key] for key in keys if key in fields][:1]


def _prompt(fields: dict[str, Any], answers: list[Any], *, is_chat: bool) -> list[Message] | str | None:
    """All that comes before the answers."""
    for key in (*CHAT_KEYS, "prompt"):
        if key in fields and (key != "prompt" or isinstance(fields[key], list)):
            return messages_of(fields[key], key)
    has_question = not fields.keys().isdisjoint(QUESTION_KEYS)
    if "instruction" not in fields and "prompt" in fields:
        if not answers and "text" in fields:
            return None
        if not (is_chat or any(fields.get(key) for key in _CHAT_EXTRAS)):
            return string(fields["prompt"], "prompt")
        keys = ["prompt", *(["query"] if "query" in fields and "response" in fields else [])]  # LLaMA-Factory's names
    elif (
        "instruction" in fields
        or (has_question and "text" not in fields)
        or (answers and (has_question or "input" in fields))
    ):
        keys = [key for key in QUESTION_KEYS if key in fields][:1] + [key for key in _CONTEXT_KEYS if key in fields]
    else:
        return None
    question = "\n".join(filter(None, (string(fields[key], key, or_number=True) for key in keys)))
    history = _history(fields)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"'history' must be a list of [question, answer] pairs, not {history!r:.60}.")
    turns = [*(string(text, "history", or_number=True) for pair in history for text in pair), question]
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def _history(fields: Mapping[str, Any]) -> Any:
    history = fields.get("history") or []
    return parsed(history, "'history'") if isinstance(history, str) and history.startswith("[") else history


def _texts(prompt: str | None, answers: list[Any], fields: dict[str, Any], record: Mapping[str, Any]) -> list[Text]:
    texts = [string(answer, "the answer", or_number=True) for answer in answers]
    if prompt is None and len(texts) == 2:
        if "text" in fields:
            return [Text(string(fields["text"], "text"), text) for text in texts]
        shared = os.path.commonprefix(texts).rstrip(" ")
        return [Text(shared, text[len(shared) :]) for text in texts]
    if prompt is not None:
        return [Text(prompt, text) for text in texts or [""]]
    if not texts and ("text" in fields or not record.keys().isdisjoint(("text", *CHAT_KEYS))):
        return [Text(None, string(fields.get("text", ""), "text"))]
    keys = ", ".join(f"{key} (empty)" if key in KEYS and key not in fields else str(key) for key in record)
    raise ValueError(
        f"it has the keys {keys[:120] or '(none)'}. A record needs 'messages', 'conversations', 'question' and "
        f"'answer', 'prompt' and 'completion', 'text', or 'chosen' and 'rejected'. {NAME_THE_COLUMNS}"
    )


def _chats(prompt: list[Message], answers: list[list[Message]], fields: dict[str, Any]) -> list[Chat]:
    if len(answers) == 1:
        last = answers[0][-1]
        is_whole = bool(prompt) and prompt[-1]["role"] == "assistant"
        is_summary = fields.keys().isdisjoint(ANSWER_KEYS[:-1])  # an "answer" beside a whole chat is for a metric
        is_empty = bool(prompt) and answers[0] == _answer("")
        if is_empty or (is_whole and (is_summary or _index_in_chat(last, prompt) is not None)):
            answers = []
    chats = [_prompt_before(answer, prompt, answers[0]) + answer for answer in answers] or [prompt]
    if len(chats) == 2:
        shared = next((at for at, (a, b) in enumerate(zip(*chats, strict=False)) if a != b), min(map(len, chats)) - 1)
        first = min(shared, len(chats[0]) - len(answers[0])) if answers[0][0]["role"] == "assistant" else shared
    else:
        is_alpaca = isinstance(fields.get("prompt"), str) and "completion" not in fields
        is_completion = bool(answers) and fields.keys().isdisjoint(QUESTION_KEYS) and not is_alpaca
        first = min(len(prompt), len(chats[0]) - 1) if is_completion else 0
    if (system := fields.get("system") or fields.get("system_prompt")) and chats[0][0]["role"] != "system":
        chats = [[{"role": "system", "content": string(system, "system")}, *chat] for chat in chats]
        first += 1
    settings = parsed(fields.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(settings, Mapping):
        raise ValueError(f"'chat_template_kwargs' must be an object with keys, not {settings!r:.60}.")
    tools = fields.get("tools") or fields.get("functions") or settings.get("tools") or None
    return [Chat(chat, first, tools, without_nulls({**settings, "tools": None})) for chat in chats]


def _prompt_before(answer: list[Message], prompt: list[Message], chosen: list[Message]) -> list[Message]:
    """What an answer does not repeat of the prompt. It may be a whole chat, and the prompt may end with `chosen`."""
    if answer[0]["role"] == "assistant":
        return prompt[:-1] if _index_in_chat(chosen[-1], prompt[-1:]) == 0 else prompt
    if (repeated := _index_in_chat(answer[0], prompt)) is not None:
        return prompt[:repeated]
    is_reworded = bool(prompt) and prompt[-1]["role"] == "user"
    return prompt[: max(len(prompt) - len(answer) + 1, 0)] if is_reworded else prompt


def _index_in_chat(message: Message, chat: list[Message]) -> int | None:
    said = [(each["role"], each["content"].strip(), each.get("tool_calls")) for each in (message, *chat)]
    return said.index(said[0], 1) - 1 if said[0] in said[1:] else None


def _answer(value: Any) -> list[Message]:
    if isinstance(value, list | Mapping):
        return messages_of(value if isinstance(value, list) else [value], "the answer")
    return [{"role": "assistant", "content": string(value, "the answer", or_number=True)}]
