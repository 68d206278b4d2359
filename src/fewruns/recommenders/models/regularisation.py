"""Default ridge penalties, derived from the shape and density of the ratings matrix."""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray


def estimate_noise_norm(shape: tuple[int, int], cell_count: float) -> float:
    """Return the spectral norm of unit noise on `cell_count` random cells, which a penalty must exceed."""
    return float(np.sqrt(cell_count / shape[0]) + np.sqrt(cell_count / shape[1]))


def estimate_selection_noise(ratings: sp.csr_array[np.float32]) -> float:
    """Return the noise norm of the pattern of rated cells, which is smaller where a rating is probable."""
    user_counts, item_counts = np.diff(ratings.indptr), np.bincount(ratings.indices)
    probabilities = np.repeat(user_counts / ratings.nnz, user_counts) * item_counts[ratings.indices]
    mean_probability = float(np.minimum(probabilities, 1).mean())
    return estimate_noise_norm(ratings.shape, ratings.nnz) * max((1 - mean_probability) ** 2, 0.3)


def scale_penalty(base_penalty: float, frequencies: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return a penalty for each user or item that grows with its frequency, to limit popularity bias."""
    penalties: NDArray[np.floating] = base_penalty * (frequencies / frequencies.mean()) ** 0.4
    return penalties
