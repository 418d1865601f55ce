"""One trust-region step at a fixed rank and λ. This is the published method, with the offset as one more variable."""

import math

import numpy as np

from . import cost, grassmann, trust_region
from .cost import QuadraticModel
from .state import State

ROUNDING = 1e-14  # Relative, of the cost. Added to both sides of ρ, it keeps the radius from collapsing at the optimum.
NO_MOVEMENT = 1e-15  # Below it the gradient is rounding error, or zero.

# Bounds on the forcing term, by which conjugate gradients must shrink the residual.
LOOSEST, TIGHTEST = 0.1, 1e-4  # Float32 products give no more digits than the latter.
CLOSE = 0.05  # Below it, a better preconditioner is worth its cost.
MOSTLY_NOISE = 0.025  # The reducible share of the loss below which the rest counts as noise.


def trust_region_step(model: QuadraticModel, forcing: float) -> tuple[State, int]:
    """The next state, and the Hessian products that it took. It stays put if the cost does not follow the model."""
    state, scale = model.state, model.gradient_norm  # The model is solved for a gradient of unit length.
    if model.movement <= NO_MOVEMENT:
        return state, 0
    radius = min(state.radius, math.sqrt(model.total_curvature))  # At most, a change of 1 in every score.
    precondition = model.close_preconditioner() if forcing < CLOSE else model.precondition
    step = trust_region.truncated_cg(model.unit_gradient, model.hessian, precondition, radius / scale, forcing)
    basis, offset = grassmann.retract(state.basis, state.offset, scale * step.vector.astype(float))
    rows, totals = cost.evaluate(model.problem, state, basis, offset)

    # Residuals are rounded as numbers of size 1 are, which moves a small loss by a multiple of its root.
    rounding = ROUNDING * (abs(model.cost) + math.sqrt(state.loss)) + 1e-300
    rho = (model.cost - totals.cost + rounding) / (scale**2 * step.decrease + rounding)
    state = state._replace(radius=scale * trust_region.next_radius(radius / scale, step, rho))
    if rho > trust_region.ACCEPTED:
        state = state._replace(rows=rows, basis=basis, offset=offset, loss=totals.loss)
    return state, step.products


def forcing_term(model: QuadraticModel, tol: float) -> float:
    """How closely the model is worth solving."""
    for_quadratic_convergence = model.movement
    # Enough to land a fifth of the way into the tolerance, and so not just short of it.
    to_just_reach_tol = 0.2 * tol / max(model.movement, 1e-300)
    # If noise is most of the loss, Gauss–Newton converges linearly, however well it is solved.
    while_noise_remains = LOOSEST * (1 - model.reducible / MOSTLY_NOISE)
    return float(np.clip(max(for_quadratic_convergence, to_just_reach_tol, while_noise_remains), TIGHTEST, LOOSEST))
