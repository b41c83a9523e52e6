"""Weighing each loss, so that a step's gradient is that of one big batch."""
