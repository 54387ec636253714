"""Prints docs/ops.md."""

from ..rules import limits, supported_ops

_HEADER = """\
# Supported ops

Written by `python -m tvm_tf_frontend.cli.ops_page`; `tvm-tf ops` prints the same list.

These {count} ops compile with no TensorFlow at run time. Unless a limit is named, each takes every
attribute value and dtype of TensorFlow's CPU kernel, scalars, empty tensors, unknown dims and
operands that are not constant. Any other op is folded if its operands are constant, and otherwise needs
[fallback](fallback.md) or [a rule](adding-an-op.md).

Two limits hold for all. Compiled code needs each tensor's rank, so an operand whose length is a rank, such as
Reshape's shape, needs a known length unless [a later op settles it](models.md). And [strings](text.md) do
not go through `Cast`, `ParallelConcat`, the scatters that add, or the `Xla` ops.

With `SAME` padding, TensorFlow's own `Conv3D`, 3-D pools and `ExtractVolumePatches` centre windows that are
at least two shorter than their stride. So do ours, with a warning, since oneDNN starts them at the edge.

Where TensorFlow's answer is an accident of its kernel, ours can differ:

- Memory that it leaves unwritten, as for the FFT of an empty signal, holds a defined value here, mostly zero.
- Where it refuses an empty tensor or list that has an obvious result, that result may be given.
- NaN or infinity in an operand can spread to other elements, or one can stand for the other, in the gradients
  of convolutions, of resizing and of `MaxPool3D`, and in `XlaConvV2`, `LRN`, `ScaleAndTranslate`, colour
  conversions, projective transforms, `AudioSpectrogram`, matrix factorisations and quantisation.
- A complex division by zero may give NaN for infinity. `Erf` of a float64 infinity is 1 or -1, and not NaN.
- Sparse entries with equal indices keep their order. `UniqueV2` takes -0 for 0 in a slice of several halves.
- `Conv` keeps its batch dimensions when its result is empty.
- Whether a singular matrix has a pivot of exactly zero depends on rounding.
"""


def page() -> str:
    ops, left_out = sorted(supported_ops()), limits()
    whole = ", ".join(f"`{op}`" for op in ops if op not in left_out)
    rows = [f"| `{op}` | {left_out[op]} |" for op in ops if op in left_out]
    sections = ["## With limits", "", "| op | limit |", "|---|---|", *rows, "", "## Whole", "", whole]
    return "\n".join([_HEADER.format(count=len(ops)), *sections])


if __name__ == "__main__":
    print(page())
