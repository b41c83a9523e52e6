"""Starting or joining the ranks, by ourselves or under a launcher."""
