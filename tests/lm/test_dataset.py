"""ChatDataset: the forms of records, chat templates, marks, special tokens, and what is cut."""

import json
import re

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fastnlp_ds import lm
from tests.support import lm as tiny
from tests.support.chats import TOKENIZER, assistant, short, shown, user

SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
SYSTEM, EARLIER = {"role": "system", "content": "s"}, [user("h"), assistant("b"), user("q")]
IDS = TOKENIZER("abcd", add_special_tokens=False)["input_ids"]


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
        ({"question": "q", "answer": 42}, "u:q$ a:〔42$〕"),
        ({"prompt": "q", "query": "i", "response": 0}, "u:q i$ a:〔0$〕"),
        ({"prompt": "q", "completion": 0.5}, "<s>q〔0.5</s>〕"),
        ({"prompt": [user("q")], "answer": "a"}, "u:q$ a:〔a$〕"),
        ({"conversations": SHAREGPT, "answer": "for a metric", "label": 0, "id": 1}, "u:q$ a:〔a$〕"),
        ({"messages": json.dumps([user("q"), assistant([{"type": "text", "value": "a"}])])}, "u:q$ a:〔a$〕"),
        ({"conversations": SHAREGPT, "answer": {"spans": [1]}}, "u:q$ a:〔a$〕"),
        ({"question": "q", "answer": ["a", "also right"]}, "u:q$ a:〔a$〕"),
        ({"conversation": [{"assistant": "a", "human": "q"}]}, "u:q$ a:〔a$〕"),
        ({"prompt": "q", "response": "a", "history": [["h", "b"]]}, "u:h$ a:〔b$〕 u:q$ a:〔a$〕"),
        ({"prompt": "q", "completion": '[{"from": "user"}]'}, '<s>q〔[{"from": "user"}]</s>〕'),
        ({"text": "t", "input_ids": IDS, "labels": IDS}, "<s>〔t</s>〕"),
        ({"text": "t", "label": 0}, "<s>〔t</s>〕"),
        ({"segments": [{"text": "<s>q", "label": False}, {"text": "a</s>", "label": True}]}, "<s>q〔a</s>〕"),
        ({"input_ids": IDS, "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}, "a〔b〕c〔d〕"),
        ({"input_ids": IDS, "labels": [-100, -100, *IDS[2:]], "attention_mask": [1, 1, 1, 0]}, "ab〔c〕"),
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
        ({"system": "", "prompt": "q", "chosen": "a", "rejected": "z", "label": False}, "u:q$ a:〔%$〕"),
        ({"chosen_messages": SHAREGPT, "rejected_messages": [user("q"), assistant("z")]}, "u:q$ a:〔%$〕"),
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
    assert [row["answer"] for row in rows] == ["a", "", "c"] and not any("labels" in row for row in rows)
    assert TOKENIZER.decode(rows[0]["stop_tokens"]) == "</s><|im_end|>"
    with pytest.raises(ValueError, match="index 0: a prompt needs from 1 to max_length=9"):
        lm.ChatDataset(records, TOKENIZER, 9, prompts_only=True)


def test_a_prompts_answer_is_the_one_that_its_record_states_unless_that_is_bad():
    records = [{"messages": SHAREGPT, "answer": 4}, {"question": "q", "answer": ["4", "four"]}]
    records.append({"messages": SHAREGPT, "label": False})
    assert [row["answer"] for row in lm.ChatDataset(records, TOKENIZER, prompts_only=True)] == ["4", ["4", "four"], ""]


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
        ({"prompt": "q", "completion": "a", "label": 0}, "were dropped"),
        ({"conversations": SHAREGPT, "kto_tag": "False"}, "were dropped"),
        ({"instruction": "q", "output": "a", "weight": 0.0}, "were dropped"),
        ({"instruction": "q", "output": ""}, "were dropped"),
        ({"text": "q", "answer": 4}, "under 'answer' that is left out"),
        ({"text": "passage", "question": "q", "answer": "a"}, "under 'text' that is left out"),
        ({"text": None}, "were dropped"),
        ({"question": "q", "choices": ["x", "y"], "answer": 1}, "under 'choices' that is left out"),
        ({"conversations": SHAREGPT, "system": "rules"}, "lose a system message"),
    ],
)
def test_what_a_record_has_and_its_row_lacks_is_reported(record, remark, said):
    template = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    tokenizer = tiny.tokenizer(template.replace("in messages", "in messages if m.role != 'system'"))
    dataset = lm.ChatDataset([{"text": "fine"}, record], tokenizer)
    assert re.search(rf" 1 [^.]*{remark}[^.]*\(index 1\)", said[0])
    assert len(dataset) == 2 - (remark == "were dropped")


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
        (b'{"input_ids": [1, 999999]}', "has no token 999999"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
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


def test_the_records_with_a_string_prompt_all_take_the_template_or_none_does():
    records = [{"prompt": "q", "completion": "a"}] * 300 + [{"prompt": "q", "completion": "a", "system": "s"}]
    assert short(shown(lm.ChatDataset(records, TOKENIZER)[0])) == "u:q$ a:〔a$〕"


@pytest.mark.parametrize("mark", ["weight", "loss", "loss_scale", "loss_weight", "train", "training"])
def test_a_turn_is_learnt_as_its_mark_says(mark):
    turns = [user("q"), assistant("x", **{mark: 0.0}), user("r") | {mark: 0}, assistant("a", **{mark: True})]
    assert short(shown(lm.ChatDataset([{"messages": turns}], TOKENIZER)[0])) == "u:q$ a:x$ u:r$ a:〔a$〕"


def part(text, **mark):
    return {"type": "text", "text": text, **mark}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant([part(" q"), part("q", train=False), part("r", weight=1)]), "a:〔q〕q〔r$〕"),
        (assistant([part("x", weight=0)]), "a:x$"),
        (assistant("abcd", train_detail=[{"begin_offset": 1, "end_offset": 2, "train": True}]), "a:a〔bc〕d〔$〕"),
        (assistant([part("why|so", train=False), part("a")]), "a:so〔a$〕"),
        (assistant("a", reasoning_content=[part("x", train=False), part("y")]), "a:x〔ya$〕"),
        (assistant([{"type": "reasoning", "value": "y"}, {"type": "text", "value": "a"}]), "a:〔ya$〕"),
    ],
)
def test_a_part_of_an_answer_is_learnt_as_its_mark_says(answer, expected):
    written = "m.reasoning_content ~ m.content.split('|')[-1] | trim"
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("m.content", written))
    row = lm.ChatDataset([{"messages": [user("q"), answer, user("r"), assistant("z")]}], tokenizer)[0]
    assert short(shown(row, tokenizer)) == f"u:q$ {expected} u:r$ a:〔z$〕"


