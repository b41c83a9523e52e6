"""Each pair of a stage, precision, accumulation, offload, number of ranks and collectives takes one process's steps."""

from itertools import product

import pytest

from tests.support import tiers, toy
from tests.support.pool import reusable
from tests.support.toy import NVME, STAGES, Job

TOLERANCES = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3, "bf16-mixed": 1e-2, "fp16-mixed": 2e-3}
STAGES_WITH = {"none": [0, 1, 2, 3], "optimizer": [1, 2, 3], "weights": [3], "nvme": [3]}
OFFLOADED = {"optimizer": ["offload_optimizer"], "weights": ["offload_optimizer", "offload_param"]}
SETUPS = [
    (stage, precision, accumulation, offload, size, collectives)
    for offload, stages in STAGES_WITH.items()
    for stage, precision, accumulation, size in product(stages, TOLERANCES, (1, 3), (2, 3))
    for collectives in ("ours", "deepspeed")
]
IN_MEMORY = tiers.cover([setup for setup in SETUPS if "nvme" not in setup])
ON_DISK = tiers.cover([setup for setup in SETUPS if "nvme" in setup], strength=1)
BY_TRIPLES = tiers.cover(SETUPS, strength=3, given=IN_MEMORY + ON_DISK)


def case(setup):
    tier = [] if setup in IN_MEMORY else [pytest.mark.slow if setup in ON_DISK else pytest.mark.soak]
    return pytest.param(*setup[:-1], marks=[*tier, pytest.mark.collectives(setup[-1])], id="-".join(map(str, setup)))


@reusable
def train(job):
    trainer = job.new_trainer()
    trainer.run()
    assert trainer.driver.model.skipped_steps == 0
    return (toy.weights_of(trainer.model),)


@pytest.mark.parametrize(
    ("stage", "precision", "accumulation", "offload", "size"),
    [case(setup) for setup in SETUPS if setup in IN_MEMORY + ON_DISK + BY_TRIPLES],
)
def test_a_mean_over_tokens_with_a_short_last_batch(ranks, stage, precision, accumulation, offload, size):
    """There is no clipping, and the optimizer is SGD, so a gradient that is off by a factor shows."""
    zero = {"reduce_bucket_size": 100} | {key: {"device": "cpu"} for key in OFFLOADED.get(offload, [])}
    step_size = 2 * size * accumulation
    job = Job(
        strategy=NVME if offload == "nvme" else STAGES[stage],
        options={"precision": precision, "config": {"zero_optimization": zero, "fp16": {"initial_scale_power": 8}}},
        model=toy.Tagger,
        loader=toy.in_order,
        num_samples=4 * step_size - 1,
        n_epochs=1,
        trainer={"accumulation_steps": accumulation},
    )
    steps = [step for step in toy.chunks(range(job.num_samples), step_size) if max(step) > 3]  # which have labels
    toy.assert_like_big_batches(ranks.run(size, train, job), job, steps, TOLERANCES[precision])
