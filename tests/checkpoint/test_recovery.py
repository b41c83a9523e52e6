"""A restart falls back from a damaged checkpoint, and a resumed run keeps to its own folder."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
import torch
from fastNLP import CheckpointCallback, Metric, MoreEvaluateCallback
from torch.utils.data import DataLoader

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import manifest, verification
from tests.support import toy
from tests.support.checkpoints import FORMAT_1, alter, truncate
from tests.support.pool import reusable
from tests.support.resuming import StopAfter, Stopped
from tests.support.tiers import repeat
from tests.support.toy import STAGE_3, Job

JOB = Job(strategy=STAGE_3, optimizer=toy.adamw, n_epochs=1)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@reusable
def save_twice(folder):
    trainer = JOB.new_trainer(CheckpointCallback(folder, every_n_batches=3, save_object="trainer"))
    trainer.run()
    return toy.weights_of(trainer.model)


@reusable
def damage_and_restart(folder, seeds):
    """Returns the batch at which each restart would go on."""
    trainer, newest, places = JOB.new_trainer(), Path(latest_checkpoint(folder)), []
    files = sorted(path for path in newest.rglob("*") if path.is_file())
    for seed in seeds:
        chance = random.Random(seed)
        path = files[seed % len(files)]
        whole = path.read_bytes()
        at = chance.choice([chance.randrange(len(whole)), chance.randrange(40), len(whole) - 1])
        damaged = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        trainer.driver.barrier()
        if trainer.driver.global_rank == 0:
            path.write_bytes(damaged)
        trainer.driver.barrier()
        trainer.load_checkpoint(latest_checkpoint(folder))
        is_same = path.name == manifest.NAME and reads_alike(whole, damaged)  # as 1e-05 and 1E-05 do
        places.append(trainer.global_forward_batches - 3 * is_same)
        assert path.read_bytes() == damaged
        trainer.driver.barrier()
        if trainer.driver.global_rank == 0:
            path.write_bytes(whole)
    return places


def reads_alike(one, other):
    try:
        return json.loads(one) == json.loads(other)
    except ValueError:
        return False


@reusable
def restart(path):
    trainer = JOB.new_trainer()
    trainer.run(resume_from=latest_checkpoint(path) if isinstance(path, Path) else path)
    return toy.weights_of(trainer.model)


@pytest.mark.parametrize("count", [16, repeat(int(os.environ.get("DRAWS", 300)))])
@pytest.mark.slow
def test_a_restart_falls_back_from_any_damaged_byte(ranks, tmp_path, count):
    ranks.run(2, save_twice, tmp_path)
    assert ranks.run(2, damage_and_restart, tmp_path, range(count), timeout=60 + count) == [[3] * count] * 2
    assert ranks.outputs[0].count("Skipped") >= count - 1 and "Upgrade" not in ranks.outputs[0]


@reusable
def refused(path):
    with pytest.raises(CheckpointError) as caught:
        restart(path)
    return str(caught.value)


def restart_from_a_wrapped_path(folder, wrap):
    trainer = JOB.new_trainer()
    trainer.run(resume_from=wrap(latest_checkpoint(folder)))
    return toy.weights_of(trainer.model)


def refused_without_the_recipe(path):
    return refused(path)


def test_only_the_recipe_falls_back_and_never_to_nothing(ranks, tmp_path):
    expected = ranks.run(2, save_twice, tmp_path)[0]
    earlier, newest = sorted(tmp_path.glob("*/trainer-*"))
    alter(next(newest.glob("*/rank1-0.safetensors")))
    toy.assert_close(ranks.run(2, restart_from_a_wrapped_path, tmp_path, Path)[1], expected, 0)
    assert "Falling back to" in ranks.outputs[0]
    assert "checksum is wrong" in ranks.run(2, refused_without_the_recipe, str(newest))[1]
    alter(next(earlier.glob("*/state.json")))
    assert "None of the 2 checkpoint(s) is whole" in ranks.run(2, refused, tmp_path)[1]


def count_bytes_read(folder):
    sizes, checksum_of = [], verification.checksum_of
    verification.checksum_of = lambda path: sizes.append(path.stat().st_size) or checksum_of(path)
    restart(folder)
    return sum(sizes)


def test_a_healthy_restart_verifies_each_byte_once(ranks, tmp_path):
    ranks.run(2, save_twice, tmp_path)
    files = manifest.read(Path(latest_checkpoint(tmp_path)))["files"]
    assert sum(ranks.run(2, count_bytes_read, tmp_path)) == sum(entry["size"] for entry in files.values())


@pytest.mark.parametrize("text", ["[" * 100_000, "[]", '{"version": "x"}', "version"])
def test_a_manifest_that_is_none_is_called_damaged(tmp_path, text):
    folder = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "checkpoint")
    path = folder / manifest.NAME
    path.write_text(path.read_text().replace('"version": 1', '"version": 3') if text == "version" else text)
    with pytest.raises(CheckpointError, match="truncated or altered"):
        manifest.read(folder)


SCORES = [0.1, 0.5, 0.3, 0.9, 0.2, 0.7]


class Scripted(Metric):
    """Its value after each second batch is the next of SCORES."""

    def __init__(self):
        super().__init__(aggregate_when_get_metric=False)

    def update(self, pred):
        pass

    def get_metric(self):
        return {"score": SCORES[self.trainer.global_forward_batches // 2 - 1]}


@reusable
def train_with_savers(folder, origin, stop, options):
    metric, dev = Scripted(), DataLoader(toy.samples(2), 1)
    more = {"topk": 1, "topk_monitor": "score#m", "evaluate_every": 2, "num_eval_sanity_batch": 0}
    savers = [
        CheckpointCallback(folder / "last", last=True, save_object="trainer"),
        CheckpointCallback(folder / "best", topk=2, monitor="score#m", save_object="trainer"),
        MoreEvaluateCallback(dev, {"m": metric}, folder=folder / "more", progress_bar=None, **more),
    ]
    job, evaluation = Job(options=options), {"evaluate_dataloaders": dev, "metrics": {"m": metric}, "evaluate_every": 2}
    trainer = metric.trainer = job.new_trainer(*savers, StopAfter(stop), **evaluation)
    try:
        trainer.run(resume_from=origin and latest_checkpoint(origin / "last"), num_eval_sanity_batch=0)
    except Stopped:
        assert stop


def run_anew(*arguments):
    os.environ["FASTNLP_LAUNCH_TIME"] = f"launch-{random.SystemRandom().random()}"
    train_with_savers(*arguments)


def scores_in(folder):
    return sorted(float(path.name.rpartition("_")[2]) for path in folder.glob("*/*"))


@pytest.mark.parametrize("how", ["elsewhere", "copied", "in place"])
@pytest.mark.parametrize("options", [{}, {"async_save": True}], ids=["foreground", "background"])
@pytest.mark.core(("how", "options"), [("copied", {"async_save": True})])
def test_a_resumed_run_keeps_to_its_own_folder(ranks, tmp_path, how, options):
    """The first run's last checkpoint is of batch 6, and its top-k saves go on to batch 8."""
    first, second = tmp_path / "a", tmp_path / ("a" if how == "in place" else "b")
    ranks.run(2, run_anew, first, None, 9, options)
    before = contents(first)
    assert (scores_in(first / "best"), scores_in(first / "more")) == ([0.5, 0.9], [0.9])
    if how == "copied":
        shutil.copytree(first, second)
    ranks.run(2, run_anew, second, first if how == "elsewhere" else second, None, options)
    assert how == "in place" or contents(first) == before
    assert (scores_in(second / "best"), scores_in(second / "more")) == ([0.7, 0.9], [0.9])
    assert [manifest.read(path)["run"]["steps"] for path in second.glob("last/*/*")] == [12]


