"""Stage 3 reduces an RNN's gradients as they come, and their order depends on each rank's lengths."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from fastnlp_ds import overrides


def reduce_rnns_in_order(zero: Any, model: nn.Module) -> None:
    """Hold an RNN's gradients until all are there."""
    rnns = [[p for p in m.parameters() if p.requires_grad] for m in model.modules() if isinstance(m, nn.RNNBase)]
    rnn_of = {parameter: rnn for rnn in rnns for parameter in rnn}
    waiting = set[nn.Parameter]()
    reduce = zero.reduce_ready_partitions_and_remove_grads

    def flush(parameters: Iterable[nn.Parameter] = rnn_of) -> None:
        for parameter in filter(waiting.__contains__, parameters):
            waiting.remove(parameter)
            reduce(parameter)

    def hold(parameter: nn.Parameter) -> None:
        waiting.add(parameter)
        if waiting.issuperset(together := rnn_of.get(parameter, [parameter])):
            flush(together)

    zero.reduce_ready_partitions_and_remove_grads = hold
    overrides.call_before(zero, "overlapping_partition_gradients_reduce_epilogue", flush)
