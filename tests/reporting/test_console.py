"""A log's format, the results of a MoreEvaluateCallback, and the real fitlog."""

import json
import os
import re

import pytest
from fastNLP import Accuracy, FitlogCallback, MoreEvaluateCallback

from tests.support import toy
from tests.support.toy import Job

SCRIPT = """
    import fastnlp_ds, torch
    from fastNLP import Trainer, logger

    logger.add_file("text/train.log")
    logger.warning("Before the ranks start, " + "at some length " * 9)
    model = torch.nn.Linear(1, 1)
    data = torch.utils.data.DataLoader([1, 2])
    trainer = Trainer(model, data, torch.optim.SGD(model.parameters()), device=[0, 1], deepspeed_kwargs={},
                      output_from_new_proc="all")
    logger.error("Afterwards")
"""


@pytest.mark.soak
def test_a_log_has_one_format_with_labels(cpu_script):
    cpu_script.write(SCRIPT)
    lines = cpu_script.run("train.py", env={"COLUMNS": "80"}).splitlines()
    for line in ("WARNING: Before the ranks start, " + "at some length " * 9, "ERROR: Afterwards"):
        assert line in lines and f"Rank: 1 - {line}" in lines
    assert any(line.startswith("WARNING: No GPU") for line in lines) and any(
        line.startswith("Memory:") for line in lines
    )
    assert len(re.findall(r"\] - (Before the|Afterwards)", (cpu_script.folder / "text/train.log").read_text())) == 4


def with_more_evaluations():
    more = [MoreEvaluateCallback(toy.in_order(toy.samples(4)), {name: Accuracy()}) for name in ("test", "other")]
    quiet = MoreEvaluateCallback(toy.in_order(toy.samples(4)), {"quiet": Accuracy()}, verbose=0)
    Job(n_epochs=2).new_trainer(*more, quiet).run()


def test_more_evaluations_have_a_name_and_an_epoch(ranks):
    ranks.run(2, with_more_evaluations)
    shown = [line.partition("Eval. results of ")[2] for line in ranks.outputs[0].splitlines() if "acc#" in line]
    assert [line.rpartition(":")[0] for line in shown] == [
        f'MoreEvaluateCallback {number} on Epoch:{epoch}, Batch:0: {{"acc#{name}"'
        for epoch in (1, 2)
        for number, name in ((1, "test"), (2, "other"))
    ]


class ByRank(toy.Toy):
    def train_step(self, words, x, target):
        rank = int(os.environ["RANK"])
        return {"loss": super().train_step(words, x, target)["loss"] * 0 + 1 + 4 * rank, "loss_weight": 1 + 2 * rank}


def with_fitlog(folder, on_every_rank):
    import fitlog

    fitlog.debug(False)
    fitlog.set_log_dir(str(folder))
    fitlog.create_log_folder()
    fitlog.add_hyper({"name": "toy"})
    assert fitlog.get_log_folder(absolute=True).startswith(str(folder))
    callbacks = [FitlogCallback(log_loss_every=1)] if on_every_rank or os.environ["RANK"] == "0" else []
    options = {
        "evaluate_dataloaders": toy.in_order(toy.samples(4)),
        "metrics": {"dev": Accuracy()},
        "monitor": "acc#dev",
    }
    Job(model=ByRank, n_epochs=2).new_trainer(*callbacks, **options).run()


@pytest.mark.parametrize("on_every_rank", [True, False])
@pytest.mark.core("on_every_rank", [True])
def test_fitlog_gets_one_log_with_the_values_of_all_ranks(ranks, tmp_path, on_every_rank):
    ranks.run(2, with_fitlog, tmp_path / "logs", on_every_rank)
    (log,) = (tmp_path / "logs").iterdir()

    def records(name):
        return [json.loads(line[line.index("{") :]) for line in (log / f"{name}.log").read_text().splitlines()]

    assert [(each["step"], each["loss"]["loss"]) for each in records("loss")] == [(step, 4) for step in range(12)]
    assert [(each["epoch"], list(each["metric"])) for each in records("metric")] == [(1, ["acc#dev"]), (2, ["acc#dev"])]
    assert records("hyper") == [{"hyper": {"name": "toy"}}] and records("best_metric")
    assert records("meta")[-1] == {"meta": {"state": "finish"}}
