"""The usual forms of fine-tuning records, brought to two: a chat, and a plain text."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_CHAT_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "question", "query")
_CONTEXT_KEYS = ("context", "input")
_REJECTED_KEYS = ("rejected", "rejected_response", "rejected_messages")


@dataclass(frozen=True)
class Chat:
    """Messages, of which the assistant's from number `first` on are learnt."""

    messages: list[Message]
    first: int = 0
    tools: Any = None

    def learnt(self) -> list[int]:
        """The numbers of the messages that are learnt."""
        turns = enumerate(self.messages[self.first :], self.first)
        return [number for number, each in turns if each["role"] == "assistant" and each.get("weight", 1)]


@dataclass(frozen=True)
class Text:
    """A text that takes no chat template. The completion is learnt."""

    prompt: str | None
    completion: str


def documents_of(record: Any) -> list[Chat] | list[Text]:
    """A record's one document, or its chosen and its rejected one. Raises ValueError if it has no known form."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a record must be an object with keys, and this is {record!r:.60}.")
    fields = {key: value for key, value in record.items() if value is not None}
    if media := [key for key in ("image", "images", "videos", "audios") if fields.get(key)]:
        raise ValueError(f"it has {media[0]!r}, and only text can be read.")
    answers = _answers(fields)
    prompt = _prompt(fields, answers)
    if prompt is None or isinstance(prompt, str):
        if not any(isinstance(answer, list | Mapping) for answer in answers):
            return _texts(prompt, answers, fields)
        prompt = [] if prompt is None else [{"role": "user", "content": prompt}]
    return _chats(prompt, [_answer(answer) for answer in answers], fields)


def is_rated_bad(record: Mapping[str, Any]) -> bool:
    """Whether the answer is an unpaired example of what not to say, as for KTO."""
    return record.get("label") is False or record.get("kto_tag") is False


def unread_keys(record: Mapping[str, Any], document: Chat | Text) -> list[str]:
    """The keys that sound like part of the prompt, and whose text the record's form leaves out."""
    keys = [key for key in (*_QUESTION_KEYS, *_CONTEXT_KEYS, "history", "system", "system_prompt") if record.get(key)]
    if not keys:
        return []
    read = "\n".join(_strings_in(vars(document)))
    return [key for key in keys if any(text.strip() not in read for text in _strings_in(record[key]))]


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for each in value for text in _strings_in(each)]
    return [value] if isinstance(value, str) else []


def _answers(fields: dict[str, Any]) -> list[Any]:
    """No answer if it lies within a chat, or one, or the chosen and the rejected one."""
    given = _first_value(fields, ("completion", "output", "response"))
    rejected = _first_value(fields, _REJECTED_KEYS)
    if "chosen" not in fields and not rejected:
        pair = fields.get("output")
        return pair if "instruction" in fields and isinstance(pair, list) and len(pair) == 2 else given
    chosen = _first_value(fields, ("chosen", "chosen_response")) or given or _first_value(fields, _CHAT_KEYS)
    if not (chosen and rejected):
        missing = "rejected" if chosen else "chosen"
        raise ValueError(f"a preference pair needs 'chosen' and 'rejected', and this has no {missing!r}.")
    if "chosen" not in fields and not given and isinstance(chosen[0], list) and isinstance(rejected[0], str):
        chosen = chosen[0][-1:]
    return chosen + rejected


def _first_value(fields: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    return [fields[key] for key in keys if key in fields][:1]


def _prompt(fields: dict[str, Any], answers: list[Any]) -> list[Message] | str | None:
    """All that comes before the answers."""
    for key in (*_CHAT_KEYS, "prompt"):
        if key in fields and (key != "prompt" or isinstance(fields[key], list)):
            return _messages(fields[key], key)
    if "instruction" not in fields and "prompt" in fields:
        question = _string(fields["prompt"], "prompt")
        if not (fields.get("system") or fields.get("history")):
            return question if answers or "text" not in fields else None
    elif "instruction" in fields or (answers and not fields.keys().isdisjoint((*_QUESTION_KEYS, "input"))):
        keys = [key for key in _QUESTION_KEYS if key in fields][:1] + [key for key in _CONTEXT_KEYS if key in fields]
        question = "\n".join(filter(None, (_string(fields[key], key) for key in keys)))
    else:
        return None
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError(f"'history' must be a list of [question, answer] pairs, not {history!r:.60}.")
    turns = [*(_string(text, "history") for pair in history for text in pair), question]
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def _texts(prompt: str | None, answers: list[Any], fields: dict[str, Any]) -> list[Text]:
    texts = [_string(answer, "the answer") for answer in answers]
    if prompt is None and len(texts) == 2:
        if "text" in fields:
            return [Text(_string(fields["text"], "text"), text) for text in texts]
        shared = os.path.commonprefix(texts).rstrip(" ")
        return [Text(shared, text[len(shared) :]) for text in texts]
    if prompt is not None:
        return [Text(prompt, text) for text in texts or [""]]
    if "text" in fields and not texts:
        return [Text(None, _string(fields["text"], "text"))]
    raise ValueError(
        f"it has the keys {', '.join(map(str, fields))[:80] or '(none)'}. A record needs 'messages', 'conversations', "
        f"'instruction' and 'output', 'prompt' and 'completion', 'text', or 'chosen' and 'rejected'."
    )


def _chats(prompt: list[Message], answers: list[list[Message]], fields: dict[str, Any]) -> list[Chat]:
    ends_in_answer = bool(prompt) and prompt[-1]["role"] == "assistant"
    if len(answers) == 1 and ends_in_answer and _index_in_chat(answers[0][-1], prompt) is not None:
        answers = []  # the chat is whole, and a field repeats an answer
    chats = [_prompt_before(answer, prompt, answers[0]) + answer for answer in answers] or [prompt]
    if len(chats) == 2:
        shared = next((at for at, (a, b) in enumerate(zip(*chats, strict=False)) if a != b), min(map(len, chats)) - 1)
        first = min(shared, len(chats[0]) - len(answers[0])) if answers[0][0]["role"] == "assistant" else shared
    else:
        is_completion = bool(answers) and fields.keys().isdisjoint(_QUESTION_KEYS)
        first = min(len(prompt), len(chats[0]) - 1) if is_completion else 0
    if (system := fields.get("system") or fields.get("system_prompt")) and chats[0][0]["role"] != "system":
        chats = [[{"role": "system", "content": _string(system, "system")}, *chat] for chat in chats]
        first += 1
    tools = fields.get("tools") or None
    return [Chat(chat, first, json.loads(tools) if isinstance(tools, str) else tools) for chat in chats]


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
        return _messages(value if isinstance(value, list) else [value], "the answer")
    return [{"role": "assistant", "content": _string(value, "the answer")}]


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(each, Mapping) for each in value):
        raise ValueError(f"{name} must be a list of messages, each with a role and a content, not {value!r:.60}.")
    return [_message({key: v for key, v in each.items() if v is not None}) for each in value]


def _message(given: dict[str, Any]) -> Message:
    role = given.pop("role", None) or given.pop("from", None)
    if str(role).lower() not in _ROLES:
        raise ValueError(f"a message has the role {role!r}. Use system, user, assistant or tool.")
    content = given.pop("content", given.pop("value", "" if given.get("tool_calls") else None))
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(_string(part.get("text"), "a message's text") for part in content)
    if given.get("loss") is False:
        given["weight"] = 0
    if given.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message has the weight {given['weight']!r}. A turn is learnt (1) or not (0).")
    return given | {"role": _ROLES[role.lower()], "content": _string(content, "a message's content")}


def _string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r:.60}.")
    return value
