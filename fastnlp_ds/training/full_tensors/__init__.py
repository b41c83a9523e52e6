"""Showing the user's callbacks the weights and gradients that one process would have, and keeping their edits."""
