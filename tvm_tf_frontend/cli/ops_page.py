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
"""


def page() -> str:
    ops, left_out = sorted(supported_ops()), limits()
    whole = ", ".join(f"`{op}`" for op in ops if op not in left_out)
    rows = [f"| `{op}` | {left_out[op]} |" for op in ops if op in left_out]
    sections = ["## With limits", "", "| op | limit |", "|---|---|", *rows, "", "## Whole", "", whole]
    return "\n".join([_HEADER.format(count=len(ops)), *sections])


if __name__ == "__main__":
    print(page())
