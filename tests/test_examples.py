"""The examples as users run them."""

import ast
import json
import re

import pytest
import torch

import fastnlp_ds
from tests.support import hf, lm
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


def perplexities(output):
    return tuple(map(float, re.search(r"held-out perplexity: (.*) before, (.*) after", output).groups()))


@pytest.fixture
def tiny_llama(tmp_path):
    torch.manual_seed(0)
    lm.talking(tokenizer := lm.tokenizer()).save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.slow
def test_fine_tuning_saves_resumes_and_exports(ranks, tmp_path, tiny_llama):
    import transformers

    (tmp_path / "a.json").write_text(json.dumps([{"instruction": "Hi", "output": "yes"}] * 20))
    flags = ["--train", tmp_path / "a.json", "--model", tiny_llama, "--lr", 0.05, "--batch-size", 1, "--epochs", 3]
    flags += ["--save", tmp_path / "out"]
    ranks.run(2, run_example, "finetune", *flags)
    first = perplexities(ranks.outputs[0])
    assert first[0] > 50 and first[1] < 1.2 and "answer: 'yes'" in ranks.outputs[0]

    ranks.run(2, run_example, "finetune", *flags, "--strategy", "deepspeed_stage_3", "--export", tmp_path / "model")
    assert " took " not in ranks.outputs[0] and perplexities(ranks.outputs[0]) == pytest.approx(first, rel=1e-3)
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


@pytest.mark.slow
def test_fine_tuning_in_4_bits_exports_the_model_that_it_has_scored(ranks, tmp_path, tiny_llama):
    import transformers

    record = {"instruction": "Hi", "output": "yes"}
    (tmp_path / "a.json").write_text(json.dumps([record] * 10))
    flags = ["--train", tmp_path / "a.json", "--model", tiny_llama, "--lr", 0.01, "--epochs", 2, "--lora", 2]
    flags += ["--quantize", "--strategy", "deepspeed_stage_3", "--merge", "--export", tmp_path / "out"]
    ranks.run(2, run_example, "finetune", *flags)
    row = fastnlp_ds.lm.ChatDataset([record], lm.tokenizer(), 99)[0]
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = lm.perplexity_of(merged, [{name: row[name] for name in ("input_ids", "labels")}])
    before, after = perplexities(ranks.outputs[0])
    assert after == pytest.approx(expected, rel=1e-3) and after < 0.99 * before


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "pairs"), [(2, True), (4, False), (None, False)])
def test_fine_tuning_goes_on_from_an_adapters_folder(ranks, tmp_path, tiny_llama, lora, pairs):
    import transformers

    def perplexity(folder):
        return lm.perplexity_of(transformers.AutoModelForCausalLM.from_pretrained(folder), [row])

    tuned = lm.lora(base=lambda: transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), task_type="CAUSAL_LM")
    tuned.save_pretrained(tmp_path / "tuned")
    if lora:
        lm.tokenizer().save_pretrained(tmp_path / "tuned")
    row = fastnlp_ds.lm.ChatDataset([{"instruction": "Hi", "output": "yes"}], lm.tokenizer(), 99)[0]
    row = {name: row[name] for name in ("input_ids", "labels")}
    record = {"instruction": "Hi"} | ({"chosen": "yes", "rejected": "no"} if pairs else {"output": "yes"})
    (tmp_path / "a.json").write_text(json.dumps([record] * 10))
    flags = ["--train", tmp_path / "a.json", "--model", tmp_path / "tuned", "--lr", 0.01, "--epochs", 2]
    ranks.run(2, run_example, "finetune", *flags, *(["--lora", lora] if lora else []), "--export", tmp_path / "out")
    expected = [perplexity(tmp_path / name) for name in ("tuned", "out")]
    assert perplexities(ranks.outputs[0]) == pytest.approx(expected, rel=1e-3)
    assert expected[0] != pytest.approx(perplexity(tiny_llama), rel=1e-2) and expected[1] < 0.99 * expected[0]
    assert (tmp_path / "out" / "adapter_config.json").exists() == (lora == 2)


@pytest.mark.slow
def test_fine_tuning_needs_no_arguments(ranks):
    ranks.run(2, run_example, "finetune", timeout=300)
    assert perplexities(ranks.outputs[0])[1] < 2
