"""The turns of a chat as the usual tools write them, brought to the form that chat templates take."""

import json
import numbers
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]

MARKS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale")
"""The keys with which OpenAI, ms-swift, Axolotl and LLaMA-Factory say whether something is learnt."""
UNLEARNT = "unlearnt"
"""In an answer that is learnt in part, by its keys, the spans that are not. One that is not at all has weight 0."""

_CALL = "tool_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", _CALL)},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "observations", "function", "function_response", "tool_response"), "tool"),
    "function_call": _CALL,
}
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
}
_DETAILS = {"train_detail": "content", "training_detail": "content", "reasoning_training_detail": "reasoning_content"}
_SPELT_MESSAGE = re.compile(rf"""(?is)\s*\[?\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


def messages_of(value: Any, name: str) -> list[Message]:
    """A list of turns, or its JSON. A turn that is a call joins the assistant's turn before it."""
    turns = parsed(value, name)
    if isinstance(turns, list):
        turns = [parsed(each, name) if isinstance(each, str) and each.startswith("{") else each for each in turns]
    if not isinstance(turns, list) or not turns or not all(isinstance(each, Mapping) for each in turns):
        raise ValueError(f"{name} must be a list of messages, each with a role and a content, not {value!r:.60}.")
    messages: list[Message] = []
    for turn in (turn for each in turns for turn in _turns_in(each)):
        message, is_call = _message(without_nulls(turn))
        if is_call and messages and messages[-1]["role"] == "assistant" and not message["content"]:
            _join_calls(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _turns_in(given: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """ms-swift also has a question and its answer in one object, each under its role."""
    if given.keys().isdisjoint(("role", "from")) and (roles := [key for key in _ROLES if given.get(key) is not None]):
        in_order = sorted(roles, key=lambda key: (_ROLES[key] != "system", _ROLES[key] != "user"))
        return [{"role": role, "content": given[role]} for role in in_order]
    return [given]


def spells_messages(text: str) -> bool:
    """Whether a text is that of messages, or of one, as JSON or Python writes them."""
    return bool(_SPELT_MESSAGE.match(text))


def parsed(value: Any, name: str) -> Any:
    """A value that may have been given as JSON, as in a table's cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({error}): {value!r:.60}.") from None


def without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the keys of all others, with null."""
    return {key: value for key, value in given.items() if value is not None}


def string(value: Any, name: str, *, or_number: bool = False) -> str:
    """The value, checked to be a text."""
    if or_number and isinstance(value, numbers.Number) and value == value:  # NaN is a table's empty cell
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r:.60}.")
    return str(value)


def says_no(mark: Any) -> bool:
    """Whether a mark is false or zero, perhaps as a table spells those."""
    return str(mark).strip().lower() in ("false", "0", "0.0")


def _is_learnt(marked: dict[str, Any]) -> bool:
    """Take the marks out of a message or a part of one, and return what they say."""
    marks = {key: marked.pop(key) for key in MARKS if key in marked}
    for key, mark in marks.items():
        if not says_no(mark) and str(mark).lower() not in ("true", "1", "1.0"):
            raise ValueError(f"a message has the {key} {mark!r}. A turn is learnt (1) or not (0).")
    return not any(map(says_no, marks.values()))


def _message(given: dict[str, Any]) -> tuple[Message, bool]:
    """The message, and whether it was a turn of its own for a call."""
    spelt = given.pop("role", None) or given.pop("from", None)
    if (role := _ROLES.get(str(spelt).lower().replace("-", "_"))) is None:
        raise ValueError(f"a message has the role {spelt!r}. Use system, user, assistant or tool.")
    calls = _calls(given.pop("tool_calls", None) or given.pop("function_call", None) or [])
    has_other_text = bool(calls) or "reasoning_content" in given
    content = given.pop("content", given.pop("value", "" if has_other_text else None))
    is_call = role == _CALL
    if is_call and not calls and not _are_parts(content):
        content, calls = _split_call_turn(content)
    elif role == "tool" and isinstance(content, list | Mapping) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message = given | {"role": "assistant" if is_call else role, "content": ""}
    is_answer = message["role"] == "assistant"
    is_learnt = _is_learnt(message) if is_answer else False
    parts = [("reasoning_content", each) for each in _parts(message.pop("reasoning_content", []))]
    unlearnt: dict[str, list[Span]] = {}
    for key, part in parts + [("content", each) for each in _parts(content)]:
        kind = part.get("type", "text")
        value = next((part[name] for name in ("text", "value", "content", "thinking") if name in part), part)
        if kind == _CALL:
            calls += _calls(value)
            unlearnt |= {} if _is_learnt(part) else {"tool_calls": []}
            continue
        key = key if kind == "text" else _PART_KINDS.get(kind, key)
        before = message.get(key, "")
        message[key] = before + string(value if kind in _PART_KINDS else part, "a message's content", or_number=True)
        if is_answer and not _is_learnt(part):
            unlearnt.setdefault(key, []).append((len(before), len(message[key])))
    for name, key in _DETAILS.items():
        if details := message.pop(name, None):
            unlearnt.setdefault(key, []).extend(_outside_details(details, len(message.get(key, ""))))
    if calls:
        message["tool_calls"] = calls
    if is_answer:
        is_all_out = not calls and _covers(unlearnt, message)
        message |= {"weight": 0} if is_all_out or not is_learnt else {UNLEARNT: unlearnt} if unlearnt else {}
    return message, is_call


def _are_parts(content: Any) -> bool:
    kinds = (*_PART_KINDS, _CALL)
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(p, Mapping) and p.get("type") in kinds for p in content)
    )


