"""The code has the options, flags and attributes that the docs show. tests/test_docs.py checks names and signatures."""

import argparse
import dataclasses
import logging
import re
from unittest import mock

import pytest
import torch

import fastnlp_ds
from fastnlp_ds.commands import cli
from fastnlp_ds.config.options import _CHOICES, Options
from tests.support.docs import PAGES


def rows_under(page, header):
    """The cells of each row of the table whose header begins with this text."""
    table = PAGES[page].split(f"\n{header}")[1].split("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def is_shown_as(default, cell):
    """Whether a cell gives this default. The docs say in words what None comes to."""
    if default is None:
        return cell not in ("", "off") and not cell.isdecimal()
    if default is False:
        return cell in ("off", "`False`")
    return cell.strip("`") == str(default).removesuffix(".0")


def test_the_options_are_those_of_their_table():
    rows = {key: row for row in rows_under("docs/configuration.md", "| Key | Values") for key in quoted(row[0])}
    defaults = dataclasses.asdict(Options())
    defaults["logging_level"] = logging.getLevelName(defaults["logging_level"])
    assert rows.keys() == defaults.keys()
    assert [key for key, default in defaults.items() if not is_shown_as(default, rows[key][2])] == []

    strategies = [name for row in rows_under("docs/strategies.md", "| `strategy` |") for name in quoted(row[0])]
    assert set(strategies) == set(_CHOICES["strategy"])
    for key in _CHOICES.keys() - {"strategy"}:
        assert set(quoted(rows[key][1].partition(". ")[0])) == set(_CHOICES[key])


@pytest.fixture
def commands():
    """The parser of each command."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([])
    return parse.call_args.args[0]._subparsers._group_actions[0].choices


def documented_arguments(command):
    """For each spelling of each argument, its choices and the cell that gives its default."""
    if command == "prepare":
        flags = {flag: ([], row[2]) for row in rows_under("docs/corpus.md", "| Flag |") for flag in quoted(row[0])}
        return flags | {flag.replace("_", "-"): shown for flag, shown in flags.items()}
    rows = [row for row in rows_under("docs/reference.md", "| Command | Argument") if row[0] == f"`{command}`"]
    return {name: (quoted(row[2]) if row[2].startswith("`") else [], row[3]) for row in rows for name in quoted(row[1])}


def test_the_commands_are_those_of_their_tables(commands):
    listed = [name for row in rows_under("docs/reference.md", "| Command | Job") for name in quoted(row[0])]
    assert set(listed) == set(commands)
    for command, parser in commands.items():
        actions = [action for action in parser._actions if action.dest != "help"]
        arguments = {word: action for action in actions for word in action.option_strings or [action.metavar]}
        documented = documented_arguments(command)
        assert documented.keys() == arguments.keys()
        for word, action in arguments.items():
            choices, default = documented[word]
            assert set(choices) == set(action.choices or []), word
            assert not default if action.required else is_shown_as(action.default, default), word


def test_attributes_that_the_docs_name():
    table, layer = fastnlp_ds.nn.ShardedEmbedding(3, 2), fastnlp_ds.nn.MoE(2, 2, num_experts=2, num_shared_experts=1)
    assert list(table.state_dict()) == ["weight"]
    assert table.sent_bytes == table.num_fallbacks == 0
    assert {key.rpartition(".")[0] for key in layer.state_dict()} == {"router"} | {
        f"{expert}.{part}" for expert in ("experts.0", "experts.1", "shared_experts.0") for part in ("gate_up", "down")
    }
    assert layer(torch.ones(1, 2))._fields == ("output", "balance_loss", "tokens_per_expert")
    assert layer.performance_info is None and fastnlp_ds.callbacks.ThroughputCallback().latest is None
    sent = fastnlp_ds.nn.dispatch(torch.ones(1, 2), torch.zeros(1, 1).long(), 1)
    assert not sent.fused and sent.tokens.shape == (1, 2) and sent.tokens_per_expert.tolist() == [1]
    estimate = fastnlp_ds.estimate_memory(1000, accelerator="cpu")["deepspeed"]
    assert list(vars(estimate)) == ["device_bytes", "host_bytes", "disk_bytes"]
