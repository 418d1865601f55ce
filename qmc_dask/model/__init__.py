"""A fitted model, and what can be done with it. Start at `model`."""
