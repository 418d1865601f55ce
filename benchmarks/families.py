"""Generated matrices of many kinds, each a trap for a solver that assumes tame numbers.

A family is a function of a `Source`. It gives what is observed, and if that is corrupted, also what is wanted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

MOST_HIDDEN = 50_000
FAMILIES = {}


class Matrix(NamedTuple):
    observed: np.ndarray
    wanted: np.ndarray | None = None
    weights: np.ndarray | None = None
    chances: np.ndarray | float = 0.3  # That each entry is given.


class Case(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame  # With the wanted values.


@dataclass
class Source:
    shape: tuple[int, int]
    rng: np.random.Generator

    def signal(self, rank=3):
        """With variance 1."""
        left, right = (self.rng.standard_normal((size, rank)) for size in self.shape)
        return left @ right.T / np.sqrt(rank)

    def noise(self, deviation=1.0):
        return self.rng.normal(0, deviation, self.shape)

    def biases(self, deviation=1.0):
        return np.add.outer(*(self.rng.normal(0, deviation, size) for size in self.shape))

    def some(self, share):
        return self.rng.random(self.shape) < share

    def stars(self):
        return 1 + np.digitize(self.signal() + self.biases(0.5) + self.noise(0.7), [-1.8, -0.8, 0.2, 1.2])


def generate(name, shape, seed):
    source = Source(shape, np.random.default_rng(seed))
    matrix = FAMILIES[name](source)
    matrix = matrix if isinstance(matrix, Matrix) else Matrix(matrix)
    is_given = source.some(matrix.chances)
    train = _frame(matrix.observed, np.nonzero(is_given))
    if matrix.weights is not None:
        train["weight"] = matrix.weights[is_given]
    is_hidden = ~is_given & is_given.any(axis=0) & is_given.any(axis=1, keepdims=True)
    test = _frame(matrix.observed if matrix.wanted is None else matrix.wanted, np.nonzero(is_hidden))
    return Case(train, test.sample(min(len(test), MOST_HIDDEN), random_state=seed))


def _frame(values, at):
    return pd.DataFrame({"row": at[0], "column": at[1], "value": values[at]})


def family(function):
    FAMILIES[function.__name__.replace("_", " ")] = function
    return function


def _with_outliers(source, size, share=0.05, noise=0.01):
    signal = source.signal()
    return Matrix(signal + source.noise(noise) + source.some(share) * size, signal)


@family
def clean(source):
    return _with_outliers(source, 0)


@family
def noisy(source):
    return source.signal() + source.biases(0.5) + source.noise(0.7)


@family
def no_noise(source):
    return source.signal()


@family
def large_offset(source):
    return 1e6 + source.signal() + source.noise(0.3)


@family
def magnitudes(source):
    return source.signal() * np.exp(source.biases(2))


@family
def magnitudes_and_relative_noise(source):
    return (source.signal() + source.noise(0.2)) * np.exp(source.biases(1.5))


@family
def magnitudes_and_even_noise(source):
    return source.signal() * np.exp(source.biases(1.5)) + source.noise(0.2)


@family
def magnitudes_and_outliers(source):
    observed, wanted, *_ = _with_outliers(source, source.noise(30))
    sizes = np.exp(source.biases(2))
    return Matrix(observed * sizes, wanted * sizes)


@family
def magnitudes_about_an_offset(source):
    return 100 + source.signal() * np.exp(source.biases(1.5))


@family
def columns_in_different_units(source):
    return (3 + source.signal() + source.noise(0.3)) * 10 ** source.rng.uniform(-3, 3, source.shape[1])


@family
def outliers_of_10(source):
    return _with_outliers(source, source.noise(10))


@family
def outliers_of_100(source):
    return _with_outliers(source, source.noise(100))


@family
def outliers_on_one_side(source):
    return _with_outliers(source, 10)


@family
def a_fifth_are_outliers(source):
    return _with_outliers(source, source.noise(20), share=0.2, noise=0.2)


@family
def one_vast_outlier(source):
    return _with_outliers(source, source.noise(1e12), share=10 / np.prod(source.shape), noise=0.2)


@family
def heavy_tailed_noise(source):
    return source.signal() + 0.5 * source.rng.standard_t(2.5, source.shape)


@family
def skewed_noise(source):
    return 0.5 * source.signal() + source.rng.exponential(1, source.shape)


@family
def log_normal(source):
    return np.exp(0.7 * source.signal() + source.biases(0.5) + source.noise(0.4))


@family
def positive_factors(source):
    left, right = (source.rng.lognormal(0, 1, (size, 3)) for size in source.shape)
    return left @ right.T


@family
def counts(source):
    return source.rng.poisson(np.exp(1 + 0.6 * source.signal() + source.biases(0.6)))


@family
def mostly_zeros(source):
    return np.expm1(np.maximum(0.6 * (source.signal() + source.biases(0.5) + source.noise(0.7) - 0.8), 0))


@family
def sparse_factors(source):
    left, right = (source.rng.normal(size=(size, 3)) * (source.rng.random((size, 3)) < 0.35) for size in source.shape)
    return left @ right.T + source.noise(0.01)


@family
def slider(source):
    return np.clip(np.round(55 + 30 * source.signal() + source.biases(10) + source.noise(10)), 0, 100)


@family
def saturation(source):
    return np.tanh(2 * (source.signal() + source.noise(0.2)))


@family
def no_signal(source):
    return source.noise()


@family
def no_signal_and_skew(source):
    return np.exp(source.noise(1.5))


@family
def no_signal_in_stars(source):
    return source.rng.integers(1, 6, source.shape)


@family
def biases_alone(source):
    return source.biases() + source.noise()


@family
def clusters_of_rows(source):
    centres = source.rng.normal(size=(6, source.shape[1]))
    return centres[source.rng.choice(6, source.shape[0], p=[0.6, 0.2, 0.1, 0.05, 0.03, 0.02])] + source.noise(0.5)


@family
def uneven_counts(source):
    return Matrix(source.stars(), chances=np.minimum(0.03 * np.exp(source.biases(1.5)), 0.9))


@family
def zipf_weights(source):
    return Matrix(source.stars(), weights=np.minimum(source.rng.zipf(1.8, source.shape), 300))


@family
def a_few_vast_weights(source):
    return Matrix(source.stars(), weights=np.where(source.some(6 / np.prod(source.shape)), 1e5, 1))


@family
def weights_that_are_precisions(source):
    signal, deviations = source.signal(), np.exp(source.noise(1.5))
    return Matrix(signal + deviations * source.noise(), signal, deviations**-2)


@family
def junk_with_small_weights(source):
    stars, is_junk = source.stars(), source.some(0.6)
    return Matrix(np.where(is_junk, source.rng.integers(1, 6, source.shape), stars), stars, np.where(is_junk, 1e-3, 1))
