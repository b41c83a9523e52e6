"""What each task makes of users' files, its scores, the order of the steps, and the preview."""

import json
import math
import re
from collections import Counter
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastnlp_ds import messages
from fastnlp_ds.commands import cli
from fastnlp_ds.commands.train import data, run_file
from tests.support import runs


@pytest.fixture
def load(tmp_path):
    def load(task, name, text, **options):
        (tmp_path / name).write_text(text)
        return runs.loaded(runs.write_run(tmp_path, task, train=str(tmp_path / name), **options))

    return load


def shown(task, rows):
    def line(pieces):
        return "".join(f"<{text}>" if is_learnt else text for text, is_learnt in pieces).strip()

    return [" | ".join(map(line, task.show(row).values())) for row in rows]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "id,Sentence,Category\n1,good,1\n2,bad film,0\n,Total,2\n", {}),
        ("a.csv", "Survey\n\nsaid;stars\ngood;1,0\nbad film;0\n", {"text": "Said", "label": "stars"}),
        ("a.tsv", "1\tgood\n0\tbad film\n", {"text": 2, "label": 1}),
        ("a.json", '[{"text": "good", "label": 1, "class": "x"}, {"text": "bad film", "label": 0.0}]', {}),
        ("a", '{"in": {"en": "good"}, "label": "01"}\n{"in": {"en": "bad film"}, "label": 0}', {"text": "in.en"}),
    ],
)
def test_labelled_texts(load, name, text, columns):
    task, found = load("classification", name, text, columns=columns)
    assert re.fullmatch(
        r"\[CLS] good \[SEP] \| <0?1>,\[CLS] bad film \[SEP] \| <0>", ",".join(shown(task, found.train))
    )


def test_a_pair_of_texts_is_found_and_cut(load):
    task, found = load("classification", "a.csv", "premise,hypothesis,label\ngood in,bad,b\nin,in,a\n", max_length=5)
    batch = task.collate(list(found.train))
    assert shown(task, found.train)[0] == "[CLS] good [SEP] bad [SEP] | <b>" and found.read[0][1].counts["cut"] == 1
    assert batch["inputs"]["token_type_ids"][0].tolist() == [0, 0, 0, 1, 1] and batch["labels"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("task", "name", "text", "message"),
    [
        ("classification", "a.csv", "foo,bar\nx,y\n", "Its columns are 'foo', 'bar'"),
        ("classification", "a.csv", "question,sentence,label\nx,y,z\n", "'sentence' and 'question' could each be"),
        ("classification", "a.csv", "text,label\nx,a\ny,\n", "a.csv, line 3: 'y' has no label"),
        ("classification", "a.csv", "text,label\n", "has no rows"),
        ("classification", "a.csv", "text,label\nx,yes\ny,YES\n", "a classifier needs two"),
        ("classification", "a.json", '{"text": "x", "label": ["a", "b"]}', "line 1: the label must be one text"),
        ("classification", "a.csv", "text,label\n" + "".join(f"x,0.{n}1\n" for n in range(30)), "are scores"),
        ("tagging", "a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: it has 2 tokens"),
        ("tagging", "a.jsonl", '{"tokens": ["a", "b"], "tags": ["B-X", "0"]}', "these are not: '0'"),
        ("seq2seq", "a.jsonl", '{"src": "a", "tgt": "b"}\n{"src": "a", "to": "b"}', "line 2: it has no 'tgt', but"),
        ("tagging", "a.conll", "a B-X\nb\n", "a.conll, line 2"),
        ("seq2seq", "a.jsonl", '{"instruction": "a", "input": "b", "output": "c"}', "could each be the source"),
        ("embedding", "a.csv", "sentence1,sentence2,score\na,b,3.8\n", "line 2: the label '3.8' is neither"),
        ("dpo", "a.jsonl", '{"instruction": "a", "output": "b"}', "has no 'chosen' and 'rejected'"),
    ],
)
def test_data_that_cannot_be_learnt_is_refused(load, task, name, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(task, name, text)


def test_rows_without_a_text_and_unknown_tokens_are_reported(load):
    task, found = load("classification", "a.csv", "text,label\ngood 片,a\n,a\nbad,b\n")
    dropped, unknown = data.remarks_on(found.read[0][1], task.run)
    assert re.fullmatch(r"1 dropped.*a.csv, line 3\)", dropped) and unknown.startswith("1 token(s) unknown")


def test_a_label_that_only_evaluate_has_is_refused(load, tmp_path):
    (tmp_path / "b.csv").write_text("text,label\nx,postive\n")
    with pytest.raises(ValueError, match="Did you mean 'positive'"):
        load("classification", "a.csv", "text,label\nx,positive\ny,bad\n", evaluate=str(tmp_path / "b.csv"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "films\tO\n\u200b\tO\nParis\tU-LOC\n\t\n"),
        ("a.tsv", "1\tfilms\tO\n2\t?\tO\n3\tParis\tU-LOC\n"),
        ("a.jsonl", '{"tokens": ["films", "", "Paris"], "pos_tags": [1, 2, 3], "ner_tags": ["O", "O", "U-LOC"]}'),
        ("a.csv", "tokens,tags\n['films'\xa0'?' 'Paris'],\"['O', 'O', 'U-LOC']\"\n"),
        ("a.tsv", "words\tlabels\nfilms ? Paris\tO O U-LOC\n"),
    ],
)
def test_a_tag_is_learnt_at_its_words_first_token(load, name, text):
    task, found = load("tagging", name, text)
    assert shown(task, found.train) == ["[CLS] film<O> ##s [UNK]<O> paris<B-LOC> [SEP]"]
    assert task.collate([found.train[0]])["labels"].tolist() == [[-100, 0, -100, 0, 1, -100]]


