"""From raw text to shards for a masked language model. Nothing here imports torch or Transformers."""
