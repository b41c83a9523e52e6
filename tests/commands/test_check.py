"""`fastnlp-ds check` on real scripts. Each run of one starts three processes, so most are repeats."""

import os
import re
import shutil
import signal

import pytest

from fastnlp_ds.commands import cli
from tests.support.pool import ROOT

SLOW, SOAK = pytest.mark.slow, pytest.mark.soak


def files_in(folder):
    return {path for path in folder.rglob("*") if not re.fullmatch(r"[0-9a-f]{32}\.log", path.name)}


def check(script, *arguments, **environment):
    """The exit code and the output of a check, which must leave no file and no process."""
    shutil.copy(ROOT / "tests/commands/tagger.py", script.folder)
    (script.folder / "tmp").mkdir()
    before = files_in(script.folder)
    job = script.start(
        "-m", "fastnlp_ds", "check", *arguments, env={"TMPDIR": str(script.folder / "tmp"), **environment}
    )
    code = job.finish(timeout=600)
    assert files_in(script.folder) == before
    return code, job.output


def too_large(output):
    return set(re.findall(r"^(.*?) +\S+ +\S+  TOO LARGE", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("features", "rows"),
    [
        pytest.param("false_weight", {"loss", "gradient", "worst parameter"}, marks=SLOW),
        pytest.param("false_weight bf16", {"gradient"}, marks=SOAK),
        pytest.param("false_step false_metric stream", {"update", "right#dev"}, marks=SOAK),
        pytest.param("false_average false_probe", {"predictions", "other state"}, marks=SOAK),
        pytest.param("own_step false_step", {"update"}, marks=SOAK),
    ],
)
def test_a_fault_fails(script, features, rows):
    code, output = check(script, "tagger.py", *features.split())
    assert code == 1 and "FAILED" in output, output
    assert too_large(output) >= rows if "bf16" in features else too_large(output) == rows, output
    name = r"(\w+\.(weight|bias)|parameter \d of the Adam at tagger\.py:\d+)"
    assert re.search(rf"^worst parameter .* {name}, at step \d", output, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "setup"),
    [
        ("tagger.py masks noise adversary fitlog stage_3", "stage_3, 2 rank(s)"),
        ("tagger.py config no_device dice masks", "stage_2, 2 rank(s)"),
        ("--ranks 3 --steps 5 tagger.py no_device stream bf16", "Checked 5 step(s)"),
        ("tagger.py fp16-mixed", "that overflowed"),
        ("tagger.py average probe stage_3", "4 step(s) and 2 evaluations"),
        ("tagger.py average probe bf16 often short", "3 step(s) and 2 evaluations"),
        ("tagger.py own_step", "Checked 6 step(s)"),
        ("tagger.py own_step sam", "Checked 4 step(s)"),
        ("tagger.py own_step sam closure stage_3", "Checked 4 step(s)"),
    ],
)
@SOAK
def test_a_right_script_passes(script, arguments, setup):
    code, output = check(script, *arguments.split())
    assert code == 0 and "PASSED" in output and setup in output and "right#dev" in output, output


@SOAK
def test_a_run_without_an_update_does_not_pass(script):
    code, output = check(script, "tagger.py", "own_step", "never", "short")
    assert code == 1 and "no update was compared for optimizer 1 (AdamW)" in output, output
    assert "\nupdate " not in output


@SOAK
def test_it_runs_on_cards(npu_script):
    code, output = check(npu_script, "tagger.py", "noise", "stage_3")
    assert code == 0 and "2 rank(s) on npu" in output, output


@pytest.mark.parametrize(
    "example",
    [
        pytest.param("text_classification.py --save out --export model", marks=SLOW),
        pytest.param("ngram_classifier.py --rows 50000", marks=SOAK),
        pytest.param("sequence_labelling.py", marks=SOAK),
        pytest.param("moe_language_model.py", marks=SOAK),
        pytest.param("moe_language_model.py --precision bf16", marks=SOAK),
        pytest.param("pretrain_mlm.py --strategy deepspeed_stage_3", marks=SOAK),
    ],
)
def test_an_example_passes(script, example):
    name, *flags = example.split()
    environment = {"TEST_WITHOUT": ""} if name == "pretrain_mlm.py" else {}
    code, output = check(script, ROOT / "examples" / name, *flags, **environment)
    assert code == 0 and "Checked 4 step(s) and one evaluation" in output, output
    assert all(f"\n{row} " in output for row in ("loss", "gradient", "worst parameter", "update"))


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("too_large", "One process cannot hold the batch .* ran out of memory.* smaller batch size"),
        ("killed", "One process cannot hold the batch .* was killed"),
        ("raises", "failed with exit code 1 as written(.|\n)*The disk is full"),
        ("plain", "Its Trainer has no deepspeed_kwargs"),
    ],
)
@SOAK
def test_a_script_that_cannot_be_compared_is_told_why(script, feature, message):
    code, output = check(script, "tagger.py", feature)
    assert code == 1 and re.search(message, output), output


@SOAK
def test_a_script_must_import_the_package_itself(script):
    script.write("import fastNLP\nfastNLP.Trainer(None, [], [], deepspeed_kwargs={})")
    code, output = check(script, "train.py")
    assert code == 1 and "Add `import fastnlp_ds`" in output, output


@pytest.mark.parametrize(
    ("options", "source", "message"),
    [
        ([], "import sys; print(sys.argv[1:])", "before any Trainer's run()(.|\n)*'--steps', '9', '-h'"),
        (["--ranks", "2"], "import os, time; time.sleep(99 / (os.environ['RANK'] == '0'))", "ZeroDivisionError"),
        (["--steps", "0"], "", "must be 1 or more"),
        ([], None, "There is no script"),
    ],
)
def test_a_script_that_does_not_train(tmp_path, capsys, options, source, message):
    if source is not None:
        (tmp_path / "a.py").write_text(source)
    assert cli.main(["check", *options, str(tmp_path / "a.py"), "--steps", "9", "-h"]) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=SOAK)])
def test_no_process_outlives_the_command(script, number):
    script.write(f"import os, time\nif os.fork():\n    os.kill(os.getppid(), {int(number)})\ntime.sleep(99)")
    job = script.start("-m", "fastnlp_ds", "check", "train.py", env={"TMPDIR": os.fspath(script.folder)})
    assert job.finish(timeout=60) == (130 if number == signal.SIGTERM else -number)
