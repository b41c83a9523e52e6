"""Fine-tuning causal language models of Transformers: chat data, packing, objectives and their metric."""

from fastnlp_ds import messages as _messages

_messages.require("transformers", "fastnlp_ds.lm", extra="lm")

from fastnlp_ds.lm.dataset import ChatDataset  # noqa: E402
from fastnlp_ds.lm.objectives import DPO, CausalLM  # noqa: E402
from fastnlp_ds.lm.packing import pack  # noqa: E402
from fastnlp_ds.lm.perplexity import Perplexity  # noqa: E402

__all__ = ["DPO", "CausalLM", "ChatDataset", "Perplexity", "pack"]
