import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import case, fixed, floats, raw, seed, table

seed(__name__)


def signal(*shape, dtype="complex64"):
    """Scaled so that the spectrum's values are near 1."""
    return floats(*shape, dtype=dtype) / max(shape[-1], 1) ** 0.5


def stft(x):
    return tf.signal.stft(x, frame_length=50, frame_step=20, fft_length=64)


CASES = [
    # Two stages, and a prime too large for a stage.
    *(raw("FFT", input=signal(2, n), label=str(n)) for n in (400, 131)),
    raw("FFT", input=signal(11, 4 * 2 * 3 * 31), label="mixed-radices"),
    raw("IFFT2D", input=signal(5, 2)),
    raw("RFFT", input=floats(2, 9), fft_length=fixed([8]), label="fed"),
    *(raw("RFFT", input=floats(2, 410) / 20, fft_length=[n], label=f"paired-{n}") for n in (400, 262)),
    raw("AudioSpectrogram", input=floats(500, 2), window_size=200, stride=70, label="paired"),
    raw("RFFT", input=floats(0, 300), fft_length=[256], label="paired-empty"),
    case("RFFT", lambda x: tf.signal.stft(x, 400, 160, 512), floats(2, 1000) / 20, label="speech"),
    raw("RFFT", input=floats(3), fft_length=fixed([4]), raises=True),
    raw("IRFFT", input=signal(2, 6), fft_length=[8]),
    raw("IRFFT", input=signal(2), fft_length=fixed([4]), raises=True),
    raw("AudioSpectrogram", input=floats(100, 2), window_size=20, stride=7),
    raw("Mfcc", spectrogram=floats(2, 3, 257, low=0), sample_rate=np.int32(16000)),
    raw("Mfcc", spectrogram=floats(1, 2, 17, low=0), sample_rate=np.int32(0), raises=True),
]

SWEEP = [
    raw("FFT", input=signal(2, 0), label="empty"),
    raw("IFFT", input=signal(35, dtype="complex128")),
    raw("FFT2D", input=signal(2, 3, 4)),
    raw("FFT3D", input=signal(2, 3, 4)),
    raw("IFFT3D", input=signal(2, 2, 1, 3)),
    raw("RFFT", input=floats(2, 9), fft_length=[7]),
    raw("RFFT", input=floats(0, 9), fft_length=[8], label="empty"),
    raw("RFFT", input=floats(0, 256), fft_length=[256], label="paired-empty"),
    raw("RFFT2D", input=floats(3, 130, dtype="float64"), fft_length=[3, 130], Tcomplex="complex128"),
    case("RFFT", stft, floats(2, 130) / 8, label="stft"),
    raw("RFFT2D", input=floats(5, 6, dtype="float64"), fft_length=[4, 6], Tcomplex="complex128"),
    raw("RFFT3D", input=floats(2, 3, 4), fft_length=[2, 3, 3]),
    raw("IRFFT", input=signal(2, 4), fft_length=fixed([7]), label="fed"),
    raw("IRFFT2D", input=signal(4, 3), fft_length=[3, 4]),
    raw("IRFFT3D", input=signal(2, 3, 3, dtype="complex128"), fft_length=[2, 3, 5], Treal="float64"),
    raw("AudioSpectrogram", input=floats(300, 1), window_size=128, stride=150, magnitude_squared=True),
    raw("AudioSpectrogram", input=floats(5, 1), window_size=8, stride=2, label="short"),
    raw(
        "Mfcc",
        spectrogram=floats(1, 2, 17, low=0),
        sample_rate=8000,
        lower_frequency_limit=300,
        upper_frequency_limit=3500,
        filterbank_channel_count=20,
        dct_coefficient_count=20,
    ),
    raw("Mfcc", spectrogram=floats(1, 2, 17, low=0), sample_rate=np.int32(4000), label="beyond-nyquist"),
    *(
        raw("FFT", input=signal(n), label=str(n))
        for n in (*range(1, 10), 127, 254, 1009, 2048, 2**16, 100_003)
    ),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


def test_a_transform_that_would_abort_tensorflow_is_not_folded():
    with tf.Graph().as_default() as graph:
        tf.raw_ops.RFFT(input=[1.0, 2.0], fft_length=[0])
    assert ttf.compile(graph)().shape == (0,)
