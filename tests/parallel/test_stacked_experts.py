"""With `expert_parallel`, Transformers' models of experts train as they do in one process."""

import pytest

from fastnlp_ds import lm
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.pool import reusable
from tests.support.splits import Script
from tests.support.toy import OFFLOADS, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES

MODELS = [tiny.qwen_moe, tiny.mixtral, tiny.deepseek, tiny.lora_beside_experts, tiny.lora_on_experts]


def spread(strategy, size=2, **options):
    return {"strategy": strategy, "expert_parallel": size} | options


@reusable
def train(script, options):
    return splits.train(script, options)


@pytest.mark.parametrize(("num_ranks", "size"), [(2, 2), (4, 2), (4, 4)])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("build", MODELS)
def test_ranks_take_the_steps_of_one_process(ranks, build, strategy, num_ranks, size):
    script = Script(build)
    script.assert_ends_at(ranks.run(num_ranks, train, script, spread(strategy, size)))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize(("wrapper", "collate"), [(lm.CausalLM, lm.pack), (tiny.Plain, tiny.padded)])
def test_router(ranks, wrapper, collate, strategy, size):
    script = Script(tiny.balanced, collate, wrapper, accumulation=1)
    script.assert_ends_at(ranks.run(2, train, script, spread(strategy, size)))
    print(ranks.outputs[0])
    assert "by rows" not in ranks.outputs[0]


@pytest.mark.parametrize("option", [{"activation_checkpointing": True}, {"micro_batch_size": 1}])
@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_2, STAGE_3])
@pytest.mark.parametrize(
    ("build", "wrapper", "collate"),
    [
        (tiny.balanced, lm.CausalLM, lm.pack),
        (tiny.balanced, tiny.Plain, tiny.padded),
        (tiny.lora_on_experts, lm.DPO, lm.pack),
        (tiny.deepseek, lm.DPO, lm.pack),
        (tiny.deepseek, tiny.Plain, tiny.padded),
    ],
)
def test_recomputed(ranks, build, wrapper, collate, strategy, option):
    script = Script(build, collate, wrapper, accumulation=1)
    script.assert_ends_at(ranks.run(2, train, script, spread(strategy, **option)))
