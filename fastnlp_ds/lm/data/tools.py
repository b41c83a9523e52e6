"""Giving tools, calls and results to a chat template in the form that it takes, and seeing that it writes them."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastnlp_ds.lm.data.documents import Chat
from fastnlp_ds.lm.data.turns import Message, parsed, without_nulls

Render = Callable[[list[Message], Any], str]
"""A chat template, on messages and tools. It raises ValueError for what it refuses."""

_RESULT_ROLES = ("tool", "ipython")
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "a"}}, "required": ["city"]}
PROBE = Chat(
    [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "qxcall", "arguments": {"city": "qxvalue"}}]},
        {"role": "tool", "content": "qxresult"},
        {"role": "assistant", "content": "!"},
    ],
    tools=[{"name": "qxtool", "description": "a", "parameters": _SCHEMA}],
)
_OTHER_TEMPLATE = "Set a chat template that has them, or write them into the messages' content"


@dataclass(frozen=True)
class ToolFormat:
    """What a template needs. The defaults are those of Transformers' documentation."""

    has_flat_tools: bool = False  # with no "function" around the name
    has_flat_calls: bool = False
    has_null_content: bool = False  # in a turn that has only calls
    needs_ids: bool = False
    has_json_arguments: bool = False  # a string, in place of an object

    @staticmethod
    def find(render: Render) -> "ToolFormat":
        """The first format in which the template writes the most of a call, and writes it as the model should."""

        def merits(candidate: ToolFormat) -> list[bool]:
            with contextlib.suppress(ValueError):
                chat = candidate.adapted(PROBE)
                text = render(chat.messages, chat.tools)
                flaws = ('\\"qxvalue', "'city': 'qxvalue'")
                shown = [word in text for word in ("qxcall", "qxvalue", "qxtool", "qxresult")]
                return shown + [flaw not in text for flaw in flaws]
            return []

        return max((ToolFormat(*flags) for flags in itertools.product((False, True), repeat=5)), key=merits)

    def adapted(self, chat: Chat) -> Chat:
        """The chat as the template takes it. A result without an id is that of the next call that has had none."""
        tools = _functions(chat.tools)
        schemas = {tool.get("name"): tool.get("parameters") for tool in tools}
        numbers = itertools.count(1)
        messages = []
        unanswered: list[dict[str, Any]] = []
        for message in chat.messages:
            if message.get("tool_calls"):
                calls = [{"id": f"call{next(numbers):05}"} | c if self.needs_ids else c for c in message["tool_calls"]]
                unanswered = list(calls)
                message = message | {"tool_calls": [self._call(call, schemas.get(call["name"])) for call in calls]}
                if self.has_null_content and not message["content"]:
                    message["content"] = None
            elif message["role"] in _RESULT_ROLES and unanswered and "tool_call_id" not in message:
                call = next((each for each in unanswered if each["name"] == message.get("name")), unanswered[0])
                unanswered.remove(call)
                message = without_nulls({"name": call["name"], "tool_call_id": call.get("id")}) | message
            messages.append(message)
        listed = [tool if self.has_flat_tools or "name" not in tool else _nested(tool) for tool in tools]
        return replace(chat, messages=messages, tools=listed or None)

    def _call(self, call: dict[str, Any], schema: Any) -> dict[str, Any]:
        given = call["arguments"]
        if isinstance(given, str):
            arguments = given if self.has_json_arguments else parsed(given.strip() or "{}", "a call's 'arguments'")
        else:
            arguments = _without_filling(given, schema)
            arguments = json.dumps(arguments, ensure_ascii=False) if self.has_json_arguments else arguments
        function = {"name": call["name"], "arguments": arguments}
        return (function if self.has_flat_calls else _nested(function)) | without_nulls({"id": call.get("id")})


def has_tools(chat: Chat) -> bool:
    """Whether a chat has tools, calls or results."""
    return bool(chat.tools) or any(m.get("tool_calls") or m["role"] in _RESULT_ROLES for m in chat.messages)


def check_written(chat: Chat, render: Render, tool_format: ToolFormat) -> None:
    """Raise if the template leaves out a tool, a call, its arguments or its result. Each gets a word of its own."""
    words: dict[str, str] = {}

    def word(what: str) -> str:
        words[new := f"qx{len(words)}xq"] = what
        return new

    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if message["role"] in _RESULT_ROLES:
            message["content"] = word("a tool's result")
        if calls := message.get("tool_calls"):
            names = [word("tool_calls" if not at else "tool_calls after a turn's first") for at in range(len(calls))]
            message["tool_calls"] = [
                call | {"name": name, "arguments": {"a": word("a call's arguments")} if call["arguments"] else {}}
                for call, name in zip(calls, names, strict=True)
            ]
    tools = [tool | {"name": word("tools")} for tool in _functions(chat.tools)]
    marked = tool_format.adapted(replace(chat, messages=messages, tools=tools))
    text = render(marked.messages, marked.tools)
    if missing := next((what for each, what in words.items() if each not in text), None):
        more = ' and pass columns={"tools": None}' if tools else ""
        raise ValueError(f"the chat template leaves out {missing}. {_OTHER_TEMPLATE}{more}.")


def _nested(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _functions(given: Any) -> list[dict[str, Any]]:
    """Each tool's own description. Unless they came as JSON, without the nulls that Arrow has filled in."""
    found = parsed(given, "'tools'") or []
    tools = []
    for each in found if isinstance(found, list) else [found]:
        tool = parsed(each, "a tool")
        if not isinstance(tool, Mapping):
            raise ValueError(f"a tool must be an object with its name and parameters, not {tool!r:.60}.")
        if not isinstance(given, str) and not isinstance(each, str) and _is_filled(given):
            tool = _without_filling(tool, None)
        tools.append(dict(tool["function"] if isinstance(tool.get("function"), Mapping) else tool))
    return tools


def _is_filled(value: Any) -> bool:
    """Whether a schema has a null where none makes sense."""
    if isinstance(value, Mapping):
        return any(key not in ("default", "const") if v is None else _is_filled(v) for key, v in value.items())
    return isinstance(value, list) and any(map(_is_filled, value))


def _without_filling(value: Any, schema: Any) -> Any:
    """A value without its null keys, but for those that its JSON schema requires or lets be null."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [_without_filling(each, schema.get("items")) for each in value]
    if not isinstance(value, Mapping):
        return value
    properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
    kept = {}
    for key, each in value.items():
        if each is not None or key in (schema.get("required") or ()) or _admits_null(properties.get(key)):
            kept[key] = _without_filling(each, properties.get(key))
    return kept


def _admits_null(schema: Any) -> bool:
    return isinstance(schema, Mapping) and bool(
        schema.get("nullable") or "'null'" in str([schema.get("type"), schema.get("anyOf")])
    )