def _parts(content: Any) -> list[dict[str, Any]]:
    given = content if isinstance(content, list) else [content]
    return [without_nulls(each) if isinstance(each, Mapping) else {"text": each} for each in given]


def _outside_details(details: Any, length: int) -> list[Span]:
    """Axolotl lists ranges of characters, each with its last one, and learns only those that have `train`."""
    try:
        learnt = sorted((int(each["begin_offset"]), int(each["end_offset"]) + 1) for each in details if each["train"])
    except (KeyError, TypeError):
        raise ValueError(f"each detail needs begin_offset, end_offset and train, unlike {details!r:.60}.") from None
    starts = accumulate((stop for _, stop in learnt), max, initial=0)
    stops = [*(start for start, _ in learnt), length]
    return [(start, min(stop, length)) for start, stop in zip(starts, stops, strict=True) if start < min(stop, length)]


def _covers(unlearnt: dict[str, list[Span]], message: Message) -> bool:
    """Whether the spans leave no text of the message."""
    size = len(message["content"]) + len(message.get("reasoning_content", ""))
    return bool(unlearnt) and sum(stop - start for spans in unlearnt.values() for start, stop in spans) >= size


def _split_call_turn(content: Any) -> tuple[str, list[dict[str, Any]]]:
    """The text and the calls of a turn that has their JSON: alone, after a thought, or between tags."""
    if not isinstance(content, str) or content.lstrip().startswith(("{", "[")):
        return "", _calls(content)
    if tagged := _TAGGED_CALL.findall(content):
        return _TAGGED_CALL.sub("", content).strip(), [call for each in tagged for call in _calls(each)]
    thought = found[0] if (found := _THOUGHT.match(content)) else ""
    return thought, _calls(content.removeprefix(thought))


def _calls(value: Any) -> list[dict[str, Any]]:
    """Each call with its `name`, and any `arguments` and `id`."""
    found = parsed(value, "a tool call")
    calls = []
    for each in found if isinstance(found, list) else [found]:
        call = parsed(each, "a tool call")
        call = without_nulls(call) if isinstance(call, Mapping) else {}
        call |= without_nulls(call.pop("function")) if isinstance(call.get("function"), Mapping) else {}
        if not isinstance(call.get("name"), str):
            raise ValueError(f"a tool call needs a name, and this is {each!r:.60}.")
        arguments = call.pop("arguments") if "arguments" in call else call.pop("parameters", {})
        if isinstance(value, str) or isinstance(each, str):  # so its nulls are its own, and none of Arrow's
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({key: call[key] for key in ("id", "name") if key in call} | {"arguments": arguments})
    return calls


def _join_calls(answer: Message, call: Message) -> None:
    """ms-swift writes an answer's text and each of its calls as turns of their own, each with its own mark."""
    had_calls = bool(answer.get("tool_calls"))
    answer["tool_calls"] = answer.get("tool_calls", []) + call.get("tool_calls", [])
    if answer.get("weight", 1) and not call.get("weight", 1):
        answer |= {UNLEARNT: answer.get(UNLEARNT, {}) | {"tool_calls": []}} if answer["content"] else {"weight": 0}
    elif not answer.get("weight", 1) and call.get("weight", 1) and not had_calls:
        del answer["weight"]
        answer[UNLEARNT] = {key: [(0, len(answer[key]))] for key in ("content", "reasoning_content") if key in answer}
