"""Layers for large models: ordinary torch modules, which the Trainer spreads over its ranks."""

from fastnlp_ds.nn.embedding import ShardedEmbedding
from fastnlp_ds.nn.gated import SwiGLU, swiglu
from fastnlp_ds.nn.moe import MoE
from fastnlp_ds.nn.routing import combine, dispatch

__all__ = ["MoE", "ShardedEmbedding", "SwiGLU", "combine", "dispatch", "swiglu"]