THINKING = tiny.CHATML.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' and plain }}{{ m.content }}"
)
THINKING = THINKING.replace("assistant\n{% endif", "assistant\n{{ '<think></think>' if plain }}{% endif")


@pytest.mark.parametrize("build", [tiny.tokenizer, lambda: tiny.tokenizer(spaces=True), slow_tokenizer], ids="bsp")
def test_an_added_token_is_a_token_unless_it_marks_turns(build):
    tokenizer = build()
    tokenizer.chat_template = "Answer with <own>." + THINKING.replace("<|im_start|>", "<|im_start|>[T]")
    tokenizer.add_tokens(["<think>", "<own>"], special_tokens=True)
    tokenizer.add_tokens(["[T]"])
    chat = [user("q"), assistant("<think><own>[T]<|im_end|>")]
    row = lm.ChatDataset([{"messages": chat}], tokenizer, chat_template_kwargs={"plain": True})[0]
    learnt = row["labels"][row["labels"] != -100].tolist()
    assert learnt[:2] == tokenizer.convert_tokens_to_ids(["<think>", "<own>"])
    assert tokenizer.decode(learnt[2:]) == "[T]<|im_end|><|im_end|>"
    assert learnt.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 1
    assert tokenizer.convert_tokens_to_ids("[T]") not in learnt or not tokenizer.is_fast
    (text,) = lm.ChatDataset([{"text": "<own>"}], tokenizer)
    assert tokenizer.convert_tokens_to_ids("<own>") in text["input_ids"]


