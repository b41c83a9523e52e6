"""Turning a driver's arguments into a running engine."""
