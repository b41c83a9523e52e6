"""Direct preference optimisation: a causal language model learns to prefer each chosen answer to the rejected one."""

from typing import Any, ClassVar

import torch
from fastNLP import Metric
from torch import nn

from fastnlp_ds import lm
from fastnlp_ds.commands.train.sources import Source
from fastnlp_ds.commands.train.tasks.chat import Chat
from fastnlp_ds.commands.train.tasks.task import Row, Rows, Shown


class Preferences(Metric):  # type: ignore[misc]
    """The share of pairs whose chosen answer has gained more on the reference, the mean margin, and DPO's loss."""

    def __init__(self) -> None:
        super().__init__(aggregate_when_get_metric=False)
        self.reset()

    def reset(self) -> None:
        self._margins: list[float] = []

    def update(self, chosen_reward: torch.Tensor, rejected_reward: torch.Tensor) -> None:
        self._margins += (chosen_reward - rejected_reward).tolist()

    def get_metric(self) -> dict[str, float]:
        margins = torch.tensor(self._margins, dtype=torch.float64)
        by_pair = {"accuracy": (margins > 0).double(), "margin": margins, "loss": -nn.functional.logsigmoid(margins)}
        return {name: round(values.mean().item(), 6) for name, values in by_pair.items()}


class DPO(Chat):
    """Its rows are those of a `ChatDataset` of pairs."""

    metrics = ("accuracy", "margin", "loss")
    defaults: ClassVar = Chat.defaults | {"epochs": 1, "beta": 0.1}

    def usual_learning_rate(self) -> float:
        return super().usual_learning_rate() / 10

    def read(self, source: Source) -> Rows:
        rows = super().read(source)
        if "rejected_labels" not in rows.items[0]:
            raise ValueError(f"{source.name} has no 'chosen' and 'rejected'. Name them in columns, or use task: chat.")
        return rows

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        return lm.pack([{key: value for key, value in row.items() if key != "answer"} for row in rows])

    def model(self, network: Any) -> nn.Module:
        return lm.DPO(network, beta=self.run.beta or self.defaults["beta"])

    def metric(self) -> Preferences:
        return Preferences()

    def show(self, row: Row) -> Shown:
        return {
            "chosen": self.pieces(row["input_ids"], row["labels"]),
            "rejected": self.pieces(row["rejected_input_ids"], row["rejected_labels"]),
        }
