"""The docs' snippets run, their links lead somewhere, and the messages that they quote exist."""

import ast
import inspect
import json
import operator
import os
import re
import runpy
import shlex
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds.commands import cli
from tests.support import hf, lm, toy
from tests.support.docs import PAGES, blocks
from tests.support.optimizers import no_optimizer
from tests.support.pool import ROOT
from tests.support.scripts import TORCHRUN, WARM_THEN_COLD


@pytest.mark.parametrize("cpu_script", WARM_THEN_COLD, indirect=True)
def test_the_readmes_snippet_runs_quietly(cpu_script):
    english, chinese = (blocks("python")[f"README{suffix}.md:0"] for suffix in ("", ".zh-CN"))
    assert ast.dump(ast.parse(english)) == ast.dump(ast.parse(chinese))
    cpu_script.write(english, "my 项目/train.py")
    output = cpu_script.run("my 项目/train.py", env={"COLUMNS": "80"})
    lines = output.splitlines()
    starts = [
        "No GPU or NPU was found",
        "strategy='auto' chose",
        "Strategy:  ",
        "Parameters:   9 trainable of 9",
        "Global batch: 32 = 16 x 2",
        "Memory: ",
        "Loss:         by weights, since it is one mean",
        *(f"Epoch {epoch}/20 took" for epoch in range(1, 21)),
        "Finished:     80 step(s)",
        "Peak memory: ",
    ]
    assert float(lines[-3].split("loss:")[1]) < 0.01
    assert len(lines) == len(starts) and all(start in line for start, line in zip(starts, lines, strict=True)), lines


def for_a_language_model(folder):
    from fastNLP import Metric

    (folder / "dev.jsonl").write_text(blocks("jsonl")["docs/fine-tuning.md:0"])
    (folder / "faq.csv").write_text("Title,Reply,system\nWhy?,Because.,Linux\n")
    network = lm.talking(tokenizer := lm.tokenizer())
    given = {"lm": fastnlp_ds.lm, "Metric": Metric, "tokenizer": tokenizer, "network": network}
    loader = DataLoader(lm.rows(4), 2, collate_fn=fastnlp_ds.lm.pack)
    return given | {"optimizer": lm.sgd(network), "train_dataloader": loader}


def run_snippet(code, folder):
    """With what the page takes as given. A callback that it defines is trained with, and a loader is read."""
    import fastNLP
    import transformers

    os.chdir(folder)
    job, own = toy.Job(n_epochs=1), folder / f"model{os.environ['RANK']}"
    given = {"fastNLP": fastNLP, "fastnlp_ds": fastnlp_ds, "torch": torch, "DataLoader": DataLoader, "name": own}
    given |= {"Trainer": fastNLP.Trainer, "model": job.new_model(), "train_dataloader": DataLoader(toy.samples(4), 2)}
    given |= {"optimizer": toy.sgd(given["model"]), "dataset": fastNLP.DataSet({"input_ids": [[1], [2, 3]]})}
    trackers = {name: Mock() for name in ("wandb", "swanlab") if f"import {name}" in code}  # simulated
    sys.modules.update(trackers)
    if "from_pretrained(name)" in code:
        config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, n_positions=8)
        transformers.GPT2LMHeadModel(config).save_pretrained(own)
    if code.startswith(("with trainer.", "rows = trainer.")):
        given["dev_dataloader"] = given["train_dataloader"]
        given["trainer"] = job.new_trainer(model=given["model"])
    if "lm.ChatDataset" in code:
        own.mkdir()
        os.chdir(own)
        given |= for_a_language_model(own)
    file = folder / f"snippet{os.environ['RANK']}.py"  # fastNLP reads the source of a callback
    file.write_text(code)
    given = runpy.run_path(str(file), given)
    next(iter(given["train_dataloader"]))
    if "ExactMatch" in code:
        assert given["trainer"].evaluator.run().keys() == {"perplexity#p#dev", "exact#em#prompts"}
    for name in re.findall(r"class (\w+)\(Callback\)", code):
        job.new_trainer(given[name]()).run()
    for tracker in trackers.values():
        assert {call[0] for call in tracker.mock_calls} == ({"init", "log"} if os.environ["RANK"] == "0" else set())


@pytest.mark.parametrize("name", [name for name in blocks("python") if not re.search("README|guide|fine-tuning", name)])
@pytest.mark.slow
def test_a_python_snippet(cpu_ranks, tmp_path, name):
    (tmp_path / "shards").mkdir()
    shutil.copy(ROOT / "tests/corpus/format_1.h5", tmp_path / "shards")
    cpu_ranks.run(2, run_snippet, blocks("python")[name], tmp_path)


def scripts_of(page):
    """A guide's first script, and what each of its diffs makes of it."""
    scripts = [blocks("python")[f"{page}:0"]]
    for diff in (code for name, code in blocks("diff").items() if name.startswith(page)):
        script = scripts[-1]
        for hunk in diff.split("@@\n"):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
            assert script.count(old) == 1
            script = script.replace(old, new)
        scripts.append(script)
    return scripts


def final_accuracy(output):
    return float(re.search(r"Best result: +acc#dev = ([\d.]+)", output)[1])


