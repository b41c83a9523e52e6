"""DeepSpeed's Ulysses exchange: from a rank's tokens with all heads to all tokens with a rank's heads, and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import nn

from fastnlp_ds.nn.exchange import Peers

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From queries, keys and values of [rows, heads, tokens, width] to [rows, tokens, heads, width]."""


def attend(
    attention: Attention, peers: Peers, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """Run `attention` on the whole sequence for this rank's heads, and return all heads for this rank's tokens."""
    rows, heads, tokens, width = query.shape
    exchange = _exchange(peers, rows, heads, key.shape[1], width)
    # It would change the module for good, and it insists on positions to gather. `attention` has the real ones.
    output, _ = exchange.forward(nn.Module(), query, key, value, attention, position_ids=query.new_zeros(1, 1))
    return output.view(rows, tokens, heads, width)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _exchange(peers: Peers, rows: int, heads: int, key_heads: int, width: int) -> Any:
    """DeepSpeed's own registration would replace the attention of every model in the process, and drop masks."""
    return UlyssesSPAttentionHF(
        attn=lambda _, query, key, value, attention, **__: (attention(query, key, value), None),
        batch_size=rows,
        attn_head_count=heads,
        attn_head_size=width,
        kv_head_count=key_heads,
        num_hidden_layers=1,
        process_group=peers.group,
        seq_length_is_variable=True,
    )