@reusable
def load_with_other_shapes(folder):
    with pytest.raises(CheckpointError, match=r"is \(23, 11\), not \(46, 11\)") as caught:
        Job(model_kwargs={"rows": 46}).new_trainer().load_model(folder, strict=False)
    return str(caught.value)


def test_a_shape_that_differs_gets_no_advice_that_fails(ranks):
    assert "strict" not in ranks.run(1, load_with_other_shapes, FORMAT_1 / "checkpoint")[0]


@reusable
def save_tied(folder):
    from tests.support.hf import Language

    job = Job(model=Language)
    model = job.new_model()
    model.head = torch.nn.Identity()
    job.new_trainer(model=model).save_checkpoint(folder)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_an_export_stays_tied_in_transformers(ranks, tmp_path, is_recorded):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    from fastnlp_ds.commands.cli import main

    ranks.run(1, save_tied, tmp_path / "saved")
    if not is_recorded:  # as by an earlier release
        content = manifest.read(tmp_path / "saved")
        del content["transformers"]["tied"]
        (tmp_path / "saved" / f".{content['data']}.pending").touch()
        manifest.commit(tmp_path / "saved", content)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    weights, model = (
        load_file(tmp_path / "out/model.safetensors"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    assert "lm_head.weight" not in weights and model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model.lm_head.weight, weights["transformer.wte.weight"])


def test_a_run_whose_only_checkpoint_is_cut_does_not_start_over(tmp_path):
    truncate(next(shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / "trainer-last").glob("*/state.json")))
    with pytest.raises(CheckpointError, match="No checkpoint .* is whole"):
        latest_checkpoint(tmp_path)


