"""Starting ranks, talking between them, and ending them together."""
