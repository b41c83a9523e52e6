"""A metric that the language models share."""

from fastNLP import Metric


class Loss(Metric):
    """The mean of the loss over all ranks' tokens."""

    def __init__(self):
        super().__init__(backend="torch", aggregate_when_get_metric=True)
        for name in ("total", "count"):
            self.register_element(name, 0, aggregate_method="sum", backend="torch")

    def update(self, loss, loss_weight):
        self.total += (loss * loss_weight).item()
        self.count += loss_weight.item()

    def get_metric(self):
        return {"loss": round(self.total.get_scalar() / max(self.count.get_scalar(), 1), 4)}
