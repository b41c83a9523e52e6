"""What users' programs rely on. `python -m tests.test_public_interface` prints it, to copy new lines from."""

import argparse
import dataclasses
import inspect
from pathlib import Path
from unittest import mock

import torch

import fastnlp_ds
from fastnlp_ds import cli
from fastnlp_ds.config.memory import Estimate
from fastnlp_ds.config.options import _CHOICES, Options
from fastnlp_ds.nn.moe import MoEOutput
from fastnlp_ds.nn.routing import Dispatched


def function_lines(name, function):
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({parameter.replace(annotation=parameter.empty)}){where}"


def lines_of(name, value):
    if not getattr(value, "__module__", "").startswith("fastnlp_ds"):
        yield name
        return
    yield from function_lines(name, value.__init__ if inspect.isclass(value) else value)
    for key, member in vars(value).items() if inspect.isclass(value) else []:
        inherited = any(hasattr(base, key) for base in value.__bases__) and key != "forward"
        if not key.startswith("_") and key != "runtime" and (not inherited or key.startswith(("save_", "load_"))):
            member = getattr(value, key)
            yield from function_lines(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]


def command_lines():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([])
    for command, parser in parse.call_args.args[0]._subparsers._group_actions[0].choices.items():
        for action in (action for action in parser._actions if action.dest != "help"):
            for word in action.option_strings or [action.metavar]:
                yield f"fastnlp-ds {command} {word}, default {'required' if action.required else action.default}"
                yield from (f"fastnlp-ds {command} {word} {choice}" for choice in action.choices or [])


def interface():
    for module in (fastnlp_ds, fastnlp_ds.callbacks, fastnlp_ds.data, fastnlp_ds.lm, fastnlp_ds.nn):
        for name in module.__all__:
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name))
    for result in (Estimate, Dispatched):
        yield from (f"{result.__name__}.{f.name}" for f in dataclasses.fields(result) if not f.name.startswith("_"))
    yield f"MoEOutput{MoEOutput._fields}"
    for field in dataclasses.fields(Options):
        yield f"deepspeed_kwargs {field.name}, default {field.default}"
        yield from (f"deepspeed_kwargs {field.name} {choice}" for choice in _CHOICES.get(field.name, []))
    yield from command_lines()


def test_it_is_as_it_was_frozen():
    frozen, now = set(Path(__file__).with_name("public_interface.txt").read_text().splitlines()), set(interface())
    assert not frozen - now, "This breaks users' programs."
    assert not now - frozen, "If these are meant to be public for good, add them to public_interface.txt."


def test_attributes_that_the_docs_name():
    table, layer = fastnlp_ds.nn.ShardedEmbedding(3, 2), fastnlp_ds.nn.MoE(2, 2, num_experts=2, num_shared_experts=1)
    assert list(table.state_dict()) == ["weight"]
    assert {key.rpartition(".")[0] for key in layer.state_dict()} == {"router"} | {
        f"{expert}.{part}" for expert in ("experts.0", "experts.1", "shared_experts.0") for part in ("gate_up", "down")
    }
    assert layer.performance_info is None and fastnlp_ds.callbacks.ThroughputCallback().latest is None
    assert not fastnlp_ds.nn.dispatch(torch.ones(1, 2), torch.zeros(1, 1).long(), 1).fused


if __name__ == "__main__":
    print("\n".join(interface()))
