from collections import UserDict
from functools import partial
from types import MappingProxyType

import pytest
from torch.utils import data

from tests.support import toy
from tests.support.pool import reusable
from tests.support.prediction import Ragged, predict_and_count
from tests.support.streams import Shuffled, own_share, streamed
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job, Toy

IN_STEP = {"config": {"zero_optimization": {"stage3_max_live_parameters": 10}}}


@pytest.mark.parametrize("standalone", [False, True])
@pytest.mark.parametrize(("strategy", "options"), [*((stage, {}) for stage in toy.STAGES), (STAGE_3, IN_STEP)])
@pytest.mark.core(("strategy", "options", "standalone"), [(STAGE_0, {}, True)])
def test_predictions_and_metrics_are_one_processs(ranks, strategy, options, standalone):
    ranks.run(2, predict_and_count, Job(strategy=strategy, options=options, model=Ragged, n_epochs=1), standalone)


class TimeMajor(Toy):
    def evaluate_step(self, words):
        return {"tags": words.T}


@reusable
def misuse():
    trainer = Job(model=TimeMajor).new_trainer()
    trainer.model.eval()
    with pytest.raises(ValueError, match=r"\['tags'\] is 4 entries for a batch of 2"):
        trainer.driver.predict(toy.in_order(toy.samples(2)))
    assert not trainer.model.training
    with pytest.raises(ValueError, match="different samples from the stream"):
        trainer.driver.predict(own_share(toy.samples(24)))


def test_what_cannot_be_told_apart_is_an_error_on_every_rank(ranks):
    ranks.run(2, misuse)


def read_only(fields):
    return MappingProxyType(fields)


def renamed(samples, kind):
    return kind({f"the {key}": value for key, value in data.default_collate(samples).items()})


@reusable
def with_mappings(kind):
    names = {f"the {key}": key for key in toy.samples(1)[0]}
    loader = partial(toy.in_order, collate_fn=partial(renamed, kind=kind))
    job = Job(strategy=STAGE_1, model=Ragged, loader=loader, n_epochs=1)
    trainer = job.new_trainer(input_mapping=names)
    trainer.run()
    rows = trainer.driver.predict(streamed(toy.samples(5), Shuffled, collate_fn=partial(renamed, kind=kind)))
    assert sorted(int(row["index"]) for row in rows) == list(range(5))
    return (toy.weights_of(trainer.model),)


@pytest.mark.parametrize("kind", [UserDict, read_only])
def test_the_trainers_input_mapping_applies_to_any_mapping(ranks, kind):
    job = Job(strategy=STAGE_2, n_epochs=1)
    toy.assert_like_big_batches(ranks.run(2, with_mappings, kind), job, toy.chunks(range(24), 4))
