"""The baseline that any completion should beat: the mean, plus a bias for each row and each column."""

import numpy as np


def bias_rmse(train, test):
    """Its held-out RMSE, for frames of row, column and value. Biases are shrunk by empirical Bayes."""
    mean, sides = train["value"].mean(), ("row", "column")
    residuals, predictions = train["value"].to_numpy() - mean, np.full(len(test), mean)
    coded = [train[side].factorize() for side in sides]
    biases, shrinkage = [np.zeros(len(names)) for _, names in coded], [5.0, 5.0]
    for _ in range(15):
        for k, (codes, _) in enumerate(coded):
            counts, residuals = np.bincount(codes), residuals + biases[k][codes]
            biases[k] = np.bincount(codes, residuals) / (counts + shrinkage[k])
            residuals = residuals - biases[k][codes]
            shrinkage[k] = residuals.var() * (counts / (counts + shrinkage[k])).sum() / (biases[k] @ biases[k] + 1e-12)
    for side, (_, names), bias in zip(sides, coded, biases, strict=True):
        predictions += np.append(bias, 0)[names.get_indexer(test[side])]
    return float(np.sqrt(np.mean((predictions.clip(train["value"].min(), train["value"].max()) - test["value"]) ** 2)))
