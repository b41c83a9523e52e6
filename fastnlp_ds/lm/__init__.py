"""Fine-tuning causal language models of Transformers: chat data, packing, objectives and their metric."""

from .. import messages as _messages

_messages.require("transformers", "fastnlp_ds.lm", extra="lm")

from .dataset import ChatDataset  # noqa: E402
from .objectives import DPO, CausalLM  # noqa: E402
from .packing import pack  # noqa: E402
from .perplexity import Perplexity  # noqa: E402

__all__ = ["DPO", "CausalLM", "ChatDataset", "Perplexity", "pack"]
