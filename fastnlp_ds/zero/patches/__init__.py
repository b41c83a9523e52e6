"""Patches to DeepSpeed, a file for each of its faults. A test in tests/zero/patches fails once that one is fixed."""
