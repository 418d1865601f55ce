"""How checkpoints hold the records that both Bayesian solvers use. The quoted names never change."""

from qmc_dask.kernels.variational import Posterior
from qmc_dask.solvers.fields import Added, InBlocks, Maybe, Record, Value

from .features import Features
from .priors import Prior

POSTERIOR = Record(Posterior, means="means", variances="variances", scales="scales")
PRIOR = Record(
    Prior,
    coefficients="weights",
    coefficient_variances="strengths",
    covariance="covariance",
    scale_shape="shape",
    n_given=Added(Value("given"), 0),
)
FEATURES = Maybe(
    Record(
        Features,
        basis=InBlocks(Value("basis"), "columns"),
        row_map="row_map",
        column_features=InBlocks(Value("column_features"), "columns"),
        column_map="column_map",
        row_padding=Added(Value("row_padding"), 0.0),
        column_padding=Added(Value("column_padding"), 0.0),
    )
)
