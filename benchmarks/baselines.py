"""Dense methods for the paper's small matrices, in plain NumPy: an oracle sampler, and the trace norm."""

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri


def oracle(generated, likelihood, draws=500, seed=0):
    """The posterior mean from a Gibbs sampler that is told the true rank and variance."""
    frame, (left, right), rng = generated.data.to_frame(), generated.truth, np.random.default_rng(seed)
    i, j, levels, sigma = (
        frame["row"].to_numpy(),
        frame["column"].to_numpy(),
        frame["value"].to_numpy(),
        likelihood.sigma,
    )
    edges, rank = np.array([-np.inf, *likelihood.thresholds, np.inf]), left.shape[1]
    variance = np.sqrt(np.mean((left @ right.T) ** 2) / rank)
    mask, noisy, total = np.zeros((3, len(left), len(right)))
    mask[i, j] = 1

    def draw(others, mask, noisy):
        outer = (others[:, :, None] * others[:, None, :]).reshape(len(others), -1)
        precision = (mask @ outer).reshape(-1, rank, rank) / sigma**2 + np.eye(rank) / variance
        jitter = np.linalg.cholesky(precision) @ rng.standard_normal((len(mask), rank, 1))
        return np.linalg.solve(precision, (noisy @ others / sigma**2)[:, :, None] + jitter)[:, :, 0]

    u, v = (np.sqrt(variance) * rng.standard_normal(side.shape) for side in (left, right))
    for sweep in range(draws + draws // 4):
        matrix = u @ v.T
        total += matrix * (sweep >= draws // 4)
        scores = matrix[i, j]
        low, high = ndtr((edges[levels - 1] - scores) / sigma), ndtr((edges[levels] - scores) / sigma)
        noisy[i, j] = scores + sigma * ndtri(np.clip(rng.uniform(low, high), 1e-15, 1 - 1e-15))
        u = draw(v, mask, noisy)
        v = draw(u, mask.T, noisy.T)
    return total / draws


def trace_norm(generated, likelihood, rank, alpha=1.0, iterations=40):
    """Davenport, Plan, van den Berg and Wootters: the one-bit maximum likelihood with ‖X‖_* ≤ α √(rank m n).

    It is solved by projected gradient with Barzilai–Borwein steps, and then cut to the known rank.
    """
    frame, shape = generated.data.to_frame(), generated.data.shape
    at, signs = (
        (frame["row"].to_numpy(), frame["column"].to_numpy()),
        (2 * frame["value"].to_numpy() - 3) / likelihood.sigma,
    )
    radius = alpha * np.sqrt(rank * shape[0] * shape[1])

    def evaluate(matrix):
        z, gradient = signs * matrix[at], np.zeros(shape)
        gradient[at] = -signs * np.exp(-0.5 * z * z - log_ndtr(z)) / np.sqrt(2 * np.pi)
        return -log_ndtr(z).sum(), gradient

    def project(matrix):
        u, values, vt = np.linalg.svd(matrix, full_matrices=False)
        cut = max(0, ((values.cumsum() - radius) / np.arange(1, len(values) + 1)).max())
        return u * np.maximum(values - cut, 0) @ vt

    matrix, length = np.zeros(shape), likelihood.sigma**2
    loss, gradient = evaluate(matrix)
    for _ in range(iterations):
        step = project(matrix - length * gradient) - matrix
        while (trial := evaluate(matrix + step))[0] > loss + 1e-4 * np.vdot(gradient, step) and abs(step).max() > 1e-9:
            step /= 2
        length = min(np.vdot(step, step) / max(np.vdot(step, trial[1] - gradient), 1e-30), 1e3)
        matrix, (loss, gradient) = matrix + step, trial
    u, values, vt = np.linalg.svd(matrix)
    return u[:, :rank] * values[:rank] @ vt[:rank]
