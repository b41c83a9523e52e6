"""A user's subclasses of Trainer and Evaluator, with our mixins in front of them."""

import gc
import inspect
import weakref
from pathlib import Path

import pytest
import torch
from fastNLP import Evaluator, Metric, Trainer
from torch.utils.data import DataLoader

from tests.support import toy
from tests.support.toy import STAGE_2, STAGE_3, Job, assert_close


class OwnTrainer(Trainer):
    """Halves the gradients, saves by a function of its own, and has attributes that ours might clash with."""

    subclasses = 0

    def __init_subclass__(cls):
        OwnTrainer.subclasses += 1

    def __init__(self, *args, **kwargs):
        self._progress = self._feed = self._runtime = "the user's"
        self.epochs = []
        self.on_train_batch_begin = self.on_train_batch_begin  # as a wrapper around it would
        super().__init__(*args, **kwargs)

    def run(self, label, **kwargs):
        Trainer.run(self, **kwargs)
        return label

    def on_train_epoch_begin(self):
        self.epochs.append(self.cur_epoch_idx)
        super().on_train_epoch_begin()

    def step(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(0.5)
        super().step()

    def save_model(self, path):
        Trainer.save_model(self, path, model_save_fn=self.write)

    def write(self, folder):
        Path(folder).mkdir(exist_ok=True)
        torch.save(self.model.state_dict(), Path(folder, "own.pt"))


def new_trainer(kind, batch_size, **kwargs):
    model = Job().new_model()
    loader = toy.in_order(toy.samples(13), batch_size)
    return kind(model, loader, toy.sgd(model), driver="torch", n_epochs=2, progress_bar=None, **kwargs)


def train_and_save(strategy, folder):
    trainer = new_trainer(OwnTrainer, 2, deepspeed_kwargs={"strategy": strategy})
    assert isinstance(trainer, OwnTrainer) and type(trainer).__name__ == "OwnTrainer"
    assert trainer.run("done") == "done" and trainer.epochs == [0, 1]
    assert trainer._progress == trainer._feed == trainer._runtime == "the user's"
    trainer.save_model(path=folder)
    another = new_trainer(type(trainer), 2, deepspeed_kwargs={"strategy": strategy})
    assert isinstance(another, OwnTrainer) and another.run("again") == "again"
    assert OwnTrainer.subclasses == 0
    return toy.weights_of(another.model)


@pytest.mark.core("strategy", [STAGE_3])
@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
def test_a_trainers_subclass_does_what_it_does_in_one_process(ranks, tmp_path, strategy):
    alone = new_trainer(OwnTrainer, 4)
    alone.run("alone")
    expected = toy.weights_of(alone.model)
    assert_close(ranks.run(2, train_and_save, strategy, tmp_path / "saved")[0], expected)
    saved = torch.load(tmp_path / "saved/own.pt", map_location="cpu")
    assert_close({name: saved[name] for name in expected}, expected)


class Count(Metric):
    def __init__(self):
        super().__init__()
        self.register_element("total", 0, aggregate_method="sum")

    def update(self, index):
        self.total += len(index)

    def get_metric(self):
        return {"total": self.total.get_scalar()}


class OwnEvaluator(Evaluator):
    def run(self):
        return {"runs": 1, **Evaluator.run(self)}

    def get_metric(self):
        return {"own": Evaluator.get_metric(self)["count"]["total"]}


def evaluate():
    model = Job().new_model()
    loader = DataLoader(toy.samples(5), 2)  # so that rank 1 has a batch less
    options = {"strategy": STAGE_3, "config": {"zero_optimization": {"stage3_max_live_parameters": 1}}}
    evaluator = OwnEvaluator(
        model, loader, {"count": Count()}, "torch", evaluate_fn="train_step", deepspeed_kwargs=options
    )
    return evaluator.run()


def test_an_evaluators_subclass_sees_every_sample(ranks):
    assert ranks.run(2, evaluate) == [{"runs": 1, "own": 5}] * 2


class PickingEvaluator(Evaluator):
    def run(self, split):
        self.dataloaders = {None: self.splits[split]}
        return super().run()


def evaluate_on_rank_zero():
    splits = {"dev": DataLoader(toy.samples(3), 2), "test": DataLoader(toy.samples(7), 2)}
    evaluator = PickingEvaluator(Job().new_model(), splits, {"count": Count()}, "deepspeed", evaluate_fn="train_step")
    evaluator.splits = evaluator.dataloaders
    results = evaluator.run("test") if evaluator.driver.global_rank == 0 else None
    evaluator.driver.barrier()
    return results


def test_a_subclass_that_picks_its_data_reads_all_of_it_on_rank_0_alone(ranks):
    assert ranks.run(2, evaluate_on_rank_zero) == [{"total#count": 7}, None]


def is_freed():
    def experiment():
        class Local(Trainer):
            def on_train_end(self):
                assert self is trainer

        trainer = new_trainer(Local, 2, deepspeed_kwargs={})
        trainer.run()
        return weakref.ref(trainer)

    reference = experiment()
    gc.collect()
    return reference() is None


def test_a_local_subclass_does_not_keep_its_trainer(ranks):
    assert ranks.run(1, is_freed) == [True]


def signatures():
    trainer = Job().new_trainer()
    return {name: list(inspect.signature(getattr(trainer, name)).parameters) for name in ("run", "save_model")}


@pytest.mark.slow
def test_the_methods_keep_their_signatures(ranks):
    for name, parameters in ranks.run(1, signatures)[0].items():
        assert ["self", *parameters] == list(inspect.signature(getattr(Trainer, name)).parameters)
