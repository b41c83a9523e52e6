"""ChatDataset: the forms of records, chat templates, and files."""

import gzip
import itertools
import json
import pickle
import re
import tracemalloc

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fastnlp_ds import lm, messages
from tests.support import lm as tiny

TOKENIZER = tiny.tokenizer()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def shown(row, tokenizer=TOKENIZER, prefix=""):
    """The row's text, with what is learnt in brackets."""
    ids, labels = row[prefix + "input_ids"].tolist(), row[prefix + "labels"].tolist()
    assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
    runs = itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    return "".join(("〔{}〕" if learnt else "{}").format(tokenizer.decode([t for t, _ in run])) for learnt, run in runs)


def short(text):
    return re.sub(r"<\|im_start\|>(.)\w+\n", r"\1:", text).replace("<|im_end|>", "$").replace("\n", " ").strip()


SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
SYSTEM, EARLIER = {"role": "system", "content": "s"}, [user("h"), assistant("b"), user("q")]


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(messages, "warn", (lines := []).append)
    return lines


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"messages": [user("你好"), assistant("您好！"), user("q"), assistant("a")]},
            "u:你好$ a:〔您好！$〕 u:q$ a:〔a$〕",
        ),
        ({"messages": [user("q"), assistant("x", weight=0), user("r"), assistant("a")]}, "u:q$ a:x$ u:r$ a:〔a$〕"),
        ({"messages": [user([{"type": "text", "text": "q"}]), assistant(""), user("r")]}, "u:q$ a:〔$〕 u:r$"),
        ({"conversations": SHAREGPT, "system": "s", "id": 3}, "s:s$ u:q$ a:〔a$〕"),
        ({"instruction": "q", "input": "", "output": "a", "history": None}, "u:q$ a:〔a$〕"),
        (
            {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "b"]], "text": "x"},
            "s:s$ u:h$ a:〔b$〕 u:q i$ a:〔a$〕",
        ),
        ({"prompt": "q ", "completion": "a"}, "<s>q 〔a</s>〕"),
        ({"prompt": [user("h"), assistant("b"), user("q")], "completion": [assistant("a")]}, "u:h$ a:b$ u:q$ a:〔a$〕"),
        ({"text": "文本"}, "<s>〔文本</s>〕"),
        ({"messages": [user("q"), assistant("x", loss=False), user("r"), assistant("a")]}, "u:q$ a:x$ u:r$ a:〔a$〕"),
        ({"instruction": "q", "context": "c", "response": "a"}, "u:q c$ a:〔a$〕"),
        ({"system_prompt": "s", "question": "q", "response": "a"}, "s:s$ u:q$ a:〔a$〕"),
        ({"conversations": SHAREGPT, "instruction": "q", "response": "a "}, "u:q$ a:〔a$〕"),
        ({"prompt": [SYSTEM], "completion": [user("q"), assistant("a")]}, "s:s$ u:q$ a:〔a$〕"),
        ({"prompt": EARLIER[:2], "completion": [user("q"), assistant("a")]}, "u:h$ a:b$ u:q$ a:〔a$〕"),
        ({"prompt": EARLIER, "completion": [*EARLIER, assistant("a")], "system": "s"}, "s:s$ u:h$ a:b$ u:q$ a:〔a$〕"),
    ],
)
def test_each_form_of_record(record, expected, said):
    assert short(shown(lm.ChatDataset([record], TOKENIZER)[0])) == expected
    assert not said


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": EARLIER, "chosen": [assistant("a")], "rejected": [assistant("z")]}, "u:h$ a:b$ u:q$ a:〔%$〕"),
        ({"messages": EARLIER, "chosen": assistant("a"), "rejected": "z"}, "u:h$ a:b$ u:q$ a:〔%$〕"),
        ({"chosen": [*EARLIER, assistant("a")], "rejected": [*EARLIER, assistant("z")]}, "u:h$ a:b$ u:q$ a:〔%$〕"),
        (
            {"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("z")]},
            "u:q$ a:〔%$〕",
        ),
        (
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "z"}},
            "u:q$ a:〔%$〕",
        ),
        (
            {"instruction": "q", "output": "o", "chosen": "a", "rejected": "z", "history": [["h", "b"]]},
            "u:h$ a:b$ u:q$ a:〔%$〕",
        ),
        ({"instruction": "q", "output": ["a", "z"]}, "u:q$ a:〔%$〕"),
        ({"prompt": "q ", "chosen": "a", "rejected": "z"}, "<s>q 〔%</s>〕"),
        ({"system": "s", "question": "q", "chosen": "a", "rejected": [assistant("z")]}, "s:s$ u:q$ a:〔%$〕"),
        ({"query": "q", "response": "a", "rejected_response": "z"}, "u:q$ a:〔%$〕"),
        ({"messages": [*EARLIER, assistant("a")], "rejected_response": "z"}, "u:h$ a:b$ u:q$ a:〔%$〕"),
        ({"messages": SHAREGPT, "rejected_messages": [user("q"), assistant("z")]}, "u:q$ a:〔%$〕"),
        ({"prompt": "Q?", "chosen": SHAREGPT, "rejected": [user("q"), assistant("z")]}, "u:q$ a:〔%$〕"),
        (
            {"prompt": [SYSTEM, user("q")], "chosen": SHAREGPT, "rejected": [user("q"), assistant("z")]},
            "s:s$ u:q$ a:〔%$〕",
        ),
        ({"chosen": "q: a", "rejected": "q: z"}, "<s>q:〔 %</s>〕"),
    ],
)
def test_each_form_of_pair(record, expected):
    dataset = lm.ChatDataset([record], TOKENIZER)
    assert short(shown(dataset[0])) == expected.replace("%", "a")
    assert short(shown(dataset[0], prefix="rejected_")) == expected.replace("%", "z")
    assert dataset.lengths.tolist() == [2 * len(dataset[0]["input_ids"])]


