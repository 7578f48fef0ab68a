"""How alike two sets of timings are: the area under both of their kernel density estimates.

This is SciPy's `gaussian_kde` with Scott's bandwidth, computed on bins. SciPy's own is too costly
for an engine: it takes a second to import, adds up each sample at each point of the grid, and wakes
BLAS threads that then spin on the engine's cores.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_GRID_POINTS = 512
# In log seconds. Samples are spread this far, which keeps the estimate defined when all are equal.
_JITTER = 0.01
# Keeps it defined even if that spreading makes unequal samples equal.
_MIN_DEVIATION = 1e-6
# A grid goes on past the samples for this many standard deviations.
_MARGIN = 3
_POINTS = np.arange(_GRID_POINTS, dtype=float)
_SQUARED_FREQUENCIES = (2 * np.pi * np.fft.rfftfreq(_GRID_POINTS)) ** 2


def kde_overlap(hits: Sequence[float], misses: Sequence[float]) -> float:
    """The area under both densities of log TTFT: 0 for disjoint samples, 1 for equal ones."""
    chosen = np.ones((1, len(hits) + len(misses)), bool)
    return float(kde_overlaps(hits, misses, chosen)[0])


def kde_overlaps(
    hits: Sequence[float], misses: Sequence[float], chosen: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """The overlap for each row of `chosen`, which picks at least two hits and then two misses.

    Each row has its own grids and bandwidths, so a sample that it leaves out has no effect on it.
    If any sample is not a finite number, every overlap is 0.
    """
    if not np.isfinite(ttfts := np.array([*hits, *misses])).all():
        return np.zeros(len(chosen))
    # The axes are: hits or misses, row, sample.
    is_hit = np.arange(chosen.shape[1]) < len(hits)
    member = np.stack([chosen & is_hit, chosen & ~is_hit])
    count = member.sum(-1, keepdims=True)
    jitter = _JITTER * (2 * (member.cumsum(-1) - 1) / (count - 1) - 1)
    logs = np.log(np.maximum(ttfts, 1e-6)) + jitter
    weights = member / count
    mean = (logs * weights).sum(-1, keepdims=True)
    deviation = np.sqrt(((logs - mean) ** 2 * weights).sum(-1, keepdims=True))
    deviation = np.maximum(deviation, _MIN_DEVIATION)
    bandwidth = deviation * np.sqrt(count / (count - 1)) * count**-0.2

    # Hits and misses get a grid each. On a common one, widely spread misses would make the bins
    # wider than a narrow peak of hits, and so raise the overlap.
    logs, margin = np.where(member, logs, mean), _MARGIN * deviation
    low = logs.min(-1, keepdims=True) - margin
    step = (logs.max(-1, keepdims=True) + margin - low) / (_GRID_POINTS - 1)
    # A Gaussian's Fourier transform is a Gaussian, so smoothing takes one multiplication.
    kernel = np.exp(-0.5 * (bandwidth / step) ** 2 * _SQUARED_FREQUENCIES)
    masses = np.fft.irfft(np.fft.rfft(_binned((logs - low) / step, weights)) * kernel)
    grids, densities = low + step * _POINTS, masses / step
    areas = [_area_under_both(grids[:, row], densities[:, row]) for row in range(len(chosen))]
    return np.array(areas).clip(0, 1)


def _area_under_both(grids: NDArray[np.float64], densities: NDArray[np.float64]) -> float:
    """Adds up over the finer of the two grids. Outside its grid, a density is 0."""
    steps = grids[:, 1] - grids[:, 0]
    fine = int(steps.argmin())
    other = np.interp(grids[fine], grids[1 - fine], densities[1 - fine], left=0, right=0)
    return float(np.minimum(densities[fine], other).sum() * steps[fine])


def _binned(positions: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Divides each weight between the two grid points around its position."""
    kinds, rows, _ = positions.shape
    size, below = kinds * rows * _GRID_POINTS, positions.astype(int)
    index = (below + np.arange(0, size, _GRID_POINTS).reshape(kinds, rows, 1)).ravel()
    upper = (weights * (positions - below)).ravel()
    bins = np.bincount(index, weights.ravel() - upper, size) + np.bincount(index + 1, upper, size)
    return np.asarray(bins, float).reshape(kinds, rows, _GRID_POINTS)
