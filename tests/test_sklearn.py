import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator, parametrize_with_checks

from qmc_dask import InputError
from qmc_dask.sklearn import MatrixCompleter, OrdinalImputer


def test_completer_in_a_search(generated):
    frame, folds = generated.data.to_frame(), KFold(2, shuffle=True, random_state=0)
    pairs, completer = frame[["row", "column"]].astype({"row": str}), clone(MatrixCompleter(solver="variational"))
    assert cross_val_score(completer, pairs.to_numpy(), frame["value"], cv=folds).min() > 0.4
    search = GridSearchCV(completer, {"rank": [1, 2]}, cv=folds).fit(pairs, frame["value"])
    assert search.best_params_ == {"rank": 2}
    assert search.predict_proba(pairs[:1]).shape == (1, 5)
    with pytest.warns(UserWarning, match="feature names"):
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


def test_completer_takes_frames_and_checks_their_columns(ratings):
    pairs = ratings[["user", "item"]]
    completer = MatrixCompleter(solver="variational").fit(pairs, ratings[["rating"]], sample_weight=ratings[["user"]])
    assert completer.feature_names_in_.tolist() == ["user", "item"]
    with pytest.raises(ValueError, match="same order"):
        completer.predict(ratings[["item", "user"]])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(completer)).predict(pairs), completer.predict(pairs))


def test_completer_cross_validates_probabilities(ratings):
    completer, folds = MatrixCompleter(solver="variational"), KFold(3, shuffle=True, random_state=0)
    pairs, values = ratings[["user", "item"]], ratings["rating"] / 2
    chances = cross_val_predict(completer, pairs, values, cv=folds, method="predict_proba")
    expected = cross_val_predict(completer, pairs, values, cv=folds)
    np.testing.assert_allclose(chances @ completer.fit(pairs, values).classes_, expected, atol=1e-4)


def test_completer_scores_words_as_it_does_their_numbers(ratings):
    words, pairs = np.array(["never", "rarely", "sometimes", "often", "always"]), ratings[["user", "item"]]
    answers = words[ratings["rating"] - 1]
    by_word, by_number = (
        log_loss(y, MatrixCompleter(solver="variational", levels=levels).fit(pairs, y).predict_proba(pairs))
        for levels, y in [(words, answers), (None, ratings["rating"])]
    )
    assert by_word == pytest.approx(by_number)
    with pytest.raises(InputError, match="leave levels out"):
        cross_val_predict(MatrixCompleter(levels=words), pairs, answers, method="predict_proba")


def test_estimators_refuse_a_code_for_no_answer(ratings):
    coded = ratings["rating"].where(ratings.index % 10 > 0, 99).to_numpy()
    for estimator, data in [
        (MatrixCompleter, (ratings[["user", "item"]], coded)),
        (OrdinalImputer, [coded.reshape(-1, 6)]),
    ]:
        with pytest.raises(InputError, match=r"99 stands? apart.*Make NaN"):
            estimator(solver="variational").fit(*data)
        model = estimator(solver="variational", as_is=True).fit(*data).model_
        assert 99 in (model.scales["0"].levels.values if model.scales else model.levels)


@pytest.mark.parametrize("kind", [object, "string", "category"])
def test_imputer_fills_words_with_words(generated, kind):
    words = ["never", "rarely", "sometimes", "often", "always"]
    numbers = generated.data.to_frame().pivot(index="row", columns="column", values="value").add_prefix("q")
    table = numbers.map(dict(enumerate(words, 1)).get).astype(kind)
    options = {"solver": "variational", "rank": 2}
    imputer = pickle.loads(pickle.dumps(OrdinalImputer(levels=words, **options).fit(table)))
    expected = OrdinalImputer(fill="level", **options).fit_transform(numbers)
    assert (imputer.transform(table) == np.array(words)[expected.astype(int) - 1]).all()


@parametrize_with_checks([OrdinalImputer(solver="variational", max_iter=3)])
def test_imputer_meets_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:.*the model does not know")
def test_completer_meets_those_that_apply():
    """Many of them make up a table of any width, whereas ours is two columns of ids."""
    results = check_estimator(MatrixCompleter(solver="variational", max_iter=3), on_fail=None, on_skip=None)
    failures = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    failures.pop("check_positive_only_tag_during_fit", None)  # It is one of them, and in 1.6 fails on its own data.
    assert {name: x for name, x in failures.items() if "two columns" not in f"{x} {x.__cause__} {x.__context__}"} == {}
    assert sum(result["status"] == "passed" for result in results) >= 20
