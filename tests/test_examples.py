"""The examples as users run them."""

import ast
import re

import pytest

import fastnlp_ds
from tests.support import hf
from tests.support.pool import ROOT
from tests.support.scripts import WARM_THEN_COLD, run_example


def test_the_examples_import_only_public_names():
    modules = (fastnlp_ds, fastnlp_ds.callbacks, fastnlp_ds.data, fastnlp_ds.lm, fastnlp_ds.nn)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    public |= {"fastnlp_ds", "fastnlp_ds.data", "fastnlp_ds.lm"}
    nodes = [node for file in ROOT.glob("examples/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = {
        f"{node.module}.{each.name}" if isinstance(node, ast.ImportFrom) else each.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for each in node.names
    }
    assert "fastnlp_ds.nn.MoE" in names and {name for name in names if name.startswith("fastnlp_ds")} <= public


def figure(output, name):
    return float(re.fullmatch(rf"{name}: (\d\.\d{{4}})", output.splitlines()[-1])[1])


@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.slow
def test_the_demo_learns(script):
    assert figure(script.run(ROOT / "examples/text_classification.py", "--epochs", 3), "test accuracy") > 0.7


@pytest.fixture
def tiny_bert(tmp_path):
    return hf.saved_bert(tmp_path / "bert")


@pytest.mark.slow
def test_the_classifier_saves_resumes_and_exports(ranks, tmp_path, tiny_bert):
    import transformers

    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "good film\tyes\nbad film\tno\n" * 20)
    flags = ["--train", tmp_path / "a.tsv", "--model", tiny_bert, "--lr", 0.01, "--batch-size", 2, "--epochs", 5]
    flags += ["--save", tmp_path / "out", "--strategy", "deepspeed_stage_3"]
    ranks.run(2, run_example, "text_classification", *flags)
    assert figure(ranks.outputs[0], "test accuracy") == 1 and " took " in ranks.outputs[0]

    ranks.run(2, run_example, "text_classification", *flags, "--export", tmp_path / "model")
    assert " took " not in ranks.outputs[0]  # nothing was left to train
    classify = transformers.pipeline("text-classification", str(tmp_path / "model"))
    assert [result["label"] for result in classify(["good film", "bad film"])] == ["yes", "no"]


@pytest.mark.parametrize(("pretrained", "tag"), [(False, "U-LOC"), (True, "B-LOC")])
@pytest.mark.core("pretrained", [False])
def test_the_tagger_learns(ranks, tmp_path, tiny_bert, pretrained, tag):
    (tmp_path / "a.conll").write_text(("1 films O\n2 in O\n3 Paris {0}\n\n1 Paris {0}\n2 film O\n\n" * 20).format(tag))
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


@pytest.mark.slow
def test_the_language_model_learns_and_shows_its_experts_load(ranks, tmp_path):
    (tmp_path / "a.txt").write_text("one two three four five six seven.\n\n" * 150)
    flags = ["--train", tmp_path / "a.txt", "--width", 16, "--experts", 4, "--batch-size", 1, "--lr", 0.02]
    ranks.run(2, run_example, "moe_language_model", *flags, "--epochs", 3)
    assert float(ranks.outputs[0].split("held-out perplexity: ")[1]) < 1.5  # a guess would have 9
    shares = re.findall(r'"layer 1#load": "(.*)"', ranks.outputs[0])[-1].replace("%", "").split()
    assert len(shares) == 4 and 98 <= sum(map(int, shares)) <= 102
