"""ChatDataset: tools, their calls and their results."""

import json

import pyarrow
import pytest

from fastnlp_ds import lm
from tests.support import lm as tiny
from tests.support.chats import TOKENIZER, assistant, shown, user

PROMPT = "{% if add_generation_prompt %}[A]{% endif %}"
SCHEMA = {"properties": {"x": {"type": "string"}, "y": {"type": ["integer", "null"]}}}
TOOL = {"name": "f", "parameters": SCHEMA}
CALL = {"name": "f", "arguments": {"x": "北"}}
WRITTEN = '(f {"x": "北"})'


def tokenizer(
    call="c.function.name ~ ' ' ~ c.function.arguments | tojson", tools="t.function.name", result="m.content"
):
    template = (
        "{% for t in tools or [] %}{{ TOOLS }};{% endfor %}{% for m in messages %}[{{ m.role[0] | upper }}]"
        "{{ RESULT if m.role == 'tool' else m.content }}{% for c in m.tool_calls %}({{ CALL }}){% endfor %}</s>"
        "{% endfor %}" + PROMPT
    )
    template = template.replace("TOOLS", tools).replace("CALL", call).replace("RESULT", f"({result})")
    return tiny.tokenizer(template, ["[U]", "[A]", "[T]"])


def chat(*turns, tools=(TOOL,)):
    return {"messages": [user("q"), *turns, {"role": "tool", "content": "42"}, assistant("a")], "tools": list(tools)}


def call_turn(content, **more):
    return {"role": "tool_call", "content": content, **more}


def openai(arguments):
    return assistant(None, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([{"from": "function_call", "value": json.dumps(CALL)}], "〔%</s>〕"),
        ([{"from": "function_call", "value": json.dumps([CALL, CALL])}], "〔%%</s>〕"),
        ([call_turn(f"<think>{{t}}</think>{json.dumps(CALL)}")], "〔<think>{t}</think>%</s>〕"),
        ([call_turn(f"So.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>")], "〔So.%</s>〕"),
        ([assistant("So."), call_turn(json.dumps(CALL)), call_turn(CALL)], "〔So.%%</s>〕"),
        ([assistant("So.", loss=False), call_turn(CALL)], "So.〔%</s>〕"),
        ([assistant("So."), call_turn(CALL, loss=False)], "〔So.〕%</s>"),
        ([assistant([{"type": "tool_call", "value": json.dumps(CALL)}])], "〔%</s>〕"),
        ([assistant(None, function_call=CALL)], "〔%</s>〕"),
        ([openai(json.dumps(CALL["arguments"]))], "〔%</s>〕"),
        ([openai({"x": "北", "unknown": None})], "〔%</s>〕"),
        ([openai({"x": None, "y": None})], '〔(f {"y": null})</s>〕'),
        ([openai('{"x": null}')], '〔(f {"x": null})</s>〕'),
    ],
)
def test_each_form_of_call_is_learnt_in_the_templates_own(turns, expected):
    own = tokenizer()
    written = shown(lm.ChatDataset([chat(*turns)], own)[0], own)
    assert written == f"f;[U]q</s>[A]{expected.replace('%', WRITTEN)}[T]42</s>[A]〔a</s>〕"


@pytest.mark.parametrize(
    "parts",
    [
        {"call": "c.function.name + ' ' + c.function.arguments"},
        {"call": "c.function.name ~ ' ' ~ c.function.arguments"},
        {"call": "c.name ~ ' ' ~ c.arguments | tojson", "tools": "t.name"},
        {"result": "m.content if m.tool_call_id | length == 9 else raise_exception('No id')"},
    ],
    ids=["needs a string", "would write Python", "flat", "needs ids"],
)
@pytest.mark.parametrize("arguments", [CALL["arguments"], '{"x": "北"}'])
def test_a_template_gets_a_call_in_the_form_that_it_needs(parts, arguments):
    own = tokenizer(**parts)
    written = shown(lm.ChatDataset([chat(openai(arguments))], own)[0], own)
    assert written == f"f;[U]q</s>[A]〔{WRITTEN}</s>〕[T]42</s>[A]〔a</s>〕"


