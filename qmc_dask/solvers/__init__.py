"""The solvers, and the one loop that runs them all."""
