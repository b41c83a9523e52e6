"""Attention over the tokens of rows that lie end to end, for unpadded encoders and for `lm`."""
