"""Dealing out and resuming a stream, which has no length and no index."""
