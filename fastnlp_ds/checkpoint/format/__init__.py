"""The files of a checkpoint. docs/checkpoint-format.md describes them."""
