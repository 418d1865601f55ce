"""How a link and a solver's result are stored, in models and checkpoints. The quoted names never change."""

import numpy as np

from qmc_dask.factors import Factors, MeanFormula, Side, SidePrior
from qmc_dask.kernels import links
from qmc_dask.kernels.links import Link

from .fields import Maybe, Record, Under, Value

LINK = Record(
    Link,
    kind=Value("kind", codes={links.PROBIT: 0, links.LOGIT: 1, links.GAUSSIAN: 2}),
    lower="lower",
    upper="upper",
    centre="centre",
    unit="unit",
    inverse_noise="sharpness",
)
_MEAN_FORMULA = Maybe(
    Record(MeanFormula, trend="trend", effects=Maybe(Value("hints")), count_range="counts"),
    fillers={"counts": np.ones(2)},
)
_SIDE = Record(
    Side,
    means="means",
    variances=Maybe(Value("variances")),
    scales="scales",
    counts="counts",
    prior=Record(SidePrior, precision="precision", scale_shape="shape", mean=Under("habit", _MEAN_FORMULA)),
)
FACTORS = Record(
    Factors,
    rows=Under("rows", _SIDE),
    columns=Under("columns", _SIDE),
    link=Under("link", LINK),
    offset="offset",
    bound="bound",
)
