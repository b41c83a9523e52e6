"""Importing the package, and fastNLP scripts that do not ask for DeepSpeed."""

import fastNLP
import pytest
import torch
from fastNLP import CheckpointCallback, Trainer
from fastNLP.core.dataloaders import MixDataLoader
from torch.utils.data import DataLoader

import fastnlp_ds
from tests.support import toy
from tests.support.toy import Toy


def plain_trainer(driver="torch", **kwargs):
    model = Toy()
    return Trainer(model, DataLoader(toy.samples(8), 2), toy.adamw(model), driver=driver, n_epochs=1, **kwargs)


@pytest.mark.parametrize("driver", ["torch", "auto"])
def test_without_deepspeed_kwargs_fastnlp_picks_its_own_driver(driver):
    assert type(plain_trainer(driver, deepspeed_kwargs=None).driver) is fastNLP.TorchSingleDriver
    assert (fastnlp_ds.Trainer, fastnlp_ds.Evaluator) == (fastNLP.Trainer, fastNLP.Evaluator)


def test_the_plain_driver_loads_what_it_saves(tmp_path):
    first, second = (plain_trainer(callbacks=[CheckpointCallback(tmp_path, save_object="trainer")]) for _ in range(2))
    first.run()
    first.save_model(tmp_path / "new folder")
    second.load_model(tmp_path / "new folder")
    toy.assert_close(toy.weights_of(second.model), toy.weights_of(first.model), 0)
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    assert second.cur_epoch_idx == 1
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(tmp_path / "new folder/fastnlp_model.pkl.tar")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_fastnlps_dataloaders_work_with_their_defaults(num_workers):
    dataset = fastNLP.DataSet({"x": [[1], [2, 3], [4]]})
    for loader in (
        fastNLP.prepare_dataloader(dataset, batch_size=3, num_workers=num_workers),
        fastNLP.prepare_torch_dataloader(dataset, batch_size=3, num_workers=num_workers),
        MixDataLoader({"a": dataset}, batch_size=3, num_workers=num_workers),
    ):
        assert [batch["x"].tolist() for batch in loader] == [[[1, 0], [2, 3], [4, 0]]]


def test_the_import_loads_nothing_heavy(script):
    heavy = "{'torch', 'numpy', 'fastNLP', 'deepspeed', 'pydantic'}"
    check = f"import sys, fastnlp_ds.commands.cli; print({heavy} & set(sys.modules))"
    assert script.run("-c", check) == "set()\n"


def test_an_override_that_would_never_run_is_refused():
    class Mine(fastnlp_ds.DeepSpeedDriver):
        def setup_config(self):
            self.config["gradient_clipping"] = 0.5

    with pytest.raises(TypeError, match="overrides setup_config"):
        Mine(Toy())


def test_a_script_that_a_finished_trainer_starts_is_a_job_of_its_own(monkeypatch):
    from fastnlp_ds.distributed.launch import launch

    for name in launch._JOB_VARIABLES:
        monkeypatch.setenv(name, "0" if name in launch._RANKS else "1")
    assert launch.plan([0, 1], "cpu")[1] == 2
