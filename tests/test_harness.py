"""What the suite rests on: its tiers, ranks that outlive a failure or share a card, and the report of `make cards`."""

import os
import re
import time
from itertools import combinations, product

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.support import cards, same_card, tiers
from tests.support.pool import ROOT, KeptRanks, RanksFailed, reusable
from tests.support.toy import STAGE_1, STAGE_2, STAGE_3, Job


def test_tests_share_code_only_through_support():
    pattern = re.compile(r"^ *(?:from|import) (?:tests\b(?!\.support)|\.).*", re.MULTILINE)
    files = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("tests/**/conftest.py")]
    assert len(files) > 50 and [line for file in files for line in pattern.findall(file.read_text())] == []


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(1, 2), st.integers(0, 3))
def test_a_cover_has_every_value_or_pair_in_few_cases(sizes, strength, num_given):
    cases = list(product(*map(range, sizes)))
    chosen = tiers.cover(cases[num_given:], strength, cases[:num_given])
    for axes in combinations(range(len(sizes)), strength):
        found = {tuple(case[axis] for axis in axes) for case in chosen + cases[:num_given]}
        assert found == set(product(*(range(sizes[axis]) for axis in axes)))
    assert len(chosen) <= 1.5 * max(sizes) ** strength


def test_a_product_is_cut_to_its_values_or_pairs_and_a_single_list_is_kept(pytester):
    pytester.makeconftest("from tests.conftest import pytest_pycollect_makeitem")
    pytester.makepyfile("""
        from pytest import mark

        @mark.parametrize("a", range(4))
        @mark.slow
        @mark.repeats("2")
        def test_one(a): ...

        @mark.parametrize("a", range(5))
        @mark.parametrize("b, c", [(0, {}), (1, {})])
        @mark.core(("a", "b"), [(4, 1)])
        @mark.keep(("a", "b"), [(4, 0)])
        def test_two(a, b, c): ...

        @mark.parametrize("a", "xy")
        @mark.parametrize("b", "xy")
        @mark.parametrize("c", "xy")
        @mark.slow
        def test_three(a, b, c): ...
    """)
    for markers, counts in [("not slow and not soak", [0, 1, 0]), ("not soak", [3, 6, 4]), ("soak", [1, 4, 4])]:
        names = [report.head_line.partition("[")[0] for report in pytester.inline_run("-m", markers).listoutcomes()[0]]
        assert [names.count(f"test_{name}") for name in ("one", "two", "three")] == counts


@pytest.mark.slow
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


@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_2, STAGE_3])
@pytest.mark.collectives("deepspeed")
@pytest.mark.core("strategy", [STAGE_2])
def test_deepspeeds_own_reduction_on_three_ranks(cpu_ranks, strategy):
    cpu_ranks.run(3, same_card.check, same_card.job_for(strategy))


@reusable
def collectives_in_use():
    return "deepspeed" if cards.uses_deepspeeds_collectives(Job().new_trainer().driver.model) else "ours"


def test_kept_ranks_have_the_collectives_of_each_test(cpu_ranks):
    for kind in ("ours", "deepspeed", "ours"):
        cpu_ranks.collectives = kind
        assert cpu_ranks.run(2, collectives_in_use) == [kind] * 2


def on_one_card(job):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    cards.share_cards(2)
    same_card.check(job)
    return torch.npu.device_count(), dist.get_backend()


@pytest.mark.slow
def test_two_ranks_share_one_simulated_card(npu_ranks):
    assert npu_ranks.run(2, on_one_card, same_card.job_for(STAGE_3)) == [(1, cards.ThroughHost.NAME)] * 2


@pytest.mark.slow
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
    assert "- npu_rms_norm (torch.bfloat16, size 4096): ok\n" in report and "FAILED" not in report
