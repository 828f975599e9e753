"""The engine: the steps of a run in their order, which is `run.py`, and the loops around them."""
