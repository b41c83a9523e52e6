"""What `make cards` rests on: ranks that outlive a failure, ranks that share a card, and the report."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests import test_cards
from tests.support import cards
from tests.support.pool import ROOT, KeptRanks, RanksFailed
from tests.support.toy import STAGE_1, STAGE_2, STAGE_3


def test_kept_ranks_are_replaced_after_a_failure_or_a_hang(cpu_ranks, request):
    kept = KeptRanks(cpu_ranks)
    request.addfinalizer(kept.close)
    seen = kept.run(2, os.getpid)
    assert kept.run(2, os.getpid) == seen
    for function, argument, message in [(int, "x", "ValueError"), (os._exit, 3, "code 3"), (time.sleep, 99, "hung")]:
        with pytest.raises(RanksFailed, match=message):
            kept.run(2, function, argument, timeout=1)
        seen += kept.run(2, os.getpid)
    assert len(set(seen)) == 8


def on_deepspeeds_collectives(job):
    cards.keep_deepspeeds_collectives()
    test_cards.check(job)


@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_2, STAGE_3])
def test_deepspeeds_own_reduction_on_three_ranks(cpu_ranks, strategy):
    cpu_ranks.run(3, on_deepspeeds_collectives, test_cards.job_for(strategy))


def on_one_card(job):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    cards.share_cards(2)
    test_cards.check(job)
    return torch.npu.device_count(), dist.get_backend()


def test_two_ranks_share_one_simulated_card(npu_ranks):
    assert npu_ranks.run(2, on_one_card, test_cards.job_for(STAGE_3)) == [(1, cards.ThroughHost.NAME)] * 2


@pytest.mark.exhaustive
def test_the_report_of_a_host_with_one_simulated_card(npu_script):
    arguments = [
        ROOT / "tests/test_cards.py",
        "-k",
        "stage_2-fp32",
        "--report=report.md",
        "--no-benchmark",
    ]
    npu_script.run("-m", "tests.cards_report", *arguments, env={"ASCEND_RT_VISIBLE_DEVICES": "0", "TEST_WITHOUT": ""})
    report = (npu_script.folder / "report.md").read_text()
    assert report.startswith("Simulated, no real card: 1 x Ascend910B3") and "\n6 passed." in report, report