def scores(task, rows, preds):
    metric = task.metric()
    metric.update(torch.as_tensor(preds), task.collate(list(rows))["target"])
    return metric.get_metric()


def test_a_long_sentence_loses_no_word_and_its_spans_are_scored_whole(load):
    task, found = load("tagging", "a", "in O\nParis B-LOC\ngood I-LOC\nbad O\n\nParis B-LOC\n", max_length=4)
    assert [row["tags"] for row in found.train] == [["O", "B-LOC"], ["I-LOC", "O"], ["B-LOC"]]
    expected = {"f1": 0.5, "precision": 0.5, "recall": 0.5, "accuracy": 0.8}
    assert scores(task, found.train, [[0, 1], [0, 0], [1, 0]]) == expected


def test_parts_of_speech_are_scored_by_words(load):
    task, found = load("tagging", "a", "good ADJ\nfilm NOUN\n")
    assert scores(task, found.train, [[0, 0]]) == {"accuracy": 0.5} and task.run.metric == "accuracy"
    with pytest.raises(ValueError, match="mark no spans"):
        load("tagging", "a.jsonl", '{"tokens": ["a", "b"], "ner_tags": [0, 3]}', metric="f1")


@pytest.mark.parametrize(
    ("given", "learnt"),
    [
        ("B-X I-X E-X S-X O", "B-X I-X I-X B-X O"),
        ("B-X L-X U-X I-X O", "B-X I-X B-X B-X O"),
        ("B_X I_X O B_X O", "B-X I-X O B-X O"),
        ("B M E B E", "B-word I-word I-word B-word I-word"),
        ("X X O X O", "X X O X O"),
    ],
)
def test_spans_are_learnt_as_pipeline_reads_them(load, given, learnt):
    task, found = load("tagging", "a.jsonl", json.dumps({"tokens": ["in"] * 5, "tags": given.split()}))
    assert found.train[0]["tags"] == learnt.split()
    right = task.collate([found.train[0]])["labels"][:, 1:-1]
    assert scores(task, found.train, right)["f1"] == 1 > scores(task, found.train, right * 0)["f1"]


def test_the_lines_of_conll_u_that_are_no_words_are_left_out(load):
    lines = [("1-2", "goodfilm", "_"), ("1", "good", "ADJ"), ("2", "film", "NOUN"), ("2.1", "in", "ADP")]
    text = "".join("\t".join([number, word, word, tag, *"______"]) + "\n" for number, word, tag in lines)
    assert load("tagging", "a.conllu", text, columns={"tags": 4})[1].train[0]["tags"] == ["ADJ", "NOUN"]


def test_classes_are_scored(load):
    task, found = load("classification", "a.csv", "text,label\nx,a\nx,a\nx,a\nx,b\n")
    assert scores(task, found.train, [0, 0, 0, 0]) == pytest.approx({"accuracy": 0.75, "macro_f1": 3 / 7}, abs=1e-6)


