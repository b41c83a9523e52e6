"""IterableDatasets of the kinds that users write."""

import itertools
import os
import random

import numpy as np
import torch
from torch.utils import data

from fastnlp_ds.data.sharding import loaders
from fastnlp_ds.data.sharding.reading import Start

FORK = {"num_workers": 2, "multiprocessing_context": "fork"}


class Stream(data.IterableDataset):
    def __init__(self, items, endless=False):
        self.items, self.endless = items, endless

    def own(self):
        info = data.get_worker_info()
        return self.items[info.id :: info.num_workers] if info else self.items

    def __iter__(self):
        return itertools.cycle(self.own()) if self.endless else iter(self.own())


class Shuffled(Stream):
    """It draws from every global generator as it goes."""

    def __iter__(self):
        left = list(self.own())
        while left:
            yield left.pop((random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))) % len(left))


class Stateful(Stream):
    """Each epoch starts one item further on. A state that is loaded holds for one pass."""

    def __init__(self, items):
        super().__init__(items)
        self.state, self.start, self.reads = {"epoch": -1, "at": 0}, None, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.start = state

    def __iter__(self):
        self.state, self.start = self.start or {"epoch": self.state["epoch"] + 1, "at": 0}, None
        while self.state["at"] < len(own := self.own()):
            self.state["at"] += 1
            self.reads += 1
            yield own[(self.state["at"] + self.state["epoch"] - 1) % len(own)]


class Buffered(Stream):
    """As in Hugging Face's datasets, its state leaves out its shuffle buffer, and holds for every later pass."""

    def __init__(self, items, size=6):
        super().__init__(items)
        self.size, self.at, self.start, self.epoch = size, 0, {"epoch": 0, "at": 0}, 0

    def state_dict(self):
        return {"epoch": self.epoch, "at": self.at}

    def load_state_dict(self, state):
        self.start = state

    def __iter__(self):
        self.at = self.start["at"] if self.start["epoch"] == self.epoch else 0
        chance, buffer = random.Random(self.epoch), []
        for item in self.own()[self.at :]:
            self.at += 1
            buffer.append(item)
            if len(buffer) == self.size:
                yield buffer.pop(chance.randrange(self.size))
        yield from buffer


def streamed(samples, kind=Stream, batch_size=2, endless=False, **options):
    return data.DataLoader(kind(samples, True) if endless else kind(samples), batch_size, **options)


def own_share(samples, kind=Stream, cut=15):
    own = samples[cut:] if os.environ["RANK"] == "1" else samples[:cut]
    return streamed(own, kind) if kind else data.DataLoader(own, 2)


def reader_for(kind, count, size, rank, ways, **options):
    whole = streamed(list(range(count)), kind, size, **options)
    return loaders.reader_of(loaders.shard_for_training(whole, rank, ways, lambda _: 5), rank)


def read(reader, epoch=0, place=None):
    return [(batch.tolist()[: known.count], known) for batch, known in reader.open(Start(epoch=epoch, place=place))]
