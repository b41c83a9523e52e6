"""Finding the prefixes that packed documents share, such as a system prompt, so that the model runs them once.

In a causal model, a token's states depend on its prefix alone.
"""

from itertools import accumulate, pairwise

import numpy as np
import torch

from fastnlp_ds.training.attention.packing import Sharing

_LEAST_SAVING = 1 / 16  # of the tokens. Less would not pay for the copies around attention


def find(input_ids: torch.Tensor, lengths: list[int]) -> Sharing | None:
    """The sharing among documents of these lengths, if it is worth having."""
    ids = input_ids.numpy().ravel()
    places = np.arange(len(ids))
    owners = places.copy()
    spans = [slice(*edges) for edges in pairwise([0, *accumulate(lengths)])]
    in_order = sorted(spans, key=lambda span: ids[span].tobytes())
    for earlier, later in pairwise(in_order):  # no other earlier one shares more with it
        if ids[earlier.start] == ids[later.start]:
            most = min(earlier.stop - earlier.start, later.stop - later.start)
            differs = ids[earlier][:most] != ids[later][:most]
            common = int(differs.argmax()) or most
            owners[later][:common] = owners[earlier][:common]
    is_distinct = owners == places
    if np.count_nonzero(is_distinct) > (1 - _LEAST_SAVING) * len(ids):
        return None
    return Sharing(places[is_distinct], (is_distinct.cumsum() - 1)[owners])