@pytest.mark.parametrize("monitor", ["val/acc", "val/ner/f1", "a/b/c/d"])
def test_a_monitor_may_have_slashes(tmp_path, monitor):
    place = shutil.copytree(FORMAT_1 / "checkpoint", tmp_path / f"launch/trainer-epoch_1-batch_2-{monitor}_0.5")
    assert latest_checkpoint(tmp_path) == str(place)


def train_by_a_clock(folder, hours_ahead, n_epochs, resumes):
    now = time.time_ns
    time.time_ns = lambda: now() + hours_ahead * 3600 * 10**9
    saver = CheckpointCallback(folder, every_n_epochs=1, save_object="trainer")
    trainer = Job(n_epochs=n_epochs, num_samples=4).new_trainer(saver)
    trainer.run(resume_from=latest_checkpoint(folder) if resumes else None)


def test_the_latest_is_the_last_saved_whatever_the_hosts_clocks_say(ranks, tmp_path):
    for hours_ahead, n_epochs, resumes in [(1, 1, False), (0, 4, True), (-1, 2, False)]:
        ranks.run(1, train_by_a_clock, tmp_path, hours_ahead, n_epochs, resumes)
        assert latest_checkpoint(tmp_path).endswith(f"epoch_{n_epochs}")


@reusable
def resume_over_a_changed_file(folder):
    trainer = JOB.new_trainer()
    trainer.run()
    expected, model = toy.weights_of(trainer.model), trainer.model
    trainer.save_checkpoint(folder, model_save_fn=lambda place: torch.save(model.state_dict(), place / "own"))
    calls = []
    for is_changed in (False, True):
        if is_changed and trainer.driver.global_rank == 0:
            torch.save(JOB.new_model().state_dict(), folder / "own")
        trainer.driver.barrier()
        trainer.load_checkpoint(
            folder, model_load_fn=lambda at: calls.append(model.load_state_dict(torch.load(at / "own")))
        )
        toy.assert_close(toy.weights_of(model), expected, 0)
    return len(calls)


def test_a_file_of_model_save_fn_that_has_changed_is_not_loaded(ranks, tmp_path):
    assert ranks.run(2, resume_over_a_changed_file, tmp_path) == [1, 1]
    assert "model_load_fn is not called" in ranks.outputs[0]


@reusable
def resume_two_savers_of_one_name(folder):
    for is_resumed in (False, True):
        savers = [CheckpointCallback(folder, topk=1, monitor="score", save_object="trainer") for _ in range(2)]
        trainer = JOB.new_trainer(*savers)
        if is_resumed:
            trainer.load_checkpoint(latest_checkpoint(folder))
        for saver, score in [(savers[1], 0.95)] if is_resumed else zip(savers, (0.5, 0.9), strict=True):
            saver.on_evaluate_end(trainer, {"score": score})
        trainer.driver.barrier()


def test_a_saver_leaves_anothers_best_alone(ranks, tmp_path):
    ranks.run(2, resume_two_savers_of_one_name, tmp_path)
    assert scores_in(tmp_path) == [0.5, 0.95]
