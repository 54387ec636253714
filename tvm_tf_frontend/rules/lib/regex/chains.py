"""Patterns that leave no choice, such as `<br />`, `([?!])` and `\\s+`. These are the usual ones to replace.

An attempt at a match fails within the pattern's length, so they are matched forwards, with no states.
"""

import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from ....emit import Builder, Tensor, kernel, maths, spans
from ....emit.kernel import Local
from ....emit.rows import Sink
from ....emit.text import Text, between
from .. import utf
from . import automaton
from .matching import Rewrite, character_at
from .syntax import Character, Group, Repeat, Tree

_LONGEST = 32
# The code points that one letter matches when case is ignored.
_MOST_CASES = 4


@dataclass
class Chain:
    """Characters in a row, of which the last may repeat greedily."""

    characters: list[Character] = field(default_factory=list)
    repeats: bool = False
    # How many characters lie before each group's start, and before its end.
    groups: dict[int | None, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, tree: Group) -> "Chain | None":
        chain = cls()
        return chain if chain._extend(tree) and chain._is_quick() else None

    def _is_quick(self) -> bool:
        """Failed attempts cost more than states do, so they must be short, and not begin at every letter."""
        if not 0 < len(self.characters) <= _LONGEST:
            return False
        firsts = sum(end - start for start, end in _ranges(self.characters[0]))
        return len(self.characters) == 1 or firsts <= _MOST_CASES

    def _extend(self, tree: Tree) -> bool:
        match tree:
            case Character() if not self.repeats:
                self.characters.append(tree)
                return True
            case Repeat(Character() as last, 1, None, is_greedy=True) if self._extend(last):
                self.repeats = True
                return True
            case Group(number, [items]):
                before, is_chain = len(self.characters), all(map(self._extend, items))
                self.groups[number] = before, len(self.characters)
                return is_chain
        return False


def replace(
    b: Builder, x: Tensor, chain: Chain, groups: Collection[int], rewrite: Rewrite, *, is_global: bool
) -> Tensor:
    starts, symbols, alphabet = automaton.alphabet_of(chain.characters, {})
    length, symbol_of = len(chain.characters), utf.character_table(b, starts, symbols)
    # [characters matched, symbol]: whether the match takes one more.
    wanted = [*range(length), length - 1 if chain.repeats else None]
    takes = b.constant(np.array([[k in positions for positions, _ in alphabet] for k in wanted]), "uint8")

    def match(text: Text, start: Any) -> tuple[Any, Any, dict[int, Text]]:
        """Whether one starts here, its end, and its groups."""
        at, count, is_going = Local(start), Local(0), Local(1)
        edges = {before: Local(start) for group in groups for before in chain.groups[group]}
        with kernel.repeat_while(lambda: is_going.value > 0):
            for before, edge in edges.items():
                edge.value = maths.where(count.value == before, at.value, edge.value)
            code, width = character_at(text, at.value)
            is_going.value = takes[count.value, symbol_of(code)]
            with kernel.when(is_going.value > 0):
                at.value, count.value = at.value + width, maths.minimum(count.value + 1, length)
        texts = {group: text.part(*(edges[k].value for k in chain.groups[group])) for group in groups}
        return count.value == length, at.value, texts

    def write(text: Text, sink: Sink) -> None:
        last_end = Local(0)

        def attempt(start: Any) -> None:
            with kernel.when(start >= last_end.value if is_global else last_end.value == 0):
                is_found, end, texts = match(text, start)
                with kernel.when(is_found):
                    sink.write(text.part(last_end.value, start))
                    rewrite(sink, texts)
                    last_end.value = end

        text.find_all(lambda byte: _may_lead(chain.characters[0], byte), attempt)
        sink.write(text.part(last_end.value, text.length))

    return spans.transform(b, x, write)


def _may_lead(character: Character, byte: Any) -> Any:
    """Whether a byte could begin a character of this class. Comparisons vectorise, and a table would not."""
    ranges = _ranges(character)
    tests = [between(byte, first, min(end, 0x80) - 1) for first, end in ranges if first < 0x80]
    tests += [byte >= 0xC0] if any(end > 0x80 for _, end in ranges) else []
    return reduce(operator.or_, tests, maths.scalar(False))


def _ranges(character: Character) -> list[tuple[int, int]]:
    return [*zip(character.edges[::2], character.edges[1::2], strict=True)]
