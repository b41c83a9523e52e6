"""Driving DeepSpeed. Only this package knows how the ZeRO stages differ, or uses a private name of DeepSpeed."""