def test_a_source_is_scored_once_against_all_its_targets(load, tmp_path):
    text = "mr,ref\nin,bad bad\nin,good film in paris\nbad,\nfilm,bad bad\n"
    task, found = load("seq2seq", "a.csv", text, evaluate=str(tmp_path / "a.csv"), prefix="good ")
    assert shown(task, found.train)[0] == "[CLS] good in [SEP] | <[CLS] bad bad [SEP]>"
    assert (len(found.train), len(found.evaluate), found.read[0][1].counts["dropped"]) == (3, 2, 1)
    perfect = scores(task, found.evaluate, [[5, 7, 9, 8], [6, 6, 3, 0]])
    assert perfect == {"bleu": 100, "chrf": 100, "rouge_l": 100}
    assert scores(task, found.evaluate, [[5, 7, 9, 8], [6, 5, 3, 0]])["rouge_l"] == 75


def test_a_query_is_ranked_against_all_documents(load, tmp_path):
    text = "question1,question2,is_duplicate\ngood,film,1\ngood,in,1\nbad,paris,1\nbad,good,0\n"
    task, found = load("embedding", "a.csv", text, evaluate=str(tmp_path / "a.csv"))
    assert len(found.train) == 3
    vectors = [[3.0, 1.0, 2.0], [2.0, 0.0, 1.0], *torch.eye(3).tolist()]
    ndcg = ((1 + 1 / 2) / (1 + 1 / math.log2(3)) + 1 / math.log2(3)) / 2
    expected = {"ndcg@10": ndcg, "mrr@10": 0.75, "accuracy@1": 0.5}
    assert scores(task, found.evaluate, vectors) == pytest.approx(expected, abs=1e-6)


def test_numbered_negatives_are_read(load):
    task, found = load("embedding", "a.csv", "anchor,positive,negative_1,negative_2\ngood,film,bad,in\n")
    assert list(task.show(found.train[0])) == ["query", "positive", "negative 1", "negative 2"]


def test_an_embedding_model_keeps_its_pooling_and_its_prompts(load, tmp_path):
    task, _ = load("embedding", "a.csv", "query,positive\ngood,film\n")
    stated = task.files() | {"config_sentence_transformers.json": {"prompts": {"query": "in ", "passage": "bad "}}}
    stated["1_Pooling/config.json"] |= {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    for name, content in stated.items():
        (tmp_path / "base" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "base" / name).write_text(json.dumps(content))
    task, found = load("embedding", "a.csv", "query,positive\ngood,film\n")
    assert shown(task, found.train) == ["[CLS] in good [SEP] | <[CLS] bad film [SEP]>"]
    assert task.files()["1_Pooling/config.json"] == stated["1_Pooling/config.json"]
    (tmp_path / "base/modules.json").write_text(json.dumps([{"type": "models.Dense", "path": "2_Dense"}]))
    with pytest.raises(ValueError, match="makes its vectors with Dense"):
        load("embedding", "a.csv", "query,positive\ngood,film\n")


def test_a_model_gets_a_chat_template_only_for_chats(load, tmp_path):
    runs.save_llama(tmp_path / "base", template=None)
    task, found = load("chat", "a.txt", "One.\n\nTwo.\n")
    assert shown(task, found.train)[1] == "<s><Two.</s>>" and not task.tokenizer.chat_template
    task, found = load("chat", "a.csv", "mr,ref\nHi,Ho\n", columns={"question": "mr", "answer": "ref"})
    assert shown(task, found.train) == ["<s>User:\nHi\nAssistant:\n<Ho</s>>"]


def test_a_hub_name_gives_its_splits_and_its_label_names(tmp_path, monkeypatch):
    """The hub is simulated."""
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    labels = {"train": [0, 1], "validation": [1], "test": [-1]}
    splits = {name: {"text": ["good"] * len(ids), "label": ids} for name, ids in labels.items()}
    splits = {name: datasets.Dataset.from_dict(columns, features) for name, columns in splits.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "hub")
    hub = {("some/reviews", None): datasets.load_from_disk(tmp_path / "hub")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    path = runs.write_run(tmp_path, "classification", train="some/reviews", evaluate="some/reviews")
    task, found = runs.loaded(path)
    assert [row["label"] for row in (*found.train, *found.evaluate)] == ["no", "yes", "yes"]
    assert task.run.evaluate[0].split == "validation"
    for split, message in (("test", "index 0: 'good' has no label"), ("tset", "Did you mean 'test'")):
        with pytest.raises(ValueError, match=message):
            runs.loaded(path, f"evaluate={{path: some/reviews, split: {split}}}")


@pytest.mark.parametrize("task", run_file.TASKS)
def test_what_is_held_out_shares_no_input_with_the_rest(tmp_path, task):
    path = runs.write_run(tmp_path, task, evaluate=0.3)
    runs.write_records(tmp_path / f"{task}.jsonl", runs.records(task) * 2)
    task, found = runs.loaded(path)
    everything = Counter(shown(task, found.read[0][1].items))
    kept = Counter(shown(task, found.train))
    assert found.num_held_out == 6 and kept.total() == 22 - found.num_held_out
    assert all(everything[row] == count for row, count in kept.items())


def test_chats_that_all_open_alike_are_held_out_by_what_follows(load):
    def chat(number):
        turns = [("user", "Hi"), ("assistant", "Hello"), ("user", f"{number // 2}?"), ("assistant", f"{number}")]
        return json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})

    assert load("chat", "a.jsonl", "\n".join(map(chat, range(40))), evaluate=0.1)[1].num_held_out == 4


