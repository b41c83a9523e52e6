"""Readers of the files that users have: text, tables and JSON. Nothing here uses torch."""
