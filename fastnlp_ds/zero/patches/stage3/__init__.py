"""Patches to DeepSpeed for the faults of ZeRO stage 3."""