def test_plain_prompts_for_a_chat_model_are_named_with_the_fix(load, monkeypatch):
    warnings = []
    monkeypatch.setattr(messages, "warn", warnings.append)
    text = json.dumps({"prompt": "Hi", "chosen": "yes", "rejected": "no"})
    load("dpo", "a.jsonl", text)
    task, found = load("dpo", "a.jsonl", text, columns={"instruction": "prompt"})
    assert len(warnings) == 1 and "{instruction: prompt}" in warnings[0] and "user\nHi" in shown(task, found.train)[0]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0.3, 1, 2, 2.5])), min_size=1, max_size=3), st.integers(1, 7)
)
def test_an_epoch_has_each_row_as_often_as_its_weight_says(sources, size):
    ends = np.cumsum([0, *(count for count, _ in sources)])
    parts = [(np.arange(count) + start, weight) for start, (count, weight) in zip(ends, sources, strict=False)]
    steps = data.Steps(parts, np.arange(ends[-1]), SimpleNamespace(batch_size=size, steps=None, epochs=2, seed=1))
    first = list(steps)
    counts = Counter(index for step in first for index in step)
    assert len(first) == len(steps) == steps.total / 2 and all(len(step) == size for step in first[:-1])
    for indices, weight in parts:
        assert sum(counts[index] for index in indices) == max(round(weight * len(indices)), 1)
        assert all(math.floor(weight) <= counts[index] <= math.ceil(weight) for index in indices)
    steps.set_epoch(1)
    by_steps = SimpleNamespace(batch_size=size, steps=len(first) + 1, epochs=None, seed=1)
    assert list(data.Steps(parts, np.arange(ends[-1]), by_steps)) == [*first, next(iter(steps))]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("classification", ["label:      ⟦no⟧", "labels:     2 in train: yes 6, no 5"]),
        ("tagging", ["paris⟦B-LOC⟧", "split into several rows"]),
        ("seq2seq", ["target:     ⟦[CLS] ", "cut to max_length=6"]),
        ("embedding", ["positive:   ⟦[CLS] "]),
        ("chat", ["assistant\\n⟦", "<|im_end|>⟧", "0 cut; 0 dropped"]),
        ("dpo", ["assistant\\n⟦yes<|im_end|>⟧", "rejected:"]),
    ],
)
def test_the_preview_marks_what_is_learnt_and_loads_no_weights(tmp_path, monkeypatch, capsys, task, expected):
    path = runs.write_run(tmp_path, task, max_length=99 if task in ("chat", "dpo") else 6)
    (tmp_path / "base/model.safetensors").unlink()
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    assert cli.main(["preview", str(path)]) == 0
    output = capsys.readouterr().out
    assert [text for text in [*expected, " rows, ", " tokens"] if text not in output] == [], output
    assert "\x1b" not in output and not (tmp_path / "out").exists()
