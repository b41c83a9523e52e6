import multiprocessing
import time

import pytest

from tests.support.toy import Job


def fork_after_collectives():
    """Unguarded, about one child in a hundred hangs on Python 3.10 with torch 2.9."""
    driver = Job().new_trainer().driver
    for number in range(50):
        driver.all_gather(number)
        moment = time.perf_counter() + number % 10 * 2e-4
        while time.perf_counter() < moment:  # without letting go of the interpreter
            pass
        child = multiprocessing.get_context("fork").Process()
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0


@pytest.mark.slow
def test_a_child_that_is_forked_just_after_a_collective_runs(cpu_ranks):
    cpu_ranks.run(2, fork_after_collectives)