PROMPT = "{% if add_generation_prompt %}[A]{% endif %}"
TEMPLATES = {
    "trims": (
        "{% for m in messages %}[{{ m.role[0] | upper }}]{{ m.content | trim }} </s>{% endfor %}" + PROMPT,
        "[U]q </s>[A]〔a </s>〕[U]a </s>[A]〔q </s>〕",
    ),
    "has no prompt for the answer": (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}",
        "user: q</s>assistant: 〔a</s>〕user: a</s>assistant: 〔q</s>〕",
    ),
    "writes the last turns differently": (
        "{% for m in messages %}[{{ m.role[0] | upper }}]{{ 'rules ' if loop.revindex == 2 }}"
        "{{ '<think/>' if loop.last and m.role == 'assistant' }}{{ m.content | trim }}</s>{% endfor %}" + PROMPT,
        "[U]q</s>[A]〔a</s>〕[U]rules a</s>[A]〔<think/>q</s>〕",
    ),
    "ends a turn with the next one's token": (
        "{% for m in messages %}[{{ m.role[0] | upper }}]{{ m.content | trim }}{% endfor %}" + PROMPT,
        "[U]q[A]〔a[U]〕a[A]〔q</s>〕",
    ),
    "ends a turn with two tokens": (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}[A]</s>{% endfor %}",
        "user: q[A]</s>assistant: 〔a[A]</s>〕user: a[A]</s>assistant: 〔q[A]</s>〕",
    ),
    "has no special token": (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }} END\n{% endfor %}",
        "user: q END\nassistant: 〔a END\n〕user: a END\nassistant: 〔q END\n〕",
    ),
    "marks generation itself": (
        "{% for m in messages %}[{{ m.role[0] | upper }}]{% generation %}{{ m.content | trim }}{% endgeneration %}</s>"
        "{% endfor %}</s>" + PROMPT,
        "[U]q</s>[A]〔a</s>〕[U]a</s>[A]〔q</s>〕</s>",
    ),
}


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_any_template(template, expected):
    tokenizer = tiny.tokenizer(template, ["[U]", "[A]"])
    record = {"messages": [user("q"), assistant(" a\n"), user("a"), assistant("q")]}
    assert shown(lm.ChatDataset([record], tokenizer)[0], tokenizer) == expected


def test_a_tool_call_is_learnt_and_its_result_is_not():
    template = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}[R]{% else %}"
        "{{ '[' ~ m.role[0] | upper ~ ']' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}"
        "{{ m.tool_calls[0].name ~ '[C]' if m.tool_calls else '</s>' }}{% endif %}{% endfor %}" + PROMPT
    )
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    record = {"messages": [user("q"), call, {"role": "tool", "content": "42"}, assistant("a")], "tools": '[{"n": 1}]'}
    tokenizer = tiny.tokenizer(template, ["[U]", "[A]", "[C]", "[R]"])
    assert shown(lm.ChatDataset([record], tokenizer)[0], tokenizer) == '[{"n": 1}][U]q</s>[A]〔f[C]〕42[R]〔a</s>〕'
    with pytest.raises(ValueError, match="leaves out tool_calls"):
        lm.ChatDataset([record], TOKENIZER)


def slow_tokenizer():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0, chat_template=tiny.CHATML)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


TEXTS = st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "</s>", "<|im_", "end|>", "中", "🙂", " ", "\n", "a"]))


@pytest.mark.parametrize("tokenizer", [TOKENIZER, tiny.tokenizer(spaces=True), slow_tokenizer()], ids="bsp")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(texts=st.lists(TEXTS.map("".join), min_size=4, max_size=4))
def test_any_text_stays_text_and_exactly_the_answers_are_learnt(tokenizer, texts):
    turns = [(user, assistant)[number % 2](text) for number, text in enumerate(texts)]
    row = lm.ChatDataset([{"messages": turns}], tokenizer)[0]
    pattern = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n〔{}<|im_end|>〕\n" * 2
    assert shown(row, tokenizer) == pattern.format(*texts)
    special = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</s>"])
    assert [row["input_ids"].tolist().count(token) for token in special] == [4, 4, 0]
    plain = lm.ChatDataset([{"prompt": texts[0], "completion": "." + texts[1]}], tokenizer)[0]["input_ids"].tolist()
    assert [plain.count(token) for token in special] == [0, 0, 1]


