import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from qmc_dask.sklearn import MatrixCompleter, OrdinalImputer


def test_completer_in_a_search(generated):
    frame, folds = generated.data.to_frame(), KFold(2, shuffle=True, random_state=0)
    pairs, completer = frame[["row", "column"]].astype({"row": str}), clone(MatrixCompleter(solver="variational"))
    assert cross_val_score(completer, pairs.to_numpy(), frame["value"], cv=folds).min() > 0.4
    search = GridSearchCV(completer, {"rank": [1, 2]}, cv=folds).fit(pairs, frame["value"])
    assert search.best_params_ == {"rank": 2}
    assert search.predict_proba([["0", 1]]).shape == (1, 5)


def test_imputer_folds_in_unseen_rows(generated):
    table = generated.data.to_frame().pivot(index="row", columns="column", values="value").add_prefix("q")
    target, imputer = generated.truth.left[:, 0], OrdinalImputer(solver="variational", rank=2)
    ours, means = (
        cross_val_score(make_pipeline(step, Ridge(100)), table, target, cv=2).mean()
        for step in (imputer, SimpleImputer())
    )
    assert ours > means
    unseen = table[200:].copy()
    unseen.iloc[0] = np.nan
    filled = clone(imputer).set_params(fill="level").set_output(transform="pandas").fit(table[:200]).transform(unseen)
    pd.testing.assert_frame_equal(filled.where(unseen.notna()), unseen, check_names=False, check_column_type=False)
    assert set(np.unique(filled)) == {1, 2, 3, 4, 5}