def test_a_records_template_settings_outrank_those_of_its_dataset():
    tokenizer = tiny.tokenizer(THINKING)
    records = [{"conversations": SHAREGPT, "chat_template_kwargs": own} for own in ({"plain": None}, {"plain": False})]
    settings = {"chat_template_kwargs": {"plain": True}}
    rows = lm.ChatDataset(records, tokenizer, **settings)
    assert [short(shown(row, tokenizer)) for row in rows] == ["u:q$ a:<think></think>〔a$〕", "u:q$ a:〔a$〕"]
    prompts = lm.ChatDataset(records, tokenizer, prompts_only=True, **settings)
    assert [short(tokenizer.decode(row["input_ids"])) for row in prompts] == ["u:q$ a:<think></think>", "u:q$ a:"]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, slow_tokenizer()], ids=["with an opening", "without"])
@settings(max_examples=20)
@given(length=st.integers(1, 30), limit=st.integers(2, 12))
def test_a_long_text_becomes_rows_that_learn_each_token_once(tokenizer, length, limit):
    records = [{"text": "zyxwvutsrqponmlkjihgfedcba0123"[:length]}]
    (whole,) = lm.ChatDataset(records, tokenizer, 100)
    dataset = lm.ChatDataset(records, tokenizer, limit)
    assert [label for row in dataset for label in row["labels"][1:].tolist()] == whole["labels"][1:].tolist()
    assert max(dataset.lengths) <= limit and set(dataset.lengths[:-1]) <= {limit}
    assert dataset.num_lost_tokens == dataset.num_cut == 0


def test_a_long_chat_ends_with_its_last_answer_that_fits(said):
    records = [{"messages": [user("q"), assistant("aaaa"), user("r"), assistant("bbbb"), user("s"), assistant("c")]}]
    (whole,) = lm.ChatDataset(records, TOKENIZER).lengths
    for limit, expected in [
        (23, "u:q$ a:〔aaa〕"),
        (50, "u:q$ a:〔aaaa$〕"),
        (60, "u:q$ a:〔aaaa$〕 u:r$ a:〔bbbb$〕"),
    ]:
        dataset = lm.ChatDataset(records, TOKENIZER, limit)
        assert short(shown(dataset[0])) == expected
        assert (dataset.num_cut, dataset.num_lost_tokens) == (1, whole - dataset.lengths[0])
        assert f"loses {dataset.num_lost_tokens} tokens" in said[-1]


def test_generation_stops_where_an_answer_ends_and_not_within_one():
    turn = "[{{ m.role[0] | upper }}]{{ m.thinking ~ '[E][A]' if m.thinking }}{{ m.content }}"
    turn += "{{ '[R]' if loop.last else '[E]' }}"
    tokenizer = tiny.tokenizer("{% for m in messages %}" + turn + "{% endfor %}" + PROMPT, ["[U]", "[A]", "[E]", "[R]"])
    assert tokenizer.decode(lm.ChatDataset([{"messages": SHAREGPT * 2}], tokenizer).stop_tokens) == "[R]"
    segments = [{"text": "q", "label": False}, {"text": "a<|im_end|>\n", "label": True}]
    assert TOKENIZER.decode(lm.ChatDataset([{"segments": segments}], TOKENIZER).stop_tokens) == "<|im_end|>"
    assert (
        TOKENIZER.decode(lm.ChatDataset([{"messages": SHAREGPT}, {"text": "t"}], TOKENIZER).stop_tokens)
        == "<|im_end|></s>"
    )
