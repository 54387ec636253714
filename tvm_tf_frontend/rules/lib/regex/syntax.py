"""A pattern as a tree. TensorFlow has accepted it, and says which characters each class holds."""

import re
from dataclasses import dataclass, field

from ....errors import UnsupportedError
from ....tf import text


@dataclass(frozen=True)
class Character:
    # The code points at which it starts and stops matching, in turn.
    edges: tuple[int, ...]


@dataclass(frozen=True)
class Assertion:
    # A, z, b or B, as after a backslash; or ^ or $, for a line.
    kind: str


@dataclass(frozen=True)
class Repeat:
    item: "Tree"
    least: int
    most: int | None
    is_greedy: bool


@dataclass(frozen=True)
class Group:
    # None if it captures nothing.
    number: int | None
    options: list[list["Tree"]] = field(default_factory=lambda: [[]])


Tree = Character | Assertion | Repeat | Group

_COUNT = r"(?:0|[1-9][0-9]*)"
_TOKEN = re.compile(
    rf"""
      (?P<repeat> (?: [*+?] | \{{ (?P<least>{_COUNT}) (?P<comma>,(?P<most>{_COUNT})?)? \}} ) (?P<lazy>\?)? )
    | (?P<flags> \(\? (?P<on>[imsU]*) (?:-(?P<off>[imsU]*))? [:)] )
    | (?P<open> \( (?:\?P?<[^>]*>)? )
    | (?P<assertion> [$^] | \\[AzbB] )
    | (?P<quoted> \\Q (?P<literal>.*?) (?:\\E|\Z) )
    | (?P<set>
        \[ \^? \]? (?: \[:\^?[a-z]+:\] | \\. | [^]] )* \]
      | \\ (?: [pPx]\{{[^}}]*\}} | [pP]. | x.. | [0-7]{{1,3}} | . )
      | \. )
    | (?P<plain> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> tuple[Group, int]:
    """The tree, which is group 0, and how many other groups capture."""
    text.require_pattern(pattern)
    group, flags, count = Group(0), frozenset[str](), 0
    around: list[tuple[Group, frozenset[str]]] = []
    for token in _TOKEN.finditer(pattern):
        items, kind, whole = group.options[-1], token.lastgroup, token[0]
        if kind == "open" or (kind == "flags" and whole.endswith(":")):
            count += kind == "open"
            around.append((group, flags))
            items.append(group := Group(count if kind == "open" else None))
        if kind == "flags":
            flags = flags.union(token["on"]).difference(token["off"] or "")
        elif kind == "repeat":
            items.append(Repeat(items.pop(), *_counts(token), bool(token["lazy"]) == ("U" in flags)))
        elif kind == "assertion":
            items.append(Assertion(whole[-1] if "m" in flags else {"^": "A", "$": "z"}.get(whole, whole[-1])))
        elif kind == "set":
            items.append(_one_of(whole, flags))
        elif whole == "|":
            group.options.append([])
        elif whole == ")":
            group, flags = around.pop()
        elif kind != "open":
            items += [_literal(char, flags) for char in (token["literal"] if kind == "quoted" else whole)]
    return group, count


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    if token["least"] is None:
        return _REPEATS[token[0][0]]
    most = token["most"] if token["comma"] else token["least"]
    return int(token["least"]), None if most is None else int(most)


def _literal(char: str, flags: frozenset[str]) -> Character:
    if "i" in flags and (char.isalpha() or not char.isascii()):
        return _one_of(rf"\x{{{ord(char):x}}}", flags)
    return Character((ord(char), ord(char) + 1))


def _one_of(atom: str, flags: frozenset[str]) -> Character:
    if atom == r"\C":
        raise UnsupportedError(r"a pattern with \C, which matches a single byte, cannot be compiled")
    if re.fullmatch(r"\\[^0-9A-Za-z]", atom):
        return _literal(atom[1], flags)
    return Character(text.class_edges(f"(?{''.join(sorted(flags & {'i', 's'}))}:{atom})"))
