"""Batches of samples of like length, dealt so that no rank waits for another."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from fastNLP.core.samplers import ReproducibleBatchSampler


class BalancedBatchSampler(ReproducibleBatchSampler):  # type: ignore[misc]
    """Groups samples by length, and gives the ranks equal work at each step.

    Each epoch is shuffled and cut into pools. A pool is sorted by length and cut into steps, whose samples the ranks
    take in turns. The steps are then shuffled. Each sample comes once an epoch, so the last batches may be short.

    :param dataset: anything with a length.
    :param length: each sample's length, or the name of a field that holds either that or the sequence itself.
    :param batch_size: per rank.
    :param steps_per_pool: more gives less padding, and less random batches.
    :param shuffle: if False, the whole dataset goes from longest to shortest, which suits evaluation.
    :param drop_last: leave out the samples that do not fill a last step. They differ from epoch to epoch.
    """

    def __init__(
        self,
        dataset: Any,
        length: str | Sequence[int] | np.ndarray[Any, Any],
        batch_size: int = 32,
        *,
        steps_per_pool: int = 50,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        for name, value in (("batch_size", batch_size), ("steps_per_pool", steps_per_pool)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}.")
        self.dataset = dataset
        self.length = lengths_of(dataset, length)
        self.batch_size = int(batch_size)
        self.steps_per_pool = int(steps_per_pool)
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.seed = int(seed)
        self.num_replicas = 1
        self.rank = 0
        self.epoch = -1  # as in fastNLP: until it is set, each pass counts down and so has its own order
        self.num_consumed_samples = 0
        self.during_iter = False
        self._may_repeat = False  # set by a Trainer, in which repeats weigh nothing. The steps are then one process's

    def set_distributed(self, num_replicas: int, rank: int, pad: bool = True) -> "BalancedBatchSampler":
        """Give out one rank's batches. `pad` has no effect: samples repeat only if there are fewer than ranks."""
        if not 0 <= rank < num_replicas:
            raise ValueError(f"rank must be from 0 to {num_replicas - 1}, not {rank}.")
        self.num_replicas = num_replicas
        self.rank = rank
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and with it the order."""
        self.epoch = epoch

    def _step_sizes(self) -> list[int]:
        check_num_samples(len(self.length), len(self.dataset))
        ranks = self.num_replicas
        full = self.batch_size * ranks
        count, rest = divmod(len(self.length), full)
        if self.drop_last or not rest:
            return [full] * count
        if rest >= ranks or not count or self._may_repeat:
            return [full] * count + [rest]
        # Too few for every rank to have one. The step before gives some up, or with batches of one takes them in.
        return [full] * (count - 1) + ([full + rest - ranks, ranks] if self.batch_size > 1 else [full + rest])

    def _steps(self) -> list[np.ndarray[Any, Any]]:
        sizes = self._step_sizes()
        full = self.batch_size * self.num_replicas
        generator = np.random.default_rng([self.seed % 2**64, self.epoch % 2**64])
        count = len(self.length)
        order = generator.permutation(count) if self.shuffle else self._longest_first(np.arange(count))
        num_full = sizes.count(full)
        pool = self.steps_per_pool * full
        for start in range(0, num_full * full, pool):
            stop = min(start + pool, num_full * full)
            order[start:stop] = self._longest_first(order[start:stop])
        steps = np.split(order, np.cumsum(sizes, dtype=np.int64))[: len(sizes)]
        places = generator.permutation(num_full) if self.shuffle else np.arange(num_full)
        return [steps[place] for place in places] + [self._longest_first(step) for step in steps[num_full:]]

    def _longest_first(self, indices: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return indices[np.argsort(-self.length[indices], kind="stable")]

    def __iter__(self) -> Iterator[list[int]]:
        if self.during_iter:  # the last pass was abandoned
            self.num_consumed_samples = 0
        self.during_iter = True
        for step in self._steps()[self.batch_idx_in_epoch :]:
            self.num_consumed_samples += self.batch_size * self.num_replicas
            yield np.resize(step, max(len(step), self.num_replicas))[self.rank :: self.num_replicas].tolist()
        self.during_iter = False
        self.num_consumed_samples = 0
        if self.epoch < 0:
            self.epoch -= 1

    def __len__(self) -> int:
        return len(self._step_sizes())

    @property
    def batch_idx_in_epoch(self) -> int:
        """How many batches of this epoch were given out."""
        return math.ceil(self.num_consumed_samples / (self.batch_size * self.num_replicas))

    def _settings(self) -> dict[str, Any]:
        return {
            "sampler_type": type(self).__name__,
            "num_samples": len(self.length),
            "samples_per_step": self.batch_size * self.num_replicas,
            **{name: getattr(self, name) for name in ("steps_per_pool", "shuffle", "drop_last")},
        }

    def state_dict(self) -> dict[str, Any]:
        """The place in the epoch, and the settings that decide its order."""
        return self._settings() | {name: getattr(self, name) for name in ("seed", "epoch", "num_consumed_samples")}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """Carry on from a saved place. Inside an epoch the settings must be the same."""
        consumed = states["num_consumed_samples"] if states["num_consumed_samples"] < len(self.length) else 0
        changed = [
            f"{key} was {states.get(key)}" for key, value in self._settings().items() if states.get(key) != value
        ]
        if consumed and changed:
            raise ValueError(
                f"The sampler was saved inside an epoch, whose order depends on its settings: {', '.join(changed)}. "
                f"Keep them, or resume through a Trainer with the DeepSpeed driver, which allows another batch size."
            )
        self.seed = states["seed"]
        self.epoch = states["epoch"]
        self.num_consumed_samples = states["num_consumed_samples"]
        self.during_iter = False


def check_num_samples(before: int, now: int) -> None:
    """Raise if a dataset has grown or shrunk since its lengths were taken."""
    if now != before:
        raise ValueError(
            f"The dataset had {before} samples when the sampler was built, and has {now} now. Build the sampler after "
            f"the last change to it."
        )


def lengths_of(dataset: Any, length: Any) -> np.ndarray[Any, Any]:
    """Each sample's length, from the name of a field or from the lengths themselves."""
    if isinstance(length, str):
        try:
            is_fastnlps = hasattr(dataset, "get_field")
            values = dataset.get_field(length).content if is_fastnlps else [sample[length] for sample in dataset]
        except (KeyError, TypeError, IndexError):
            raise ValueError(f"The dataset has no field {length!r}. Name one that it has, or pass lengths.") from None
        length = [
            len(value) if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0 else value for value in values
        ]
    lengths = np.asarray(length)
    if lengths.shape != (len(dataset),) or lengths.dtype.kind not in "iuf":
        raise ValueError(f"`length` must hold one number for each of the {len(dataset)} samples.")
    return lengths.astype(np.float64)
