"""A model's weights alone, as a state dict or for `from_pretrained`."""
