"""Training with the settings that cards use, against plain PyTorch on the same device."""

from fastNLP import Accuracy
from torch.utils.data import DataLoader

from fastnlp_ds.devices import accelerator
from tests.support import cards, spread, toy
from tests.support.toy import Job

TOLERANCES = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


def job_for(strategy, precision="fp32", **changes):
    """Its buckets are small, so that several are in flight at once. Clipping would hide a gradient that is scaled."""
    zero = {"reduce_bucket_size": 100}
    if "stage_2" in strategy or "stage_3" in strategy:
        zero["overlap_comm"] = True
    if "stage_3" in strategy:
        zero |= {"contiguous_gradients": True, "stage3_param_persistence_threshold": 5}
    options = {"precision": precision, "config": {"zero_optimization": zero, "fp16": {"initial_scale_power": 8}}}
    usual = {"num_samples": 24, "n_epochs": 1}
    return Job(strategy=strategy, options=options, trainer={"accumulation_steps": 2}, **usual | changes)


def train_and_compare(job, before_step=None):
    """Train and evaluate, then do both in plain PyTorch on the same device. Returns the Trainer."""
    recorder, dev = toy.Recorder(), toy.samples(11, seed=1)
    plain = spread.in_one_process(job)
    trainer = job.new_trainer(recorder, evaluate_dataloaders=DataLoader(dev, 2), metrics={"acc": Accuracy()})
    trainer.run()
    driver, precision = trainer.driver, job.options["precision"]
    assert driver.model_device.type == accelerator.detect().kind
    assert cards.uses_deepspeeds_collectives(driver.model) and driver.model.skipped_steps == 0

    def loss(model, batch):
        return toy.toy_loss(model, driver.move_data_to_device(batch))

    first, weights = toy.weights_of(plain), spread.whole_weights(trainer)
    batches = driver.all_gather(recorder.batches)
    expected = toy.plain(job, batches, model=plain.to(driver.model_device), loss=loss, before_step=before_step)
    assert max((expected[name] - first[name]).abs().max() for name in first) > 5 * TOLERANCES[precision]
    toy.assert_close(weights, expected, TOLERANCES[precision])

    plain.load_state_dict(weights)
    batch = driver.move_data_to_device(toy.collate(dev, range(len(dev))))
    scores = plain.eval()(batch["words"], batch["x"])
    lead = scores.gather(1, batch["target"][:, None]) - scores.scatter(1, batch["target"][:, None], -1e9).amax(1, True)
    doubt = 5 * TOLERANCES[precision]  # rounding may decide a sample whose two best classes are this close
    right = round(trainer.evaluator.run()["acc#acc"] * len(dev))
    assert int((lead > doubt).sum()) <= right <= int((lead > -doubt).sum())
    return trainer


def check(job, *arguments):
    train_and_compare(job, *arguments)
