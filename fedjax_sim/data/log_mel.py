"""Log-mel features: the level of each band of frequencies in each 10 ms of a recording."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedjax_sim.data.files import check_size
from fedjax_sim.data.wav import Recordings, Sound

FRAMES_PER_SECOND = 100
_WINDOW_SECONDS = 0.025
_RANGE_DB = 60
# Coarser than rounding errors, so that the data's fingerprint is the same on another machine.
_LEVELS = 1024
_BLOCK = 1024  # frames that are transformed at once


@dataclass(frozen=True)
class LogMel:
    """Turns a recording into [frames, bands]: 1 at its loudest, and 0 from 60 dB below that.

    Attributes:
        sample_rate: The rate to which a recording is resampled. The bands reach half of it.
        frames: The length of an example. A shorter recording is followed by silence, and a longer
            one keeps its loudest stretch.
        bands: The number of triangular filters, evenly spaced on HTK's mel scale.
    """

    sample_rate: int
    frames: int
    bands: int

    def apply(self, recordings: Recordings) -> tuple[np.ndarray, list[str]]:
        """The features, float32 [recordings, frames, bands], and notes on what they lack."""
        check_size("The array of features", 4 * len(recordings) * self.frames * self.bands)
        x = np.zeros((len(recordings), self.frames, self.bands), np.float32)
        long, narrow, silent = list[int](), list[int](), list[int]()
        for row, sound in enumerate(recordings):
            power = self.power(sound)
            long += [row] * (len(power) > self.frames)
            narrow += [row] * (sound.rate < self.sample_rate)
            if np.ptp(sound.samples) and (power := _loudest(power, self.frames)).any():
                x[row, : len(power)] = _levels(power)
            else:
                silent.append(row)
        seconds = self.frames / FRAMES_PER_SECOND
        remarks = {
            f"are longer than --clip_seconds={seconds:g}, and keep their loudest part": long,
            f"have a rate below {self.sample_rate:,} Hz, and so lack the highest bands": narrow,
            "are silent": silent,
        }
        return x, [
            f"{len(rows):,} of {len(x):,} recordings {what}, such as {recordings.names[rows[0]]}."
            for what, rows in remarks.items()
            if rows
        ]

    def power(self, sound: Sound) -> np.ndarray:
        """The power in each band, in a Hann window around the start of each 10 ms."""
        samples, rate = sound.samples - sound.samples.mean(), self.sample_rate
        if sound.rate != rate:
            from scipy.signal import resample_poly  # slow to import

            samples = resample_poly(samples, rate, sound.rate)
        width = len(self._window)
        windows = sliding_window_view(np.pad(samples, (width // 2, width)), width)
        starts = np.arange(frame_count(sound)) * rate // FRAMES_PER_SECOND
        spectra = (
            np.fft.rfft(windows[starts[first : first + _BLOCK]] * self._window, self._fft_size)
            for first in range(0, len(starts), _BLOCK)
        )
        return np.concatenate([(one.real**2 + one.imag**2) @ self._filters for one in spectra])

    @cached_property
    def _window(self) -> np.ndarray:
        return np.hanning(round(_WINDOW_SECONDS * self.sample_rate) + 1)[:-1]

    @property
    def _fft_size(self) -> int:
        """At least twice the window, so that no filter falls between two frequencies."""
        return 1 << (2 * len(self._window) - 1).bit_length()

    @cached_property
    def _filters(self) -> np.ndarray:
        """The weight of each frequency in each band, [frequencies, bands]."""
        # A frequency f is 2595 log10(1 + f / 700) mel.
        edges = np.geomspace(700, 700 + self.sample_rate / 2, self.bands + 2) - 700
        hertz = np.fft.rfftfreq(self._fft_size, 1 / self.sample_rate)
        triangles = (
            np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(self.bands)
        )
        return np.stack(list(triangles), axis=1)


def frame_count(sound: Sound) -> int:
    """The number of frames in a whole recording."""
    return -(-len(sound.samples) * FRAMES_PER_SECOND // sound.rate)


def _loudest(power: np.ndarray, frames: int) -> np.ndarray:
    """The stretch of so many frames that has the most energy near its middle.

    With equal weights, a short word would end up at the very edge as often as not.
    """
    if len(power) <= frames:
        return power
    weights = np.sqrt(np.hanning(frames + 2)[1:-1])
    start = np.correlate(power.sum(axis=1), weights).argmax()
    return power[start : start + frames]


def _levels(power: np.ndarray) -> np.ndarray:
    decibels = 10 * np.log10(np.maximum(power / power.max(), 10 ** (-_RANGE_DB / 10)))
    return np.rint((1 + decibels / _RANGE_DB) * _LEVELS) / _LEVELS
