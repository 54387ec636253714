"""Regular expressions."""

import re

from ..emit import Builder, Tensor
from ..emit.rows import Sink
from ..emit.text import Text
from ..tf.values import decode_text, encode_text
from .lib.regex import chains, syntax
from .lib.regex.matching import Matcher
from .registry import rule

_LIMITS = r"no `\C`, and no pattern whose automaton is huge, such as `.{20}a.*`"
_CONSTANT = "only constant patterns; " + _LIMITS


@rule("StaticRegexFullMatch", strings=True, limits=_LIMITS)
def static_full_match(b: Builder, x: Tensor, *, pattern: str) -> Tensor:
    tree, _ = syntax.parse(pattern)
    return b.reshape(Matcher(b, x, tree, is_anchored=True).match_at_start(), x.shape)


@rule("StaticRegexReplace", strings=True, limits=_LIMITS)
def static_replace(b: Builder, x: Tensor, *, pattern: str, rewrite: str, replace_global: bool) -> Tensor:
    tree, count = syntax.parse(pattern)
    # Plain text, and between each two what follows a backslash.
    pieces = re.split(rb"\\(.?)", encode_text(rewrite), flags=re.DOTALL)
    groups = sorted({int(escape) for escape in pieces[1::2] if escape.isdigit()})
    invalid = [k for k in range(1, len(pieces), 2) if not pieces[k].isdigit() and pieces[k] != b"\\"]
    # For RE2 a faulty rewrite is no error. It stops writing there, or replaces nothing.
    if max(groups, default=0) > count or (invalid and not replace_global):
        return x

    def write(sink: Sink, texts: dict[int, Text]) -> None:
        for k, piece in enumerate(pieces[: min(invalid, default=None)]):
            sink.write(texts[int(piece)] if k % 2 and piece.isdigit() else piece)

    if chain := chains.Chain.of(tree):
        return chains.replace(b, x, chain, groups, write, is_global=replace_global)
    return b.reshape(Matcher(b, x, tree, groups).replace(write, is_global=replace_global), x.shape)


@rule("RegexFullMatch", strings=True, limits=_CONSTANT)
def full_match(b: Builder, x: Tensor, pattern: Tensor) -> Tensor:
    return static_full_match(b, x, pattern=_text(b, pattern, "the pattern"))


@rule("RegexReplace", strings=True, limits=_CONSTANT)
def replace(b: Builder, x: Tensor, pattern: Tensor, rewrite: Tensor, *, replace_global: bool) -> Tensor:
    texts = {"pattern": _text(b, pattern, "the pattern"), "rewrite": _text(b, rewrite, "the rewrite")}
    return static_replace(b, x, **texts, replace_global=replace_global)


def _text(b: Builder, x: Tensor, what: str) -> str:
    b.require_rank(x, 0, what=what)
    return decode_text(b.static(x, what).item())