def test_prompts_stop_where_the_last_answer_begins():
    records = [{"messages": [*EARLIER, assistant("a")]}, {"instruction": "q"}, {"prompt": "p", "completion": "c"}]
    rows = list(lm.ChatDataset(records, TOKENIZER, prompts_only=True))
    assert [short(TOKENIZER.decode(row["input_ids"])) for row in rows] == ["u:h$ a:b$ u:q$ a:", "u:q$ a:", "<s>p"]
    assert all(row.keys() == {"input_ids"} for row in rows)
    with pytest.raises(ValueError, match="index 0: a prompt needs from 1 to max_length=9"):
        lm.ChatDataset(records, TOKENIZER, 9, prompts_only=True)


def test_no_prompt_gives_its_answer_away():
    records = [{"prompt": "", "completion": "a"}, {"conversations": SHAREGPT, "response": "a"}]
    rows = lm.ChatDataset(records, TOKENIZER, prompts_only=True)
    assert [short(TOKENIZER.decode(row["input_ids"])) for row in rows] == ["<s>", "u:q$ a:"]


@pytest.mark.parametrize(
    ("record", "remark"),
    [
        ({"prompt": "q", "input": "i", "completion": "a"}, "under 'input' that is left out"),
        ({"conversations": SHAREGPT, "history": [["hh", "bb"]]}, "under 'history' that is left out"),
        ({"messages": [user("q"), assistant("<think>why</think>a")]}, "lose part of an answer"),
        ({"messages": [user("q"), assistant("a", reasoning_content="why")]}, "lose part of an answer"),
        ({"text": "<|im_start|>user"}, "spell a special token"),
        ({"prompt": "q", "completion": "a", "label": False}, "were dropped"),
    ],
)
def test_what_a_record_has_and_its_row_lacks_is_reported(record, remark, said):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    dataset = lm.ChatDataset([{"text": "fine"}, record], tokenizer)
    assert re.search(rf" 1 [^.]*{remark}[^.]*\(index 1\)", said[0])
    assert len(dataset) == 2 - (remark == "were dropped")


RECORDS = [{"prompt": "p" * p, "completion": "c" * c} for p, c in ((1, 1), (2, 20), (20, 2), (2, 0))]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS)).encode(), (2, 3, 4)),
        ("a.json", json.dumps(RECORDS, indent=1).encode("utf-16"), (6, 10, 14)),
        (
            "a.jsonl.gz",
            gzip.compress("\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"), mtime=0),
            (3, 5, 7),
        ),
    ],
    ids=["lines", "array", "gzip"],
)
def test_a_file_is_read_and_what_was_cut_or_dropped_is_reported(tmp_path, said, name, content, lines):
    (tmp_path / name).write_bytes(content)
    dataset = pickle.loads(pickle.dumps(lm.ChatDataset(tmp_path / name, TOKENIZER, max_length=6)))
    assert [shown(row) for row in dataset] == ["<s>p〔c</s>〕", "<s>pp〔ccc〕"]
    assert (dataset.num_cut, dataset.num_dropped, dataset.lengths.tolist()) == (1, 2, [4, 6])
    report = (
        r"1 were cut to max_length=6 \(line {}\).*no answer begins.*\(line {}\).*have no answer to learn \(line {}\)"
    )
    assert re.search(report.format(*lines), said[0])


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "\xd6\xd0"}', "Save it as UTF-8"),
        (b'{"text": "\\ud83d"}', "half a character"),
        (b'"a"', "must be an object"),
        (b'{"body": "a"}', "it has the keys body"),
        (b'{"text": 3}', "must be a string"),
        (b'{"messages": []}', "list of messages"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be a string"),
        (b'{"instruction": "q", "output": "a", "history": ["h"]}', "list of \\[question, answer\\]"),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "the weight 0.5"),
        (b'{"prompt": "q", "chosen": "a"}', "has no 'rejected'"),
        (b'{"prompt": "q", "chosen": "a", "rejected": "z"}', "are mixed"),
    ],
)
def test_a_bad_record_names_its_file_and_line(tmp_path, line, problem):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=f"bad.jsonl, line 3: .*{problem}"):
        lm.ChatDataset(tmp_path / "bad.jsonl", TOKENIZER)


def test_what_leaves_nothing_to_learn_is_refused():
    chat = [{"conversations": SHAREGPT}]
    for records, tokenizer, problem in [
        ([], TOKENIZER, "no record to learn from"),
        ([{"messages": [user("q")]}], TOKENIZER, "1 were dropped"),
        (chat, tiny.tokenizer(None), "Set tokenizer.chat_template"),
        (chat, tiny.tokenizer("{{ raise_exception('No!') }}"), "index 0: .* refuses it: No!"),
    ]:
        with pytest.raises(ValueError, match=problem):
            lm.ChatDataset(records, tokenizer)


@pytest.mark.slow
def test_a_record_costs_a_few_bytes_of_memory():
    peaks = []
    for count in (600, 600, 3600):
        tracemalloc.start()
        lm.ChatDataset(({"text": f"{number:40}"} for number in range(count)), TOKENIZER)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 3000 * 50