@pytest.mark.slow
def test_the_guide_leads_to_a_run_that_resumes_under_a_launcher(cpu_script):
    plain, one, two, restartable, launched = scripts_of("docs/guide.md")
    cpu_script.write(plain)
    assert "acc#dev" in cpu_script.run("train.py")
    for script in (one, two, restartable):
        cpu_script.write(script)
        assert final_accuracy(output := cpu_script.run("train.py")) > 0.9
    assert blocks("text")["docs/guide.md:0"] in output
    shutil.rmtree(next(cpu_script.folder.glob("out/*/trainer-last")))
    cpu_script.write(launched)
    resumed = cpu_script.run(*TORCHRUN, "--nproc-per-node=2", "train.py", env={"DS_ACCELERATOR": "cpu"})
    assert "92 step(s)" in resumed and final_accuracy(resumed) == final_accuracy(output)
    assert torch.load(cpu_script.folder / "model/fastnlp_model.pkl.tar").keys() >= {"head.weight"}


@pytest.mark.parametrize("cpu_script", ["warm", "cold"], indirect=True)
@pytest.mark.slow
@pytest.mark.repeats("cold")
def test_each_step_of_the_fine_tuning_guide_trains(cpu_script):
    folder, page, everything = cpu_script.folder, "docs/fine-tuning.md", {"TEST_WITHOUT": ""}
    (base := lm.talking(tokenizer := lm.tokenizer())).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    steps = [("base", "tuned"), ("base", "lora"), ("lora", "dpo"), ("lora", "qlora")]
    for script, (start, end) in zip(scripts_of(page), steps, strict=True):
        for name in ("train", "dev"):
            (folder / f"{name}.jsonl").write_text(blocks("jsonl")[f"{page}:{int(start == 'lora')}"] * 40)
        cpu_script.write(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"))
        assert "perplexity#dev" in cpu_script.run("train.py", env=everything)
        before, after = (type(base).from_pretrained(folder / name).model.layers[0].mlp for name in (start, end))
        assert not torch.equal(before.up_proj.weight, after.up_proj.weight)
    assert "nothing was trained" in cpu_script.run("train.py", env=everything)
    cpu_script.write(blocks("python")[f"{page}:1"], "use.py")
    assert "'role': 'assistant'" in cpu_script.run("use.py", env=everything)


@pytest.mark.parametrize("page", ["guide.md", "runs.md", "fine-tuning.md", "troubleshooting.md"])
def test_a_chinese_page_has_the_snippets_and_the_messages_of_the_english_one(page):
    pattern = re.compile(r"^```.*?^```|^\| `[^`]*` \|", re.DOTALL | re.MULTILINE)
    english, chinese = (pattern.findall(PAGES[f"docs/{folder}{page}"]) for folder in ("", "zh/"))
    assert len(english) > 5 and english == chinese


@pytest.mark.parametrize("name", blocks("json"))
def test_a_config(ranks, name):
    job = toy.Job(optimizer=no_optimizer, options={"config": json.loads(blocks("json")[name])})
    weights, _ = ranks.run(1, toy.train, job)[0]
    assert not torch.equal(weights["head.weight"], job.new_model().head.weight)


COMMANDS = sorted(
    set(re.findall(r"^fastnlp-ds (?!doctor|train|preview)(.*)", "".join(blocks("sh").values()), re.MULTILINE))
)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").write_text("Good film in Paris.")
    shutil.copytree(ROOT / "tests/checkpoint/format_1/checkpoint", "CHECKPOINT")
    words = [
        str(hf.saved_bert(tmp_path / "bert")) if word.startswith("google-bert/") else word
        for word in shlex.split(command, comments=True)
    ]
    assert cli.main(words) == 0


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)\s]+)\)", PAGES[page])):
        path = (ROOT / page).parent / file if file else ROOT / page
        text = "" if path.is_dir() else path.read_text()
        titles = [re.sub(r"[^\w -]", "", title.lower()) for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in [title.replace(" ", "-") for title in titles]


@pytest.mark.parametrize("module", [fastnlp_ds, fastnlp_ds.callbacks, fastnlp_ds.data, fastnlp_ds.lm, fastnlp_ds.nn])
def test_the_reference_has_every_name_with_its_signature(module):
    section = PAGES["docs/reference.md"].split(f"## `{module.__name__}`\n")[1].split("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    listed = dict(re.findall(r"`([\w.]+)(\(.*?\))?`", cells))
    assert {name.partition(".")[0] for name in listed} == set(module.__all__)
    for name in filter(listed.get, listed):
        parameters = inspect.signature(operator.attrgetter(name)(module)).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
        assert listed[name] == str(inspect.Signature(bare))


def test_troubleshooting_quotes_real_messages():
    nodes = [node for file in ROOT.glob("fastnlp_ds/**/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.*?)` \|", PAGES["docs/troubleshooting.md"], re.MULTILINE)
    assert quoted and [message for message in quoted if message not in strings] == []


def test_the_tour_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["docs/architecture.md"])
    assert len(paths) > 50
    assert [path for path in paths if not ((ROOT / "fastnlp_ds" / path).exists() or (ROOT / path).exists())] == []
