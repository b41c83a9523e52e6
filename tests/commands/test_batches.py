"""The batch that one process gets for the samples of all ranks."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fastnlp_ds.commands.check.batches import BigBatches
from fastnlp_ds.commands.check.record import Batch, Share
from fastnlp_ds.data.sharding.samples import pickled


@pytest.mark.parametrize("side", ["left", "right"])
def test_it_is_padded_as_one_and_has_the_masks_that_the_ranks_drew(side):
    def collate(rows):
        words = pad_sequence(rows, batch_first=True, padding_side=side)
        labels = words.where(torch.rand(words.shape) < 0.2, 0)
        return {"words": words, "labels": labels, "number": torch.arange(len(rows))}

    torch.manual_seed(0)
    rows = [torch.randint(1, 99, [length]) for length in (20, 40, 25, 30)]
    own = [collate(rows[rank::2]) for rank in range(2)]
    shares = [Share(places=[rank, rank + 2], batch=pickled([own[rank]])) for rank in range(2)]
    batch, _ = BigBatches().collate(DataLoader(rows, collate_fn=collate), Batch(epoch=0, samples=rows, shares=shares))
    assert batch["words"].shape == (4, 40) and batch["number"].tolist() == [0, 1, 2, 3]
    for rank in range(2):
        is_real = batch["words"][rank::2] > 0
        assert torch.equal(batch["labels"][rank::2][is_real], own[rank]["labels"][own[rank]["words"] > 0])
        assert not batch["labels"][rank::2][~is_real].any()
