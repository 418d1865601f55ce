"""What the variational solver does in which iteration. Each part waits until the factors are ready for it."""

from typing import NamedTuple

from qmc_dask.kernels.vectors import Array

LINK_FROM = 2  # Before it, the residuals are those of the random start.
PRIORS_FROM = 3  # Priors that are learned from the random start switch lanes off which the data would have used.
HELD_OPEN_UNTIL = 20  # A lane that is switched off stays off, so each is first given time to find a signal.
SCALES_FROM = 7
SCALES_UNTIL = 12  # Left to run, the scales reward whichever rows the factors have overfitted.
FEATURES_FROM = 9  # They cost three rounds, which a fit with a small max_iter is spared unless the user gave some.
WARM_START_AGE = FEATURES_FROM - 2  # So a warm start has one iteration to fit its priors, before the features come.
WINDOW = 6  # Iterations over which the loss must have settled.
RISE = 10  # A leave-one-out loss may end by creeping up. At this multiple of the tolerance, it is still swinging.

# While the factors grow every step falls short. Longer ones, and some momentum, can save half the iterations.
GROWING = range(2, 6)
OVER_RELAXATION = 1.35
MOMENTUM = 0.2

# After a pilot, the columns, the priors and the link are nearly right, and the rows start afresh with their scales.
PILOTED_AGE = SCALES_FROM - 1
PILOT_ITERATIONS, PILOT_TOL = 30, 5e-3  # At most; and the change of its loss at which it ends.
CATCHING_UP = range(SCALES_FROM, SCALES_UNTIL + 1)
PILOTED_OVER_RELAXATION = 1.2
PILOTED_TOL = 20  # Times the tolerance: the fall that may be forgone. The last step of the columns makes up half of it.

# The noise shrinks by degrees, or spare lanes would settle on the largest rows for good.
SLOW_ANNEALING, FAST_ANNEALING = 1.1, 1.3  # The most by which the inverse noise grows in an iteration.
FORMING, FORMED = 1.5, 100  # The inverse noise between which the factors take shape. Elsewhere, slowness is waste.
MOST_INVERSE_NOISE = 1e5  # Float32 cannot resolve less noise, and a fit of noiseless data would never stop.


class Phase(NamedTuple):
    over_relaxation: float  # A factor on every step.
    momentum: float  # The share of its last step that a column repeats.
    learns_link: bool
    learns_priors: bool
    holds_lanes: bool
    has_scales: bool
    learns_scales: bool
    has_features: bool
    may_stop: bool  # Whether every part has had its turn.


def phase_at(age: int, wants_scales: bool, features_from: float, holds_lanes: bool, is_piloted: bool) -> Phase:
    """`age` is the number of the iteration, counting those that a warm start is worth."""
    hurried, over_relaxation = (CATCHING_UP, PILOTED_OVER_RELAXATION) if is_piloted else (GROWING, OVER_RELAXATION)
    return Phase(
        over_relaxation=over_relaxation if age in hurried else 1.0,
        momentum=MOMENTUM if age in hurried else 0.0,
        learns_link=age >= LINK_FROM,
        learns_priors=age >= PRIORS_FROM,
        holds_lanes=holds_lanes and age <= HELD_OPEN_UNTIL,
        has_scales=wants_scales and age >= SCALES_FROM,
        learns_scales=wants_scales and SCALES_FROM <= age <= SCALES_UNTIL,
        has_features=age >= features_from,
        may_stop=is_piloted or age >= (HELD_OPEN_UNTIL if holds_lanes else FEATURES_FROM) + WINDOW,
    )


def pilot_has_ended(age: int, losses: Array) -> bool:
    return age >= PILOT_ITERATIONS or (age >= PILOTED_AGE and abs(losses[-1] - losses[-2]) < PILOT_TOL)


def annealed(inverse_noise: float, wanted: float) -> float:
    """The next inverse noise on the way to the one that is wanted."""
    limit = SLOW_ANNEALING if FORMING < inverse_noise < FORMED else FAST_ANNEALING
    return min(wanted, limit * inverse_noise, MOST_INVERSE_NOISE)
