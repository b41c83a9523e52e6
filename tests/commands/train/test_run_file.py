"""A run file's options, and the slips that are reported before any weights load."""

import dataclasses
import json
import re

import pytest
import transformers
import yaml

from fastnlp_ds.commands import cli
from fastnlp_ds.commands.train import run_file
from tests.support import runs
from tests.support.docs import PAGES, blocks
from tests.support.pool import ROOT

LEAST = "task: classification\nmodel: m\ntrain: a.csv\noutput: out\n"


def read(tmp_path, text, *changes):
    (tmp_path / "run.yaml").write_text(text)
    return run_file.read(tmp_path / "run.yaml", changes)


def test_changes_outrank_the_file(tmp_path):
    changes = ["learning_rate=1e-4", "output=2027", "deepspeed.strategy=deepspeed_stage_3", "steps=5", "evaluate=0.1"]
    run = read(tmp_path, LEAST + "epochs: 2\ndeepspeed: {timeout: 9}\n", *changes, "task=seq2seq", "prefix=to German: ")
    assert (run.learning_rate, run.output, run.steps, run.epochs, run.evaluate) == (1e-4, "2027", 5, None, 0.1)
    assert run.deepspeed == {"timeout": 9, "strategy": "deepspeed_stage_3"} and run.prefix == "to German: "
    run = read(tmp_path, LEAST + "evaluate: b.csv", "train=[a, {path: b, weight: 0.5}]", "evaluate=null")
    assert [(each.path, each.weight) for each in run.train] == [("a", 1), ("b", 0.5)] and run.evaluate is None
    assert read(tmp_path, yaml.safe_dump(run.to_plain())) == run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Unknown option 'lerning_rate'. Did you mean 'learning_rate'?"),
        ("lr: 1\nepochs: two", "Did you mean 'learning_rate'?\n  - epochs must be a whole number from 1 up, not 'two'"),
        ("bf16: true", "Did you mean 'deepspeed.precision'?"),
        ("batch_size: true", "batch_size must be a whole number"),
        ("learning_rate: .nan", "learning_rate must be a number above 0"),
        ("warmup: 1.5", "warmup must be a share"),
        ("devices: 0", "a list of cards such as [0, 2]"),
        ("optimizer: adam", "Did you mean 'adamw'?"),
        ("evaluate: 20", "or a share of train below 1"),
        ("evaluate: [{path: a, wieght: 2}]", "Under evaluate: Unknown option 'wieght'. Did you mean 'weight'?"),
        ("evaluate: [{path: a, weight: 2}]", "each row counts once"),
        ("epochs: 1\nsteps: 2", "Keep one"),
        ("beta: 0.1", "beta is only for dpo"),
        ("quantize: true", "lora: 16"),
        ("deepspeed: {stratgy: auto}", "Did you mean 'strategy'?"),
        ("deepspeed: {config: {gradient_accumulation_steps: 4}}", "a run file says that with batch_size"),
        ("task: chat", "line 5: duplicate key 'task'"),
        ("seed: !!python/object/apply:os.getpid []", "line 5: could not determine a constructor"),
    ],
)
def test_a_slip_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, LEAST + text)


@pytest.mark.parametrize("command", ["train", "preview"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("task=clasification", "Did you mean 'classification'?"),
        ("output=null", "It needs output"),
        ("epochs", "not of the form KEY=VALUE"),
        ("train=clasification.jsonl", "Did you mean 'classification.jsonl'?"),
        ("model=./bsae", "Did you mean 'base'?"),
        ("columns.text=txet", "Did you mean 'text'?"),
        ("columns.lable=label", "Did you mean 'label'?"),
        ("metric=f1", "Choose from: accuracy, macro_f1"),
        ("max_length=513", "at most 512 tokens"),
        ("warmup=9", "the whole run has 3"),
        ("task=seq2seq", "no seq2seq head"),
        ("task=chat", "is no decoder"),
    ],
)
def test_nothing_is_loaded_or_written_after_a_slip(tmp_path, monkeypatch, capsys, command, change, message):
    monkeypatch.chdir(tmp_path)
    path = runs.write_run(tmp_path, "classification")
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    assert cli.main([command, str(path), change]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["config.json", "run.yaml", "model.safetensors"])
def test_an_output_with_other_files_of_our_names_is_left_alone(tmp_path, capsys, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(json.dumps({}))
    assert cli.main(["train", str(runs.write_run(tmp_path, "classification"))]) == 1
    assert f"has {name} from elsewhere" in capsys.readouterr().err


@pytest.mark.parametrize("name", [*blocks("yaml"), *(f"configs/runs/{task}.yaml" for task in run_file.TASKS)])
def test_the_run_files_of_the_manual_and_of_configs_are_valid(tmp_path, name):
    stated = yaml.safe_load(blocks("yaml").get(name) or (ROOT / name).read_text())
    assert read(tmp_path, yaml.safe_dump(yaml.safe_load(LEAST) | stated)).task in run_file.TASKS


def test_the_manual_has_each_option():
    table = PAGES["docs/runs.md"].split("\n| Option |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert listed == [field.name for field in dataclasses.fields(run_file.Run)]
