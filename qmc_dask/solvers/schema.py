"""How a link and a solver's result are stored, in models and checkpoints. The quoted names never change."""

import numpy as np

from qmc_dask.data.features import Encoder
from qmc_dask.data.margins import ColumnBins, Margins
from qmc_dask.data.recoding import Bins, Recoding
from qmc_dask.data.scales import Scales
from qmc_dask.factors import Factors, FeatureEffects, MeanFormula, Side, SidePrior
from qmc_dask.kernels import links
from qmc_dask.kernels.links import Link

from .fields import Added, Converted, Maybe, Record, Under, Value
from .tastes import Tastes

LINK = Record(
    Link,
    kind=Value("kind", codes={links.PROBIT: 0, links.LOGIT: 1, links.GAUSSIAN: 2, links.INTERVAL: 3}),
    lower="lower",
    upper="upper",
    centre="centre",
    unit="unit",
    inverse_noise="sharpness",
    freedom=Added(Value("freedom"), np.inf),
)
_MEAN_FORMULA = Maybe(
    Record(
        MeanFormula,
        trend="trend",
        effects=Maybe(Value("hints")),
        count_range="counts",
        padding=Added(Value("padding"), 0.0),
        of_features=Added(
            Under("features", Record(FeatureEffects, beside_pattern="beside", alone="alone", explained="explained"))
        ),
    ),
    fillers={"counts": np.ones(2)},
)
_SIDE = Record(
    Side,
    means="means",
    variances=Maybe(Value("variances")),
    scales="scales",
    counts="counts",
    biases=Added(Value("biases")),
    prior=Record(
        SidePrior,
        precision="precision",
        scale_shape="shape",
        mean=Under("habit", _MEAN_FORMULA),
        encoder=Added(Converted(Value("encoder"), Encoder.to_json, Encoder.from_json)),
    ),
)
_MARGINS = Record(
    Margins,
    starts="starts",
    bins=Record(ColumnBins, tops="tops", values="values", means="means", counts="counts"),
    scales=Converted(Value("scales"), Scales.to_json, Scales.from_json),
)
_RECODING = Record(
    Recoding,
    lowest=Added(Value("lowest"), -np.inf),
    highest=Added(Value("highest"), np.inf),
    bins=Added(Record(Bins, edges="bin_edges", means="bin_means")),
    typical_size=Added(Value("typical_size")),
    origin=Added(Value("origin"), 0.0),
    largest_weight=Added(Value("largest_weight"), np.inf),
    margins=Added(Under("margins", _MARGINS)),
)
FACTORS = Record(
    Factors,
    rows=Under("rows", _SIDE),
    columns=Under("columns", _SIDE),
    link=Under("link", LINK),
    offset="offset",
    bound="bound",
    recoding=_RECODING,
)
TASTES = Added(
    Record(
        Tastes,
        vectors="vectors",
        strengths="strengths",
        usual="usual",
        row_padding="row_padding",
        from_features=Added(Value("from_features")),
    )
)
