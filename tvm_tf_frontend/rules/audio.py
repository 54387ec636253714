"""Features of speech. They are computed in float64, as TensorFlow's are: a logarithm magnifies faint bins."""

from typing import Any

import numpy as np

from ..emit import Builder, Tensor, dims, maths
from .lib import fft
from .registry import rule

_LEAST_ENERGY = 1e-12


@rule("AudioSpectrogram")
def audio_spectrogram(
    b: Builder, samples: Tensor, *, window_size: int, stride: int, magnitude_squared: bool
) -> Tensor:
    b.require_rank(samples, 2, what="the audio")
    b.require(window_size > 1 and stride > 0, "window_size must be above 1, and stride above 0")
    count, channels = samples.shape
    frames = dims.maximum(count - window_size + stride, 0) // stride
    length = 1 << (window_size - 1).bit_length()
    hann = b.constant(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_size) / window_size))
    windowed = b.compute(
        [channels, frames, window_size],
        "float64",
        lambda c, frame, t: samples[frame * stride + t, c] * hann[t],
    )
    spectrum = fft.forward_real(b, b.pad(windowed, [(0, 0), (0, 0), (0, length - window_size)]))

    def magnitude(*i: Any) -> Any:
        z = spectrum[i]
        energy = (z.real * z.real + z.imag * z.imag).astype("float32")
        return energy if magnitude_squared else maths.sqrt(energy)

    return b.compute([*windowed.shape[:2], length // 2 + 1], "float32", magnitude)


@rule("Mfcc")
def mfcc(
    b: Builder,
    energies: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Tensor:
    b.require_rank(energies, 3, what="the spectrogram")
    b.require_rank(sample_rate, 0, what="the sample rate")
    low, high, channels = lower_frequency_limit, upper_frequency_limit, filterbank_channel_count
    b.require(0 <= low < high, "the frequency limits must be ascending, and not negative")
    b.require(0 < dct_coefficient_count <= channels, "the coefficients must number from 1 to the channels")
    bins, rate = energies.shape[2], b.integer(sample_rate)
    b.require(dims.all_of([bins >= 2, rate > 0]), "it needs at least two bins, and a positive sample rate")
    mel_low, mel_high = np.log1p(low / 700), np.log1p(high / 700)

    def bin_width() -> Any:
        return maths.scalar(rate, "float64") * 0.5 / (bins - 1)

    def last_bin() -> Any:
        return maths.floor(high / bin_width())

    def amplitude(*i: Any) -> Any:
        used = (i[2] >= maths.floor(1.5 + low / bin_width())) & (i[2] <= last_bin())
        return maths.where(used, maths.sqrt(energies[i].astype("float64")), 0)

    def triangle(frequency: Any, channel: Any) -> Any:
        mel = maths.log1p(frequency * bin_width() / 700)
        position = (mel - mel_low) * ((channels + 1) / (mel_high - mel_low))
        return maths.maximum(1 - maths.absolute(position - (channel + 1)), 0)

    def logarithm(total: Any) -> Any:
        # TensorFlow gives zeros when the filters reach beyond the spectrum.
        return maths.where(last_bin() < bins, maths.log(maths.maximum(total, _LEAST_ENERGY)), 0)

    filters = b.compute([bins, channels], "float64", triangle, name="mel_filters")
    bands = b.map(logarithm, b.matmul(b.compute(energies.shape, "float64", amplitude), filters))
    angles = np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count)) * np.pi / channels
    return b.cast(b.matmul(bands, b.constant(np.cos(angles) * np.sqrt(2 / channels))), "float32")
