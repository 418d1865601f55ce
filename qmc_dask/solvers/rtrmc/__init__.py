"""Boumal and Absil's Riemannian trust-region method. Start at `solver`."""
