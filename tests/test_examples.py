"""The examples as users run them, and their readers on files as people save them."""

import json
import re

import datafiles
import pytest
import torch

from tests.support import lm
from tests.support.pool import ROOT
from tests.support.scripts import WARM_THEN_COLD

PAIRS = [('Card, "lost"', "card"), ("我的卡丢了", "card"), ("Rates?", "fx")]
CSV = 'text,label\n"Card, ""lost""",card\n我的卡丢了,card\nRates?,fx\n'


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.encode("utf-16"),
        ("Survey of May\n\n" + CSV + ",\n,\n").encode(),
        'Label;Text\ncard;"Card, ""lost"""\ncard;我的卡丢了\nfx;Rates?'.encode(),
        'id\ttext\tcategory\n1\tCard, "lost"\tcard\n2\t我的卡丢了\tcard\n3\tRates?\tfx\n'.encode(),
        CSV.replace("Card, ", "Card,\n").encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    assert datafiles.read_table(tmp_path / "a.csv") == PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\n,x\n", "no text under 'text'"),
        ("a,b\n1,2\n", "no header with a text column"),
        ("text,label\nfine,x\none, two,x\n", "line 3: it has 3 cells"),
        ("text,label\nunlabelled,\n", "line 2: 'unlabelled' has no label"),
        ('text,label\n"open,x\nnext,y\n', "line 2"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(datafiles.DataError, match=message):
        datafiles.read_table(tmp_path / "a.csv")


def test_conll_sentences_end_at_blank_lines_and_lone_tabs(tmp_path):
    (tmp_path / "a").write_text("-DOCSTART- -X- O\n\n# id = 1\nNew NNP B-LOC\nYork\tI-LOC\n\t\n#\tO\n")
    assert datafiles.read_conll(tmp_path / "a") == [(["New", "York"], ["B-LOC", "I-LOC"]), (["#"], ["O"])]
    (tmp_path / "a").write_text("New B-LOC\nYork\n")
    with pytest.raises(datafiles.DataError, match="line 2"):
        datafiles.read_conll(tmp_path / "a")


def figure(output, name):
    return float(re.fullmatch(rf"{name}: (\d\.\d{{4}})", output.splitlines()[-1])[1])


@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
def test_the_demo_learns(script):
    assert figure(script.run(ROOT / "examples/text_classification.py", "--epochs", 3), "test accuracy") > 0.7


def run_example(name, *arguments):
    import importlib
    import sys

    sys.argv = [name, *map(str, arguments)]
    importlib.import_module(name).main()


@pytest.fixture
def tiny_bert(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "Paris", "in", "##s"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    vocabulary = {word.lower() if word.isalpha() else word: i for i, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


@pytest.mark.exhaustive
def test_the_classifier_saves_resumes_and_exports(ranks, tmp_path, tiny_bert):
    import transformers

    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "good film\tyes\nbad film\tno\n" * 20)
    flags = ["--train", tmp_path / "a.tsv", "--model", tiny_bert, "--lr", 0.01, "--batch-size", 2, "--epochs", 5]
    flags += ["--save", tmp_path / "out", "--strategy", "deepspeed_stage_3"]
    ranks.run(2, run_example, "text_classification", *flags)
    assert figure(ranks.outputs[0], "test accuracy") == 1 and "Epoch:1," in ranks.outputs[0]

    ranks.run(2, run_example, "text_classification", *flags, "--export", tmp_path / "model")
    assert "Epoch:1," not in ranks.outputs[0]  # nothing was left to train
    classify = transformers.pipeline("text-classification", str(tmp_path / "model"))
    assert [result["label"] for result in classify(["good film", "bad film"])] == ["yes", "no"]


@pytest.mark.parametrize("pretrained", [False, True])
def test_the_tagger_learns(ranks, tmp_path, tiny_bert, pretrained):
    (tmp_path / "a.conll").write_text("films O\nin O\nParis B-LOC\n\nParis B-LOC\nfilm O\n\n" * 20)
    flags = ["--train", tmp_path / "a.conll", "--lr", 0.02, "--batch-size", 2, "--epochs", 4]
    ranks.run(2, run_example, "sequence_labelling", *flags, *(["--model", tiny_bert] if pretrained else []))
    assert figure(ranks.outputs[0], "test span F1") == 1


def test_the_ngram_classifier_learns(ranks, tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "good film\tyes\nbad film\tno\n" * 20)
    flags = [
        "--train",
        tmp_path / "a.tsv",
        "--rows",
        1000,
        "--batch-size",
        2,
        "--epochs",
        2,
        "--save",
        tmp_path / "out",
    ]
    ranks.run(2, run_example, "ngram_classifier", *flags)
    assert figure(ranks.outputs[0], "test accuracy") == 1


@pytest.mark.exhaustive
def test_the_language_model_learns_and_shows_its_experts_load(ranks, tmp_path):
    (tmp_path / "a.txt").write_text("one two three four five six seven.\n\n" * 150)
    flags = ["--train", tmp_path / "a.txt", "--width", 16, "--experts", 4, "--batch-size", 1, "--lr", 0.02]
    ranks.run(2, run_example, "moe_language_model", *flags, "--epochs", 3)
    assert float(ranks.outputs[0].split("held-out perplexity: ")[1]) < 1.5  # a guess would have 9
    shares = re.findall(r'"layer 1#load": "(.*)"', ranks.outputs[0])[-1].replace("%", "").split()
    assert len(shares) == 4 and 98 <= sum(map(int, shares)) <= 102


def perplexities(output):
    return tuple(map(float, re.search(r"held-out perplexity: (.*) before, (.*) after", output).groups()))


@pytest.fixture
def tiny_llama(tmp_path):
    torch.manual_seed(0)
    lm.talking(tokenizer := lm.tokenizer()).save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.exhaustive
def test_fine_tuning_saves_resumes_and_exports(ranks, tmp_path, tiny_llama):
    import transformers

    (tmp_path / "a.json").write_text(json.dumps([{"instruction": "Hi", "output": "yes"}] * 20))
    flags = ["--train", tmp_path / "a.json", "--model", tiny_llama, "--lr", 0.05, "--batch-size", 1, "--epochs", 3]
    flags += ["--save", tmp_path / "out"]
    ranks.run(2, run_example, "finetune", *flags)
    first = perplexities(ranks.outputs[0])
    assert first[0] > 50 and first[1] < 1.2 and "answer: 'yes'" in ranks.outputs[0]

    ranks.run(2, run_example, "finetune", *flags, "--strategy", "deepspeed_stage_3", "--export", tmp_path / "model")
    assert "Epoch:1," not in ranks.outputs[0] and perplexities(ranks.outputs[0]) == pytest.approx(first, rel=1e-3)
    (reply,) = transformers.pipeline("text-generation", str(tmp_path / "model"))(
        [{"role": "user", "content": "Hi"}], do_sample=False
    )
    assert reply["generated_text"][-1]["content"] == "yes"


def test_fine_tuning_an_adapter_on_preferences(ranks, tmp_path, tiny_llama):
    import peft

    (tmp_path / "a.json").write_text(json.dumps([{"instruction": "Hi", "chosen": "yes", "rejected": "no"}] * 20))
    flags = ["--train", tmp_path / "a.json", "--model", tiny_llama, "--lr", 0.01, "--epochs", 2, "--batch-size", 2]
    ranks.run(2, run_example, "finetune", *flags, "--lora", 2, "--export", tmp_path / "adapter")
    assert "gained more: 2 of 2" in ranks.outputs[0]
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert all(weight.any() for name, weight in tuned.named_parameters() if "lora_B" in name)


@pytest.mark.exhaustive
def test_fine_tuning_needs_no_arguments(ranks):
    ranks.run(2, run_example, "finetune", timeout=300)
    assert perplexities(ranks.outputs[0])[1] < 2
