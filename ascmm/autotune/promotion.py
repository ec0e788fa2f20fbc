"""Which of several timed configs is served. Noise must not decide it."""

from collections.abc import Mapping, Sequence

import numpy as np

from ascmm.records import Config, Measurement

FINAL_SAMPLES = 40
MARGIN = 0.02
SIGNIFICANCE = 0.01
TRIM = 0.1  # the part of the samples at each end that may be outliers


def is_faster(new: Measurement, old: Measurement) -> bool:
    """By the margin and by Yuen's trimmed t-test, on pairs of samples, in which drift cancels.

    A back end without noise gives one sample, and then any lead counts.
    """
    pairs = min(len(new.samples_us), len(old.samples_us))
    if pairs < 2:
        return latency_us(new) < latency_us(old)
    from scipy.special import stdtr  # slow to import, and only a device needs it

    gains = np.sort(np.log(np.divide(old.samples_us[:pairs], new.samples_us[:pairs])))
    cut = int(pairs * TRIM)
    kept = gains[cut : pairs - cut]
    error = np.clip(gains, kept[0], kept[-1]).std(ddof=1) * np.sqrt(pairs) / len(kept)
    gain = kept.mean()
    return gain > np.log1p(MARGIN) and stdtr(len(kept) - 1, -gain / max(error, 1e-12)) < SIGNIFICANCE


def pick_winner(timings: Mapping[Config, Measurement], baselines: Sequence[Config]) -> Config:
    """The first baseline, unless a later one, or then another config, proves faster."""
    by_speed = sorted(timings, key=lambda config: latency_us(timings[config]))
    best, *others = dict.fromkeys([*(each for each in baselines if each in timings), *by_speed])
    for other in others:
        if is_faster(timings[other], timings[best]):
            best = other
    return best


def is_tied(winner: Config, timings: Mapping[Config, Measurement]) -> bool:
    return not all(is_faster(timings[winner], timings[rival]) for rival in timings if rival != winner)


def latency_us(measurement: Measurement) -> float:
    """For ranking: a failure comes last."""
    return np.inf if measurement.latency_us is None else measurement.latency_us


def spread_us(samples_us: Sequence[float]) -> float:
    """The interquartile range."""
    return float(np.ptp(np.percentile(samples_us, [25, 75]))) if len(samples_us) else 0.0
