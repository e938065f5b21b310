"""Ridge regression with an intercept."""

import numpy as np


def solve_ridge_regression(inputs: np.ndarray, targets: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Fit a linear map from `inputs` to `targets`.

    Args:
        inputs: [n, F] features.
        targets: [n, d] targets.
        penalty: The L2 penalty as a fraction of the features' mean sum of squares, which makes it scale-invariant.

    Returns:
        Weights [F, d] and an intercept [d].
    """
    input_mean = inputs.mean(0, np.float64)
    target_mean = targets.mean(0, np.float64)
    centered = inputs - input_mean
    gram = centered.T @ centered
    regularizer = (penalty * np.trace(gram) / len(gram) + 1e-9) * np.eye(len(gram))
    weights = np.linalg.solve(gram + regularizer, centered.T @ (targets - target_mean))
    return weights, target_mean - input_mean @ weights
