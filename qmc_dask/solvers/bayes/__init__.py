"""The two Bayesian solvers, which fit one model. Start at `variational`."""
