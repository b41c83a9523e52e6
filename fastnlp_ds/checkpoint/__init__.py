"""The checkpoint format, and moving state between it and an engine. docs/checkpoint-format.md describes it."""
