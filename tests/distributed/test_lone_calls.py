"""Calls under `if rank == 0` give what they give on all ranks, or end the job at once and are named."""

import gc
import io
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from fastNLP import Accuracy, Callback, CheckpointCallback, Evaluator, rank_zero_call

from fastnlp_ds.checkpoint.format import verification
from tests.support import checkpoints, spread, toy
from tests.support.pool import reusable
from tests.support.scripts import WARM_THEN_COLD
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, Job

FILE = "fastnlp_model.pkl.tar"


def trained(job, *callbacks):
    dev = toy.in_order(toy.samples(7, seed=1))
    trainer = job.new_trainer(*callbacks, evaluate_dataloaders=dev, metrics={"acc": Accuracy()})
    trainer.run()
    return trainer


def every_call(trainer, folder):
    driver, model, loader = trainer.driver, trainer.model, toy.in_order(toy.samples(5, seed=2))

    def with_weights():
        with driver.weights():
            return {name: tensor.float().cpu().clone() for name, tensor in model.state_dict().items()}

    def into_a_buffer():
        trainer.save_model(buffer := io.BytesIO())
        return torch.load(io.BytesIO(buffer.getvalue()))

    def by_a_function():
        trainer.save_model(folder / "own", model_save_fn=lambda place: torch.save(model.state_dict(), place / "own"))
        return torch.load(folder / "own/own")

    return [
        lambda: trainer.save_model(folder / "model") or torch.load(folder / "model" / FILE),
        lambda: trainer.save_checkpoint(folder / "saved") or checkpoints.tensors_of(folder / "saved"),
        into_a_buffer,
        by_a_function,
        with_weights,
        lambda: driver.predict(loader),
        trainer.evaluator.run,
        lambda: Evaluator(model, loader, {"acc": Accuracy()}, driver=driver, verbose=0).run(),
        lambda: Evaluator(model, loader, {"acc": Accuracy()}, deepspeed_kwargs={}, verbose=0).run(),
    ]


def call_alone_and_together(job, folder):
    trainer = trained(job)
    expected = [call() for call in every_call(trainer, folder / "together")]
    for number, wait in enumerate([dist.barrier, trainer.driver.barrier, trainer.evaluator.run]):
        for call, wanted in zip(every_call(trainer, folder / str(number)), expected, strict=True):
            if dist.get_rank() == 0:
                toy.assert_close(rank_zero_call(call)() if number == 1 else call(), wanted, 1e-6)
            wait()
    trainer.n_epochs, trainer.n_batches = 2, -1
    trainer.run()
    return toy.weights_of(trainer.model)


@pytest.mark.parametrize(
    ("strategy", "precision", "model"),
    [
        (STAGE_3, "fp32", toy.Toy),
        (STAGE_2, "bf16", toy.Toy),
        (STAGE_0, "fp32", spread.WithExperts),
        (STAGE_3, "fp32", spread.WithTable),
    ],
)
@pytest.mark.core(("strategy", "model"), [(STAGE_3, toy.Toy)])
def test_rank_0_alone_gets_what_all_ranks_get(ranks, tmp_path, strategy, precision, model):
    job = Job(strategy=strategy, model=model, options={"precision": precision}, n_epochs=1, num_samples=8)
    ranks.run(2, call_alone_and_together, job, tmp_path, timeout=60)


def evaluate_and_return(trainer):
    if dist.get_rank() == 0:
        with torch.no_grad():
            return trainer.evaluator.run()
    return trainer.evaluator.run(-1)


def call_alone_and_then_together(folder):
    trainer = trained(Job(strategy=STAGE_3, n_epochs=1))
    run, loader, is_first = trainer.evaluator.run, toy.in_order(toy.samples(5, seed=2)), dist.get_rank() == 0
    whole, rows = run(), trainer.driver.predict(loader)
    for _ in range(2):
        if is_first:
            assert run(1) != whole
        assert run() == whole
        if is_first:
            trainer.driver.predict(toy.in_order(toy.samples(3)))
        toy.assert_close(trainer.driver.predict(loader), rows, 0)
        if is_first:
            trainer.save_model(folder / "alone")
        trainer.save_model(folder / "together")
        dist.all_reduce(torch.ones(1, device=trainer.driver.data_device))
        if is_first:
            assert run() == whole
        else:
            run()
        if is_first:
            trainer.load_model(folder / "together")
        if not is_first:
            trainer.load_model(folder / "together")
        assert evaluate_and_return(trainer) == whole
    toy.assert_close(*(torch.load(folder / name / FILE) for name in ("alone", "together")), 0)


def test_a_lone_call_is_not_taken_for_the_next_of_its_name(ranks, tmp_path):
    ranks.run(2, call_alone_and_then_together, tmp_path, timeout=60)


