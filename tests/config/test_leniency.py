"""Configs as people have them: keys that nothing reads, other names, and files that are far too large."""

import math

import pytest
import torch

from fastnlp_ds.config import schema
from fastnlp_ds.config.files import read_config
from fastnlp_ds.config.optimizers import UncorrectedAdam
from fastnlp_ds.config.options import Options
from fastnlp_ds.config.resolve import with_config_keys
from fastnlp_ds.config.schedule import new_scheduler, optimizer_recipe
from tests.support import toy
from tests.support.configs import resolved
from tests.support.pool import reusable

HARMLESS = [
    ({"bf16": {"enabled": False, "loss_scale": 0, "hysteresis": 2}}, "'bf16.hysteresis' is unknown"),
    ({"monitor_config": {}}, "'monitor_config' is unknown"),
    ({"micro_batch_size_per_gpu": "auto"}, "Did you mean 'train_micro_batch_size_per_gpu'"),
    ({"zero_optimization": {"stage3_param_persistance_threshold": 9}}, "'stage3_param_persistence_threshold'?"),
    ({"zero_optimization": {"overlap_com": True}}, "Did you mean 'overlap_comm'"),
    ({"zero_optimization": {"offload_optimizer": {"devise": "cpu"}}}, "Did you mean 'device'"),
    ({"gradient_checkpointing": True}, "'activation_checkpointing': True"),
    ({"eval_batch_size": 8}, "'eval_batch_size' is unknown"),
    ({"fp16": {"enabled": False, "loss_scale_windows": 9}}, "Did you mean 'loss_scale_window'"),
    ({"stage": 2}, "belongs under 'zero_optimization'"),
    ({"_comment": "tuned by hand", 7: [1]}, "'7' is unknown"),
]


@pytest.mark.parametrize(("config", "warning"), HARMLESS)
def test_a_key_that_cannot_change_the_result_gets_a_warning(monkeypatch, config, warning):
    monkeypatch.setattr(schema, "warn_once", (said := []).append)
    assert resolved({"config": config}) == resolved({})
    assert warning in said[-1]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"BFloat16": {"enabled": True}}, "BFloat16"),
        ({"mixed_precision": "bf16"}, "mixed_precision"),
        ({"grad_accum": 4}, "grad_accum"),
        ({"max_norm": 1.0}, "max_norm"),
        ({"deepspeed_config": {"gradient_clipping": 1.0}}, "deepspeed_config"),
        ({"optimizer": {"type": "Adam", "params": {"lr": True}}}, "optimizer.params.lr"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [None, 0.9]}}}, "optimizer.params.betas"),
    ],
)
def test_what_was_meant_to_change_the_result_is_refused_by_name(config, key):
    with pytest.raises(ValueError, match=f"'{key}'"):
        resolved({"config": config}, optimizer=None)


def test_an_optimizers_params_may_hold_comments_and_words():
    params = {"_comment": "as in BERT", "bias_correction": "false", "amsgrad": False}
    config, _ = resolved({"config": {"optimizer": {"type": "Adam", "params": params}}}, optimizer=None)
    assert optimizer_recipe(config["optimizer"])[0] is UncorrectedAdam


@reusable
def train(config):
    job = toy.Job(optimizer=lambda _: None, options={"config": config})
    return toy.train(job)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3, weight_decay=0)


def uncorrected(model):
    return UncorrectedAdam(model.parameters(), 0.02, eps=1e-3)


@pytest.mark.parametrize(
    ("kind", "params", "optimizer"),
    [("FusedAdam", {"bias_correction": False}, uncorrected), ("OneBitAdam", {"freeze_step": 2}, adamw)],
)
@pytest.mark.core("kind", ["FusedAdam"])
def test_an_untidy_config_trains(ranks, kind, params, optimizer):
    config = {
        "fp16": {"enabled": "auto", "auto_cast": True},
        "monitor_config": {},
        "activation_checkpointing": {"partition_activations": True, "contiguous_memory_optimization": True},
        "optimizer": {"type": kind, "params": {"lr": "0.02", "eps": "1e-3", "max_grad_norm": 1e9} | params},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_max_lr": "auto"}},
    }
    toy.assert_like_plain(ranks.run(2, train, config), toy.Job(optimizer=optimizer))


def test_the_optimizers_max_grad_norm_clips():
    config, _ = resolved(
        {"config": {"optimizer": {"type": "CPUAdam", "params": {"max_grad_norm": 0.5}}}}, optimizer=None
    )
    assert config["gradient_clipping"] == 0.5
    assert optimizer_recipe(config["optimizer"]) == (torch.optim.AdamW, {"weight_decay": 0})


@pytest.mark.parametrize(("decoupled", "gradient", "kept"), [(True, 3.0, 0.95), (False, 4.0, 1.0)])
def test_adam_without_bias_correction(decoupled, gradient, kept):
    weight = torch.nn.Parameter(torch.tensor([2.0]))
    weight.grad = torch.tensor([3.0])
    UncorrectedAdam([weight], 0.1, (0.9, 0.99), eps=1.0, weight_decay=0.5, adam_w_mode=decoupled).step()
    assert weight.item() == pytest.approx(2 * kept - 0.1 * (0.1 * gradient) / (0.1 * gradient + 1))


@pytest.mark.parametrize(
    ("kind", "params", "share"),
    [
        ("WarmupLR", {"warmup_max_lr": 0.5}, lambda step: 1),
        ("WarmupDecayLR", {"warmup_max_lr": 0.5, "total_num_steps": 5}, lambda step: 1 - step / 5),
        (
            "WarmupCosineLR",
            {"cos_min_ratio": 0, "total_num_steps": 5},
            lambda step: (1 + math.cos(math.pi * step / 5)) / 2,
        ),
    ],
)
def test_without_a_warm_up_the_first_step_has_the_full_rate(kind, params, share):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.5)
    scheduler = new_scheduler({"type": kind, "params": params | {"warmup_num_steps": 0}}, optimizer)
    for step in range(5):
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5 * share(step))
        scheduler.step()


def bomb(line):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n}: &a{n} {line.format(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 9)
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("aliases.yaml", bomb("[{}]")),
        ("merges.yaml", bomb("{{<<: [{}]}}")),
        ("cycle.yaml", "a: &a [*a]"),
        ("deep.yaml", "a: " + "[" * 5000 + "]" * 5000),
        ("deep.json", '{"a": ' * 5000 + "1" + "}" * 5000),
        ("long.json", "{" + " " * 2**18 + "}"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_the_limits_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="too large: the limits are 256 KiB"):
        read_config(tmp_path / name)


def test_so_is_a_dict_that_holds_itself():
    config = {"optimizer": {"params": {}}}
    config["optimizer"]["params"]["betas"] = config
    with pytest.raises(ValueError, match="too large"):
        resolved({"config": config})


def test_a_misspelt_size_of_a_split_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'autotp_size'"):
        with_config_keys(Options(config={"tensor_parallel": {"autotp_szie": 2}}), 2)
