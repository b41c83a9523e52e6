"""Runs that must end in an error on every rank."""

import pytest

from tests.support.pool import reusable


@reusable
def refused(job, message, error=ValueError):
    """The error may come from building the Trainer or from running it."""
    with pytest.raises(error, match=message):
        job.new_trainer().run()


@reusable
def refused_in_the_run(job, callback, message):
    trainer = job.new_trainer(callback)
    with pytest.raises(RuntimeError, match=message):
        trainer.run()