@pytest.mark.parametrize(
    ("parts", "lost"),
    [
        ({"tools": "''"}, "tools"),
        ({"call": "''"}, "tool_calls"),
        ({"call": "c.function.name"}, "a call's arguments"),
        ({"call": "c.function | tojson if loop.first"}, "tool_calls after a turn's first"),
        ({"result": "''"}, "a tool's result"),
    ],
)
@pytest.mark.parametrize("prompts_only", [False, True])
def test_a_template_that_leaves_something_out_is_an_error(parts, lost, prompts_only):
    with pytest.raises(ValueError, match=f"index 0: the chat template leaves out {lost}\\."):
        lm.ChatDataset([chat(call_turn([CALL, CALL]))], tokenizer(**parts), prompts_only=prompts_only)


def test_records_that_went_through_arrow_give_the_same_rows():
    def record(name):
        function = {"name": name, "parameters": {"properties": {name: {"type": "string"}}}}
        call = {"type": "function", "function": {"name": name, "arguments": {name: {name: 1}}}}
        return chat(assistant("", tool_calls=[call]), tools=[{"type": "function", "function": function}])

    own = tokenizer(tools="t | tojson")
    records = [record("f"), record("g")]
    filled = pyarrow.Table.from_pylist(records).to_pylist()
    expected = [own.apply_chat_template(each["messages"], each["tools"], tokenize=False) for each in records]
    assert filled != records
    assert [own.decode(row["input_ids"]) for row in lm.ChatDataset(filled, own)] == expected


def test_a_call_is_found_where_the_template_moves_the_tools_to_the_last_question():
    own = tokenizer(tools="''")
    moving = "{{ tools[0].function.name if tools and m == (messages | selectattr('role', 'eq', 'user') | list)[-1] }}"
    needs_call = "{{ raise_exception('No call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
    own.chat_template = own.chat_template.replace("messages %}", "messages %}" + moving + needs_call)
    record = chat(call_turn(CALL))
    record["messages"] += [user("r"), assistant("b")]
    assert shown(lm.ChatDataset([record], own)[0], own).startswith(
        f";[U]q</s>[A]〔{WRITTEN}</s>〕[T]42</s>[A]〔a</s>〕f[U]"
    )


def test_a_result_that_the_template_writes_within_the_calling_turn_is_not_learnt():
    template = (
        "{% for m in messages if m.role != 'tool' %}[{{ m.role[0] | upper }}]{% for c in m.tool_calls %}"
        "{{ c.function.name }}[Q]{{ c.function.arguments.values() | join }}[Q][T]{% for r in messages %}"
        "{{ '[Q]' ~ r.content ~ '[Q]' if r.role == 'tool' }}{% endfor %}{% endfor %}{{ m.content }}</s>{% endfor %}"
    )
    own = tiny.tokenizer(template + PROMPT, ["[U]", "[A]", "[T]", "[Q]"])
    row = lm.ChatDataset([chat(assistant("So."), call_turn(CALL), tools=())], own)[0]
    assert shown(row, own) == "[U]q</s>[A]〔f[Q]北[Q][T]〕[Q]42[Q]〔So.</s>〕[A]〔a</s>〕"


def test_a_prompt_keeps_a_call_as_its_answer_and_no_argument_spells_a_marker():
    own = tokenizer()
    record = {"messages": [user("q"), openai('{"x": "\\u005bU]"}')]}
    assert lm.ChatDataset([record], own, prompts_only=True)[0]["answer"] == '(f {"x": "[U]"})'
    assert lm.ChatDataset([record], own)[0]["input_ids"].tolist().count(own.convert_tokens_to_ids("[U]")) == 1


def test_a_tool_call_is_learnt_and_its_result_is_not():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}[R]{% else %}"
        "{{ '[' ~ m.role[0] | upper ~ ']' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}"
        "{{ m.tool_calls[0].name ~ '[C]' if m.tool_calls else '</s>' }}{% endif %}{% endfor %}" + PROMPT
    )
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    record = {"messages": [user("q"), call, {"role": "tool", "content": "42"}, assistant("a")], "tools": '[{"n": 1}]'}
    own = tiny.tokenizer(template, ["[U]", "[A]", "[C]", "[R]"])
    assert shown(lm.ChatDataset([record], own)[0], own) == '[{"n": 1}][U]q</s>[A]〔f[C]〕42[R]〔a</s>〕'
    with pytest.raises(ValueError, match="leaves out tool_calls"):
        lm.ChatDataset([record], TOKENIZER)
