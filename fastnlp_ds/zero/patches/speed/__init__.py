"""Patches for what costs a card's host its time: waits for the card, and operators for each parameter."""
