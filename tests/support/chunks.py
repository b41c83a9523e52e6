"""Seeing how many rows a module is given at a time, and running a script in little memory."""

import queue
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from fastnlp_ds import messages, overrides
from fastnlp_ds.training.chunks import room
from fastnlp_ds.training.trial.sandbox import Sandbox
from tests.support import sentences, toy
from tests.support.pool import reusable

_SEEN = queue.SimpleQueue()  # which a trial does not take for the model's state


def is_in_trial():
    return any(isinstance(mode, Sandbox) for mode in torch.overrides._get_current_function_mode_stack())


def note_rows(rows):
    """Count a call's rows, unless it is a trial's."""
    if not is_in_trial():
        _SEEN.put(len(rows))


def rows_seen():
    return [_SEEN.get() for _ in range(_SEEN.qsize())]


class Encoder(sentences.Encoder):
    def forward(self, words):
        note_rows(words)
        return super().forward(words)


class Model(sentences.Model):
    def __init__(self, loss=sentences.tokens, encoder=Encoder, dropout=0.0):
        super().__init__(loss)
        self.encoder = encoder(dropout)


@dataclass
class Result:
    state: dict
    rows: list
    line: str
    num_steps: int | None


def little_room(num_bytes):
    """A block in which a pass has so many bytes."""
    stack = ExitStack()
    for name in ("for_training", "for_evaluation") if num_bytes else ():
        stack.enter_context(overrides.attribute(room, name, lambda _: num_bytes))
    return stack


@reusable
def on_ranks(script, num_bytes=None):
    rows_seen()
    lines = []
    with little_room(num_bytes), overrides.attribute(messages, "table", lambda table: lines.extend(table.values())):
        trainer = script.new_trainer()
        trainer.run()
    with trainer.driver.weights():
        state = sentences.state_of(trainer.model)
    return Result(state, rows_seen(), " | ".join(lines), getattr(trainer.model, "num_steps", None))


def assert_like_alone(ranks, num_ranks, script, size, *, tolerance=1e-5, num_replicas=None):
    """Every rank ends as fastNLP alone does. `size` is `micro_batch_size`, or above 1000 the bytes for "auto"."""
    expected = sentences.alone(script, num_replicas or num_ranks)
    first = sentences.state_of(script.new_model())
    assert any((expected.state[name] - first[name]).abs().max() > 5 * tolerance for name in first)
    script = script if size > 1000 else replace(script, options=script.options | {"micro_batch_size": size})
    results = ranks.run(num_ranks, on_ranks, script, size if size > 1000 else None)
    for result in results:
        toy.assert_close({name: result.state[name] for name in first}, expected.state, tolerance)
        assert "a trial does not take the path" not in result.line
        assert result.num_steps == expected.num_steps
    return results
