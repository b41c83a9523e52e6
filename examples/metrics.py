"""A metric that the language models share."""

from fastNLP import Metric


class Loss(Metric):
    """The mean over all ranks' tokens: of the loss, or of the cross-entropy if the loss has other terms too."""

    def __init__(self):
        super().__init__(backend="torch", aggregate_when_get_metric=True)
        for name in ("total", "count"):
            self.register_element(name, 0, aggregate_method="sum", backend="torch")

    def update(self, loss, loss_weight, cross_entropy=None):
        self.total += ((loss if cross_entropy is None else cross_entropy) * loss_weight).item()
        self.count += loss_weight.item()

    def get_metric(self):
        return {"loss": round(self.total.get_scalar() / max(self.count.get_scalar(), 1), 4)}
