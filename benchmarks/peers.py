"""The peers at their best. This file runs in their own environment (see `make peers`), not in ours.

It reads one request per line, ``{"peer": …, "data": "arrays.npz", "options": {…}}``, and answers each
with the seconds taken and the held-out error. Loading and evaluation are not timed.
"""

import contextlib
import functools
import json
import os
import sys
import time

import numpy as np
import scipy.sparse as sp

THREADS = 2


@functools.lru_cache(1)
def load(path):
    return dict(np.load(path))


def rmse(data, predicted):
    values = data["test_values"]
    predicted = np.where(np.isnan(predicted), data["mean"], predicted).clip(values.min(), values.max())
    return float(np.sqrt(np.mean((predicted - values) ** 2)))


def libmf(data, rank, epochs, l2, eta=0.1):
    import ctypes

    from libmf import mf

    options = {"lambda_p1": 0, "lambda_q1": 0, "lambda_p2": l2, "lambda_q2": l2, "eta": eta}
    model = mf.MF(k=rank, nr_threads=THREADS, nr_iters=epochs, quiet=True, copy_data=False, **options)
    # Its wrapper would copy the triples once more, which is no fault of the solver's.
    triples, fit = data["triples"], mf.mf.fit_interface
    fit.restype, fit.argtypes = ctypes.POINTER(mf.MFModel), (ctypes.c_int, mf.c_float_p, mf.options_ptr)
    start = time.perf_counter()
    model.model = fit(len(triples), triples.ctypes.data_as(mf.c_float_p), model._options).contents
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "rmse": rmse(data, model.predict(np.asfortranarray(data["test_pairs"])))}


def cmfrec(data, rank, epochs, l2, implicit):
    from cmfrec import CMF

    rows, columns, values = data["triples"].T
    matrix = sp.coo_matrix((values, (rows.astype(np.int32), columns.astype(np.int32))), shape=data["shape"])
    model = CMF(k=rank, niter=epochs, lambda_=l2, scale_lam=True, add_implicit_features=implicit > 0)
    model.set_params(w_implicit=implicit or 1)
    model.set_params(
        nthreads=THREADS, use_float=True, finalize_chol=False, precompute_for_predictions=False, verbose=False
    )
    start = time.perf_counter()
    model.fit(matrix)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "rmse": rmse(data, model.predict(*data["test_pairs"].T))}


def cmfrec_with_features(data, rank, l2, weight):
    """Columns past the matrix's width have only their features."""
    from cmfrec import CMF

    rows, columns, values = data["triples"].T
    matrix = sp.coo_matrix((values, (rows.astype(np.int32), columns.astype(np.int32))), shape=data["shape"])
    model = CMF(k=rank, lambda_=l2, w_item=weight, niter=15, nthreads=THREADS, use_float=True, verbose=False)
    model.fit(matrix, I=data["features"])
    return {"rmse": rmse(data, model.predict(*data["test_pairs"].T))}


def implicit_als(data, rank, l2, alpha):
    """Each wanted row's top 10."""
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    matrix = sp.csr_matrix((np.ones(len(data["pairs"]), np.float32), data["pairs"].T), shape=data["shape"])
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(rank, l2, alpha, num_threads=THREADS, random_state=0)
        start = time.perf_counter()
        model.fit(matrix, show_progress=False)
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "lists": model.recommend(data["rows"], matrix[data["rows"]])[0].tolist()}


def myfm(data, rank, epochs, implicit=True, target=0.0):
    """Also gives the curve of error against time, for averages that discard the first 5, 10, … draws."""
    import myfm

    (rows, columns, values), levels = data["triples"].T, np.unique(data["triples"][:, 2])
    pairs = np.column_stack([rows, columns]).astype(np.int64)
    mask = sp.csr_matrix((np.ones(len(pairs)), pairs.T), shape=data["shape"])
    features, shapes = [], []
    for side in (mask, mask.T.tocsr()):
        seen = sp.diags(1 / np.sqrt(np.maximum(side.getnnz(axis=1), 1))) @ side
        parts = [sp.identity(side.shape[0]), seen][: 1 + implicit]
        features.append(sp.hstack(parts).tocsr())
        shapes += [part.shape[1] for part in parts]

    def blocks(pairs):
        return [myfm.RelationBlock(index, side) for index, side in zip(pairs.T, features, strict=True)]

    test, codes = blocks(data["test_pairs"]), np.searchsorted(levels, data["test_values"])
    nothing, sums, curve, paused = sp.csr_matrix((len(codes), 0)), {}, [], 0.0

    def callback(iteration, fm, hyper, history):
        nonlocal paused
        now = time.perf_counter()
        chances = fm.oprobit_predict_proba(nothing, test, 0)
        if iteration in (0, 5, 10, 20, 40):
            sums[iteration] = 0
        for first in sums:
            sums[first] = sums[first] + chances
        averages = [total / (iteration + 1 - first) for first, total in sums.items()]
        best = min(averages, key=lambda average: rmse(data, average @ levels))
        loss = float(-np.log(best[np.arange(len(codes)), codes] + 1e-300).mean())
        curve.append({"seconds": now - start - paused, "rmse": rmse(data, best @ levels), "log_loss": loss})
        paused += time.perf_counter() - now
        return curve[-1]["rmse"] <= target, None

    start = time.perf_counter()
    myfm.MyFMOrderedProbit(rank=rank).fit(
        None,
        np.searchsorted(levels, values),
        blocks(pairs),
        n_iter=epochs,
        n_kept_samples=epochs,
        group_shapes=shapes,
        callback=callback,
    )
    return curve[-1] | {"curve": curve}


