import copy
import json

import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from hypothesis import given
from hypothesis import strategies as st

import fastnlp_ds
from fastnlp_ds.commands.cli import main
from fastnlp_ds.config import schema
from fastnlp_ds.config.resolve import precision_of
from tests.support.configs import resolved
from tests.support.pool import ROOT

TRANSFORMERS_STYLE = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "amp": {"enabled": "auto", "opt_level": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_max_reuse_distance": "auto",
    },
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
}


@given(st.sampled_from(fastnlp_ds.STRATEGIES), st.integers(1, 10**11), st.booleans())
def test_presets_are_sized_to_the_model_and_never_clip(strategy, numel, on_host):
    config, notes = resolved({"strategy": strategy}, numel, on_host)
    zero = config["zero_optimization"]
    assert notes == [] and config["gradient_clipping"] == 0
    assert json.dumps(config).count('"auto"') == 2 * strategy.endswith("nvme")  # the folders, which the runtime makes
    assert all(value <= numel + 1 for key, value in zero.items() if key.endswith("bucket_size"))
    assert zero.get("offload_param", {}).get("buffer_size", numel // 4) in range(numel // 4, numel // 4 + 2)


@pytest.mark.parametrize("strategy", fastnlp_ds.STRATEGIES)
def test_the_command_and_the_file_give_the_preset(strategy, capsys):
    path = ROOT / "configs" / f"{strategy}.json"
    assert main(["config", strategy]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(path.read_text()) == fastnlp_ds.default_config(strategy)
    run = {"accumulation_steps": 3, "max_grad_norm": 2.0, "fp16": True}
    assert resolved({"config": path}, **run) == resolved({"strategy": strategy}, **run)


def test_the_command_suggests_a_spelling(capsys):
    assert main(["config", "deepspeed_stage3"]) == 1
    assert "Did you mean 'deepspeed_stage_3'?" in capsys.readouterr().err


def test_a_config_written_for_transformers_is_filled_and_left_unchanged():
    before = copy.deepcopy(TRANSFORMERS_STYLE)
    options = {"config": TRANSFORMERS_STYLE, "precision": "bf16"}
    config, _ = resolved(options, accumulation_steps=2, max_grad_norm=0.5, num_batches=100)
    assert before == TRANSFORMERS_STYLE
    assert "auto" not in json.dumps(config) and "amp" not in config
    assert (precision_of(config), config["train_batch_size"], config["gradient_clipping"]) == ("bf16", 16, 0.5)
    assert config["optimizer"]["params"] == {"lr": 0.003, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    assert config["scheduler"]["params"]["total_num_steps"] == 50
    assert config["scheduler"]["params"]["warmup_max_lr"] == 0.003
    assert config["zero_optimization"]["offload_optimizer"] == {"device": "cpu", "pin_memory": True}
    assert "offload_param" not in config["zero_optimization"]


def test_another_stage_starts_from_its_plain_preset():
    stage_2 = {"zero_optimization": {"stage": 2}}
    config, notes = resolved({"strategy": "deepspeed_stage_3_offload", "config": stage_2})
    assert config == resolved({"strategy": "deepspeed_stage_2"})[0] and len(notes) == 1
    assert resolved({"config": {"zero_optimization": {"stage": 1}}})[1] == []
    assert (
        "offload_optimizer"
        in resolved({"strategy": "deepspeed_stage_2_offload", "config": stage_2})[0]["zero_optimization"]
    )


def test_the_configs_value_holds_where_the_trainer_has_its_default():
    config, _ = resolved({"config": {"train_batch_size": 24, "bfloat16": {"enabled": True}, "gradient_clipping": 3}})
    assert (config["gradient_accumulation_steps"], precision_of(config), config["gradient_clipping"]) == (3, "bf16", 3)


def test_one_error_lists_every_conflict():
    config = {
        "gradient_accumulation_steps": 2,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
        "scheduler": {"type": "WarmupLR"},
    }
    with pytest.raises(ValueError) as caught:
        resolved(
            {"config": config}, accumulation_steps=4, max_grad_norm=5.0, fp16=True, scheduler_callback="LRSchedCallback"
        )
    topics = [line.split(":")[0].strip(" -") for line in str(caught.value).splitlines()[1:]]
    assert topics == [
        "precision",
        "batch size",
        "accumulation",
        "clipping",
        "optimizer",
        "optimizer.params.lr",
        "schedule",
    ]


def test_speed_keys_in_the_way_are_overridden_with_a_line_each():
    zero = {"stage": 1, "overlap_comm": True, "zero_quantized_gradients": True}
    config, notes = resolved({"config": {"zero_optimization": zero, "communication_data_type": "fp16"}})
    assert not config["zero_optimization"]["overlap_comm"] and config["communication_data_type"] == "fp32"
    assert [note.split()[2].split("=")[0] for note in notes] == [
        "overlap_comm",
        "zero_quantized_gradients",
        "communication_data_type",
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimization": {"gradient_clipping": 1.0}}, "belongs at the top level"),
        ({"fp16": {"enabld": True}}, "'fp16.enabld'. Did you mean 'enabled'"),
        ({"micro_batch_size_per_gpu": 4}, "Did you mean 'train_micro_batch_size_per_gpu'"),
        ({"max_grad_norm": 1.0}, "'max_grad_norm'. State that in the Trainer's arguments, .* 'gradient_clipping'"),
        ({"optimizer": {"type": "AdamW", "lr": 0.1}}, "Unknown config key 'optimizer.lr'"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": None}}}, "'optimizer.params.lr' cannot be null"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "fast"}}}, "'optimizer.params.lr' cannot be \"fast\""),
        ({"optimizer": {"type": "AdamW", "params": {"max_grad_norm": 2}}, "gradient_clipping": 1}, "Keep one"),
        ({"zero_optimization": {"stage": 4}}, "must be 0, 1, 2 or 3"),
        ({"zero_optimization": 2}, "must be a section"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "does nothing at ZeRO stage 2"),
        ({"gradient_accumulation_steps": 1.5}, "must be a whole number"),
        ({"gradient_accumulation_steps": 0}, "at least 1"),
        ({"train_batch_size": 12}, "4 samples x 1 accumulation step.* x 2 rank.* make 8"),
        ({"amp": {"enabled": True}}, "not supported.*precision"),
        ({"hifloat8": {"enabled": True}}, "'hifloat8' is not supported"),
        ({"low_precision": {"format": "hifloat8"}}, "'low_precision' is not supported"),
        ({"pipeline": {"stages": 2}}, "not supported"),
        ({"gradient_allreduce_op": "sum"}, "must be 'mean'"),
        ({"optimizer": {"type": "MuSGD"}}, "not Lamb or one of torch's"),
        ({"optimizer": {"type": "AdamW", "params": {"weight_decy": 0}}}, "Did you mean 'weight_decay'"),
        ({"scheduler": {"type": "WarmupDecay"}}, "Did you mean 'WarmupDecayLR'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "needs 'scheduler.params.total_num_steps'"),
        ({"zero_optimization": {"reduce_bucket_size": -1}}, "DeepSpeed refuses"),
    ],
)
def test_a_bad_config_names_the_cause(config, message):
    with pytest.raises(ValueError, match=message):
        resolved({"config": config})


def test_the_schema_knows_every_top_level_key_that_deepspeed_reads():
    asked = set()

    class Spy(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

    DeepSpeedConfig({"train_batch_size": 1})._initialize_params(Spy(train_batch_size=1))
    assert asked - schema.TOP_LEVEL_KEYS == {"bfloat16"}
