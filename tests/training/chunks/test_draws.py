"""The random draws of chunks: in their replay, for the whole batch, and after a resume."""

import queue
from functools import partial

import pytest
import torch
from torch import nn

from tests.support import chunks, resuming, tiers, toy
from tests.support.pool import reusable
from tests.support.sentences import Script
from tests.support.toy import STAGE_2, STAGE_3

_DRAWN = queue.SimpleQueue()


class Drawing(chunks.Encoder):
    """It has dropout, and skips its second layer at random, as with LayerDrop."""

    def forward(self, words):
        hidden = self.layers[0](self.embedding(words))
        is_kept = bool(torch.rand([]) < 0.5)
        if not chunks.is_in_trial():
            _DRAWN.put((is_kept, (hidden == 0).tolist()))
        return (self.layers[1](hidden) if is_kept else hidden).tanh()


@reusable
def draws_of(script):
    script.new_trainer().run()
    return [_DRAWN.get() for _ in range(_DRAWN.qsize())]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [tiers.repeat(STAGE_2), STAGE_3])
def test_a_replay_draws_what_its_chunk_drew_and_all_chunks_decide_alike(ranks, strategy):
    model = partial(chunks.Model, encoder=Drawing, dropout=0.5)
    script = Script(model=model, strategy=strategy, batch_size=6, num_samples=48, options={"micro_batch_size": 2})
    one, another = (toy.chunks(each, 6) for each in ranks.run(2, draws_of, script))
    assert len(one) == 8 and {batch[0][0] for batch in one} == {True, False}
    for own, other in zip(one, another, strict=True):
        assert own[:3] == own[:2:-1]
        assert len({is_kept for is_kept, _ in own + other}) == 1
        assert len({repr(mask) for _, mask in own + other}) == 6


class Layered(toy.Toy):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.3), nn.Tanh(), nn.Linear(64, 13))

    def forward(self, words, x):
        chunks.note_rows(words)
        return super().forward(words, x)


def run_in(num_bytes, *args):
    with chunks.little_room(num_bytes):
        result = resuming.run(*args)
    return result and result[0], max(chunks.rows_seen())


@pytest.mark.slow
def test_a_resume_keeps_the_budget_unless_that_no_longer_fits(ranks, tmp_path):
    job = toy.Job(model=Layered, batch_size=16, num_samples=96, n_epochs=2)
    expected, most_rows = ranks.run(2, run_in, 2**14, job, None)[0]
    assert 2 < most_rows < 16
    ranks.run(2, run_in, 2**14, job, tmp_path, 2)
    weights, rows = ranks.run(2, run_in, 2**30, job, tmp_path)[0]
    assert rows == most_rows
    toy.assert_close(weights, expected, 0)
    assert most_rows > ranks.run(2, run_in, 2**12, job, tmp_path)[0][1]
