"""The solvers, and the one loop that runs them all. `base` says what a solver is."""

# Each is imported when it is first used.
SOLVERS = {
    "variational": "qmc_dask.solvers.bayes.variational:Variational",
    "gibbs": "qmc_dask.solvers.bayes.gibbs:Gibbs",
    "rtrmc": "qmc_dask.solvers.rtrmc.solver:RTRMC",
    "projected-gradient": "qmc_dask.solvers.bhaskar.projected:ProjectedGradient",
    "log-barrier": "qmc_dask.solvers.bhaskar.barrier:LogBarrier",
}