@functools.cache
def spark_session():
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "ui.enabled": "false",
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "driver.memory": "8g",
    }
    settings |= {"sql.execution.arrow.pyspark.enabled": "true", "sql.shuffle.partitions": str(THREADS)}
    builder = SparkSession.builder.master(f"local[{THREADS}]")
    return builder.config(map={f"spark.{name}": value for name, value in settings.items()}).getOrCreate()


def spark(data, rank, epochs, l2):
    import pandas as pd
    from pyspark.ml.recommendation import ALS

    if "frame" not in data:
        table = pd.DataFrame(data["triples"], columns=["user", "item", "rating"]).astype(
            {"user": "int32", "item": "int32"}
        )
        data["frame"] = spark_session().createDataFrame(table).repartition(THREADS).cache()
        ALS(rank=rank, maxIter=1).fit(data["frame"].limit(100_000))  # Warms the cache and the JVM.
        data["frame"].count()
    start = time.perf_counter()
    model = ALS(rank=rank, maxIter=epochs, regParam=l2, numUserBlocks=THREADS, numItemBlocks=THREADS).fit(data["frame"])
    seconds = time.perf_counter() - start
    sides = []
    for found, size, index in zip(
        (model.userFactors, model.itemFactors), data["shape"], data["test_pairs"].T, strict=True
    ):
        table, factors = found.toPandas(), np.full((size, rank), np.nan, np.float32)
        factors[table["id"]] = np.stack(table["features"])
        sides.append(factors[index])
    return {"seconds": seconds, "rmse": rmse(data, np.einsum("ij,ij->i", *sides))}


def pymanopt(data, rank):
    """Pymanopt's preconditioned trust regions, given RTRMC's derivatives (λ = 0) on SciPy's sparse matrices."""
    import pymanopt
    from scipy.sparse.linalg import svds

    start = time.perf_counter()
    flip = data["shape"][0] < data["shape"][1]
    known = sp.csr_matrix((data["values"], (data["rows"], data["columns"])), shape=data["shape"])
    known = known.T.tocsr() if flip else known
    counts, columns, upper = np.diff(known.indptr), known.indices, np.triu_indices(rank)
    manifold, cache = pymanopt.manifolds.Grassmann(known.shape[1], rank), {}

    def sparse(entries):
        return sp.csr_matrix((entries, columns, known.indptr), shape=known.shape)

    def dots(a, b):
        return np.einsum("ij,ij->i", a, b)

    mask = sparse(np.ones(known.nnz))

    def at(v):
        """The rows' least squares, kept for the current point and the candidate."""
        if (key := v[:8].tobytes()) not in cache:
            grams = np.empty((known.shape[0], rank, rank))
            grams[:, upper[0], upper[1]] = grams[:, upper[1], upper[0]] = mask @ (v[:, upper[0]] * v[:, upper[1]])
            inverses = np.linalg.inv(grams + 1e-14 * np.eye(rank))
            w = np.einsum("ijk,ik->ij", inverses, known @ v)
            by_row, by_column = np.repeat(w, counts, axis=0), v.take(columns, axis=0)
            cache[key] = (
                w,
                inverses,
                by_row,
                by_column,
                sparse(dots(by_row, by_column) - known.data),
                np.linalg.inv(w.T @ w),
            )
        cache[key] = cache.pop(key)
        while len(cache) > 2:
            del cache[next(iter(cache))]
        return cache[key]

    @pymanopt.function.numpy(manifold)
    def cost(v):
        return 0.5 * at(v)[4].data @ at(v)[4].data

    @pymanopt.function.numpy(manifold)
    def gradient(v):
        return manifold.projection(v, at(v)[4].T @ at(v)[0])

    @pymanopt.function.numpy(manifold)
    def hessian(v, h):
        w, inverses, by_row, by_column, residual, _ = at(v)
        moved = dots(by_row, h.take(columns, axis=0))
        change = -np.einsum("ijk,ik->ij", inverses, residual @ h + sparse(moved) @ v)
        moved += dots(np.repeat(change, counts, axis=0), by_column)
        return manifold.projection(v, sparse(moved).T @ w + residual.T @ change)

    first = svds(known, rank, tol=1e-2, random_state=0)[2].T
    scale = np.linalg.norm(at(first)[0]) / np.sqrt(rank)
    problem = pymanopt.Problem(
        manifold,
        cost,
        riemannian_gradient=gradient,
        riemannian_hessian=hessian,
        preconditioner=lambda v, h: manifold.projection(v, h @ at(v)[5] * scale**2),
    )
    optimizer = pymanopt.optimizers.TrustRegions(
        verbosity=0, min_gradient_norm=1e-11 * (known.data @ known.data), max_time=120
    )
    v = optimizer.run(problem, initial_point=first, maxinner=500).point
    w, seconds = at(v)[0], time.perf_counter() - start
    (left, right), (true_left, true_right) = (v, w) if flip else (w, v), (data["left"], data["right"])
    difference = np.linalg.qr(np.hstack([left, -true_left]), "r") @ np.linalg.qr(np.hstack([right, true_right]), "r").T
    return {
        "seconds": seconds,
        "error": float(np.linalg.norm(difference) / np.linalg.norm(np.linalg.qr(true_left, "r") @ true_right.T)),
    }


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the peers print must not pass for an answer.
    for line in sys.stdin:
        request = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            answer = globals()[request["peer"]](load(request["data"]), **request["options"])
        print(json.dumps(answer), file=answers, flush=True)
