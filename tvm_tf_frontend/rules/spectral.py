"""Fourier transforms over the last axes."""

from collections.abc import Callable, Sequence
from typing import Any

from ..emit import Builder, Dim, Tensor, dims, maths
from ..errors import GraphError
from ..symbolic import dtypes
from .lib import fft
from .registry import rule


def _register(suffix: str, count: int) -> None:
    @rule(f"FFT{suffix}")
    def forward(b: Builder, z: Tensor) -> Tensor:
        return _along(b, fft.forward, z, _last_axes(z, count))

    @rule(f"IFFT{suffix}")
    def inverse(b: Builder, z: Tensor) -> Tensor:
        return _along(b, fft.inverse, z, _last_axes(z, count))

    @rule(f"RFFT{suffix}")
    def forward_real(b: Builder, x: Tensor, lengths: Tensor) -> Tensor:
        return _forward_real(b, x, _lengths(b, lengths, count))

    @rule(f"IRFFT{suffix}")
    def inverse_real(b: Builder, z: Tensor, lengths: Tensor) -> Tensor:
        return _inverse_real(b, z, _lengths(b, lengths, count))


for _count, _suffix in enumerate(("", "2D", "3D"), 1):
    _register(_suffix, _count)


def _forward_real(b: Builder, x: Tensor, lengths: Sequence[Dim]) -> Tensor:
    *outer, _ = _last_axes(x, len(lengths))
    return _along(b, fft.forward, fft.forward_real(b, _cropped(b, x, lengths)), outer)


def _inverse_real(b: Builder, z: Tensor, lengths: Sequence[Dim]) -> Tensor:
    *outer, _ = _last_axes(z, len(lengths))
    length = lengths[-1]
    half = _along(b, fft.inverse, _cropped(b, z, [*lengths[:-1], length // 2 + 1]), outer)

    def mirrored(*i: Any) -> Any:
        value = half[(*i[:-1], maths.minimum(i[-1], length - i[-1]))]
        return maths.where(2 * i[-1] > length, value.conjugate(), value)

    full = b.compute([*half.shape[:-1], length], z.dtype, mirrored)
    return b.cast(fft.inverse(b, full), dtypes.real(z.dtype))


def _along(b: Builder, transform: Callable[..., Tensor], z: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in reversed(axes):
        z = transform(b, z, axis)
    return z


def _last_axes(x: Tensor, count: int) -> range:
    if x.rank < count:
        raise GraphError(f"the operand must have at least {count} axes, but has shape {list(x.shape)}")
    return range(x.rank - count, x.rank)


def _lengths(b: Builder, lengths: Tensor, count: int) -> list[Dim]:
    vector = b.with_shape(lengths, [count], f"fft_length must have shape [{count}]")
    return [b.size(length) for length in b.ints(vector)]


def _cropped(b: Builder, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    """With these last sizes. TensorFlow lets an empty axis pass for one of any size."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    fits = (dims.any_of([have >= want, dims.equal(have, 0)]) for have, want in pairs)
    b.require(dims.all_of(fits), "an axis is too short for fft_length")
    shape = [*x.shape[: -len(sizes)], *sizes]
    if all(dims.proves(have >= want) for have, want in pairs):
        return b.slice(x, [0] * x.rank, shape)
    return b.compute(shape, x.dtype, lambda *i: x.get(i, 0), name="crop")
