"""What each likelihood owns: its forecasts, its updates and its description."""

import numpy as np
import pytest
from scipy import stats

from qmc_dask import Gaussian, InputError, Logit, Probit, Student
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.recoding import Recoding
from qmc_dask.kernels import links
from qmc_dask.kernels.links import Link
from qmc_dask.likelihoods import choice
from qmc_dask.likelihoods.choice import named

STARS = Levels.of([1, 2, 4])


@pytest.mark.parametrize(("family", "noise"), [(Probit, stats.norm), (Logit, stats.logistic)])
def test_an_ordinal_forecast_agrees_with_what_is_observed(family, noise):
    likelihood, scores = family([-0.2, 0.5], 0.4), np.array([-1.0, 0.1, 0.6])
    link = Link.ordinal(family.kind, np.array([-0.2, 0.5]) / 0.4, 0.4)
    forecast = family.forecast(link, STARS, scores / 0.4, np.ones(3))
    chances = np.diff(noise.cdf([-np.inf, -0.2, 0.5, np.inf], scores[:, None], 0.4))
    np.testing.assert_allclose(forecast.probabilities(), chances, atol=1e-9)
    np.testing.assert_allclose(forecast.mean(), chances @ [1, 2, 4], atol=1e-9)
    np.testing.assert_allclose(forecast.misses(np.array([2, 1, 0])).log_losses, -np.log(chances[[0, 1, 2], [2, 1, 0]]))
    assert forecast.median().tolist() == [1, 2, 4]
    drawn = likelihood.observe(np.full(40_000, 0.1), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), chances[1], atol=0.01)
    assert family.fitted(link, Recoding()).thresholds == pytest.approx(likelihood.thresholds)


def test_a_gaussian_forecast_is_in_the_users_units():
    link = Link(links.GAUSSIAN, np.empty(0), np.empty(0), centre=10.0, unit=3.0)
    forecast, values = (
        Gaussian.forecast(link, Levels(), np.array([0.0, 1.0]), np.array([2.0, 0.5])),
        np.array([9.0, 20.0]),
    )
    np.testing.assert_allclose(forecast.misses(values).log_losses, -stats.norm.logpdf(values, [10, 13], [1.5, 6]))
    assert Gaussian.fitted(Gaussian().with_noise(link, mean_square=0.25), Recoding()).sigma == 1.5
    assert Gaussian.fitted(Gaussian(0.3).with_noise(link, mean_square=0.25), Recoding()).sigma == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("likelihood", "text"),
    [
        (Probit(), "Probit(thresholds=None, sigma=None)"),
        (Logit([0], 2), "Logit(thresholds=(0.0,), sigma=2)"),
        (Gaussian(0.5), "Gaussian(sigma=0.5)"),
    ],
)
def test_descriptions_are_those_that_checkpoints_hold(likelihood, text):
    assert likelihood.describe() == text


def test_choices():
    def candidates(likelihood, levels, **solver):
        return choice.candidates(likelihood, Labels(np.arange(1), np.arange(1), False, levels), **solver)

    assert candidates(None, STARS, prefers_levels=True, is_bayesian=True) == [Probit()]
    assert candidates(None, STARS, prefers_levels=False, is_bayesian=False) == [Gaussian()]
    assert candidates(None, Levels(), prefers_levels=True, is_bayesian=True)[0] == Student()
    assert candidates(None, Levels.of(["no", "yes"], declared=True), prefers_levels=False, is_bayesian=False) == [
        Probit()
    ]
    with pytest.raises(InputError, match="gaussian likelihood has no thresholds"):
        named("Gaussian", thresholds=[0.0])
