"""Running a Transformers backbone on the real tokens alone. `unpadding.py` has the order of things."""
