"""The breathing phase of each view."""

import numpy as np
from scipy import signal

from protonverify.core.errors import InputError
from protonverify.core.grid import Array


def phases_from_trace(times_s: Array, trace: Array) -> Array:
    """Zero at each inhale peak and rising evenly to the next; the first and last breaths are continued."""
    peaks, _ = signal.find_peaks(trace, prominence=0.8 * trace.std())
    if len(peaks) < 3:
        raise InputError(
            f"The breathing signal shows {len(peaks)} breaths; a 4D reconstruction needs at least 3."
        )
    before, at, after = trace[peaks - 1], trace[peaks], trace[peaks + 1]
    curvature = np.minimum(before - 2 * at + after, -1e-12)
    peaks_s = np.interp(peaks + (before - after) / (2 * curvature), np.arange(len(times_s)), times_s)
    cycles = np.interp(times_s, peaks_s, np.arange(len(peaks)))
    cycles += (times_s - np.clip(times_s, peaks_s[0], peaks_s[-1])) / np.median(np.diff(peaks_s))
    return cycles % 1
