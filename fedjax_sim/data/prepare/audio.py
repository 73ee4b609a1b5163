"""Chooses the rate and the length of a pool's recordings, and computes their features."""

from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.log_mel import FRAMES_PER_SECOND, LogMel, frame_count
from fedjax_sim.data.pool import Pool

_HIGHEST_RATE, _LONGEST_SECONDS, _BANDS = 16_000, 10, 40  # of the defaults


def fit(pool: Pool, config: DataConfig) -> Pool:
    """The pool with features in place of its recordings.

    The default rate is the lowest of the files. At a higher one, the empty bands of some files
    would tell a model how they were saved.
    """
    recordings, rate = pool.fields["x"], config.sample_rate
    frames = max(1, round(FRAMES_PER_SECOND * config.clip_seconds)) if config.clip_seconds else None
    if rate is None or frames is None:
        rates, lengths = zip(*((one.rate, frame_count(one)) for one in recordings), strict=True)
        rate = rate or min(*rates, _HIGHEST_RATE)
        frames = frames or min(max(lengths), FRAMES_PER_SECOND * _LONGEST_SECONDS)
    log_mel = LogMel(rate, frames, config.mel_bands or _BANDS)
    x, notes = log_mel.apply(recordings)
    summary = (
        f"Each example is {frames / FRAMES_PER_SECOND:g} s at {rate:,} Hz, as {frames:,} frames of "
        f"{log_mel.bands} mel bands."
    )
    return pool.with_fields(x=x).with_preprocessing(log_mel=log_mel).with_notes(summary, *notes)
