"""Layers for large models: ordinary torch modules, which the Trainer spreads over its ranks."""

from .embedding import ShardedEmbedding
from .gated import SwiGLU, swiglu
from .moe import MoE
from .routing import combine, dispatch

__all__ = ["MoE", "ShardedEmbedding", "SwiGLU", "combine", "dispatch", "swiglu"]
