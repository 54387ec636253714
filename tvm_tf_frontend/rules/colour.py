"""Colour spaces, and adjustments of contrast, hue and saturation."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from ..emit import Builder, Tensor, kernel, maths
from .registry import rule


@rule("RGBToHSV")
def rgb_to_hsv(b: Builder, images: Tensor) -> Tensor:
    def convert(*rgb: Any) -> Sequence[Any]:
        hue, value, chroma = _decompose(*rgb)
        return hue, _saturation(value, chroma), value

    return _map_pixels(b, convert, images)


@rule("HSVToRGB")
def hsv_to_rgb(b: Builder, images: Tensor) -> Tensor:
    return _map_pixels(b, lambda hue, saturation, value: _compose(hue, value, saturation * value), images)


@rule("AdjustHue")
def adjust_hue(b: Builder, images: Tensor, delta: Tensor) -> Tensor:
    _require_adjustable(b, images, delta)

    def turn(*rgb: Any) -> Sequence[Any]:
        hue, value, chroma = _decompose(*rgb)
        turned = hue + delta[()]
        return _compose(turned - maths.floor(turned), value, chroma)

    return _map_pixels(b, turn, images)


@rule("AdjustSaturation")
def adjust_saturation(b: Builder, images: Tensor, scale: Tensor) -> Tensor:
    _require_adjustable(b, images, scale)

    def saturate(*rgb: Any) -> Sequence[Any]:
        hue, value, chroma = _decompose(*rgb)
        return _compose(hue, value, maths.clamp(_saturation(value, chroma) * scale[()], 0, 1) * value)

    return _map_pixels(b, saturate, images)


@rule("AdjustContrastv2")
def adjust_contrast(b: Builder, images: Tensor, factor: Tensor) -> Tensor:
    _require_adjustable(b, images, factor)
    mean = b.reduce("mean", b.widen(images), [-3, -2], keep_dims=True)
    return b.map(lambda value, centre, by: (value - centre) * by + centre, images, mean, factor)


def _require_adjustable(b: Builder, images: Tensor, amount: Tensor) -> None:
    b.require(images.rank >= 3, "the images must have at least three axes")
    b.require_rank(amount, 0, what="the adjustment")


def _map_pixels(b: Builder, function: Callable[..., Sequence[Any]], images: Tensor) -> Tensor:
    b.require(images.rank >= 1, "the images must have an axis of channels")
    images = b.with_shape(images, [*images.shape[:-1], 3], "the images must have three channels")
    with b.kernel(b.node_op, images.shape[:-1]) as k:
        out = k.output(images.shape, images.dtype)
        for channel, value in enumerate(function(*(images[(*k.index, c)] for c in range(3)))):
            out[(*k.index, channel)] = value
    return out.tensor


def _decompose(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any]:
    """The hue in [0, 1), the greatest channel, and its lead over the least."""
    value = kernel.kept(reduce(maths.maximum, (red, green, blue)))
    chroma = kernel.kept(value - reduce(maths.minimum, (red, green, blue)))
    sixths = maths.where(
        red == value,
        (green - blue) / chroma,
        maths.where(green == value, (blue - red) / chroma + 2, (red - green) / chroma + 4),
    )
    hue = kernel.kept(maths.where(chroma > 0, sixths / 6, 0))
    return maths.where(hue < 0, hue + 1, hue), value, chroma


def _saturation(value: Any, chroma: Any) -> Any:
    return maths.where(value > 0, chroma / value, 0)


def _compose(hue: Any, value: Any, chroma: Any) -> list[Any]:
    hue, chroma = kernel.kept(hue), kernel.kept(chroma)
    red, green, blue = (maths.absolute(6 * hue - sixth) for sixth in (3, 2, 4))
    return [value - chroma * (1 - maths.clamp(share, 0, 1)) for share in (red - 1, 2 - green, 2 - blue)]
