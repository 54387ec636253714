"""Translating axes, and vectors with an element for each axis, between layouts such as NHWC and NCHW."""

from typing import Any

from ..emit import Builder, Tensor, dims, maths
from .registry import rule


@rule("DataFormatDimMap")
def dim_map(b: Builder, axes: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    rank = _rank(b, src_format, dst_format)
    positions = [dst_format.index(letter) for letter in src_format]

    def position(axis: Any) -> Any:
        # By C's remainder, an axis below -rank may stay negative, and then counts as the last.
        shifted = axis + rank
        return maths.pick(shifted - maths.truncating_divide(shifted, rank) * rank, positions)

    return b.map(position, axes)


@rule("DataFormatVecPermute")
def vec_permute(b: Builder, x: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    """`x` has an element or a pair for each axis, or for each spatial axis."""
    rank = _rank(b, src_format, dst_format)
    b.require_rank(x, 1, 2)
    spatial = "DHW"[5 - rank :]
    is_spatial = set(spatial) <= set(src_format) and dims.equal(x.shape[0], len(spatial))
    b.require(
        dims.any_of([is_spatial, dims.equal(x.shape[0], rank)]),
        f"the length must be {rank}, or {len(spatial)} if the formats contain {spatial}",
    )
    letters = spatial if b.choose(dims.select(is_spatial, 1, 0), range(2), "the length") else src_format
    x = b.with_shape(x, [len(letters), 2][: x.rank], "a matrix must have two columns")
    source = [letter for letter in src_format if letter in letters]
    order = [source.index(letter) for letter in dst_format if letter in letters]
    return b.compute(x.shape, x.dtype, lambda i, *rest: x[maths.pick(i, order), *rest])


def _rank(b: Builder, source: str, destination: str) -> int:
    b.require(len(source) in (4, 5), f"a format must have 4 or 5 letters, unlike {source!r}")
    is_permutation = sorted(set(source)) == sorted(source) == sorted(destination)
    b.require(is_permutation, f"{destination!r} must be a permutation of the distinct letters of {source!r}")
    return len(source)