def wait_in_own_ways(folder):
    trainer = trained(Job(n_epochs=1, options={"timeout": 4}))
    patient, is_first = dist.new_group(backend="gloo", timeout=timedelta(seconds=60)), dist.get_rank() == 0
    time.sleep(6 * is_first)
    dist.barrier(patient)
    if is_first:
        while not (folder / "went on").exists():
            time.sleep(0.01)
        dist.barrier()
    else:
        work = dist.barrier(async_op=True)
        (folder / "went on").touch()
        work.wait()
    trainer.save_model(folder)


@pytest.mark.slow
def test_a_barrier_keeps_its_own_timeout_and_may_be_asynchronous(ranks, tmp_path):
    ranks.run(2, wait_in_own_ways, tmp_path, timeout=60)


class SavesAlone(Callback):
    def __init__(self, folder, waits):
        self.folder, self.waits = folder, waits

    def on_train_batch_end(self, trainer):
        if trainer.driver.global_rank == 0:
            trainer.save_checkpoint(self.folder)
        if self.waits:
            dist.barrier()


def save_in_a_callback(folder):
    trained(Job(strategy=STAGE_3, n_epochs=1), SavesAlone(folder, waits=True))


def test_so_it_does_in_a_callback_in_which_the_others_wait(ranks, tmp_path):
    ranks.run(2, save_in_a_callback, tmp_path)
    assert verification.read_verified(tmp_path)["run"]["steps"] == 6


SCRIPT = """
    import os, sys, torch
    from tests.support import toy

    def main():
        job = toy.Job(strategy=toy.STAGE_3, n_epochs=1, options={"async_save": True})
        trainer = job.new_trainer(device=[0, 1])
        trainer.run()
        torch.save(toy.weights_of(trainer.model), f"expected{os.environ['RANK']}")
        if trainer.driver.global_rank == 0:
            trainer.save_checkpoint("saved")
            trainer.save_model("model")
        if sys.argv[1] == "destroys":
            torch.distributed.destroy_process_group()

    main()
    garbage = [[] for _ in range(2_000_000)]  # which has Python collect by itself
"""


@pytest.mark.parametrize("ending", ["ends", "destroys"])
@pytest.mark.parametrize("script", WARM_THEN_COLD, indirect=True)
@pytest.mark.core("ending", ["ends"])
def test_ranks_whose_script_has_ended_stay_to_help(script, tmp_path, ending):
    script.write(SCRIPT)
    script.run("train.py", ending)
    toy.assert_close(dict(torch.load(tmp_path / "model" / FILE)), torch.load(tmp_path / "expected0"), 0)
    assert verification.read_verified(tmp_path / "saved")["run"]["steps"] == 6


def call_in_vain(folder, how):
    trainer = trained(Job(strategy=STAGE_3, n_epochs=1), *[SavesAlone(folder, waits=False)] * (how == "in a callback"))
    trainer.save_model(folder)
    if dist.get_rank() == (how == "on rank 1"):
        trainer.load_model(folder) if how == "loads" else trainer.save_model(folder)
    if how == "before an exchange":
        dist.all_reduce(torch.ones(1, device=trainer.driver.data_device))
    trainer.driver.barrier()


def call_before_a_collection(folder):
    trainer = trained(Job(strategy=STAGE_3, n_epochs=1))
    if dist.get_rank() == 0:
        trainer.save_model(folder)
    del trainer
    gc.collect()
    dist.barrier()


@pytest.mark.slow
def test_a_call_on_a_trainer_that_the_others_have_freed_is_named(ranks, tmp_path):
    error = ranks.attempt(2, call_before_a_collection, tmp_path, timeout=45)[0].error
    assert "One rank is at trainer.save_model()" in error, error


@pytest.mark.parametrize(
    ("how", "call"),
    [
        ("loads", "trainer.load_model()"),
        ("on rank 1", "trainer.save_model()"),
        ("before an exchange", "trainer.save_model()"),
        ("in a callback", "trainer.save_checkpoint()"),
    ],
)
@pytest.mark.core("how", ["loads"])
def test_a_call_that_the_others_cannot_help_with_is_named(ranks, tmp_path, how, call):
    error = ranks.attempt(2, call_in_vain, tmp_path, how, timeout=45)[0].error
    assert f"One rank is at {call}" in error and "every rank must make that call" in error, error


@reusable
def give_rank_0_a_saver(folder):
    with pytest.raises(ValueError, match="differ in the callbacks that save.*CheckpointCallback"):
        Job().new_trainer(*[CheckpointCallback(folder, last=True)] * (os.environ["RANK"] == "0"))


def test_a_saver_on_one_rank_is_refused(ranks, tmp_path):
    ranks.run(2, give_rank_0_a_saver, tmp_path)
