"""From a pattern's tree to the tables that match it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from ....errors import UnsupportedError
from ....tf.text import CODE_POINTS
from .syntax import Assertion, Character, Group, Repeat, Tree

# Codes for invalid UTF-8. RE2 lets a class that has all of non-ASCII take some, and no class the rest.
TOLERATED, INVALID = CODE_POINTS, CODE_POINTS + 1
# What an assertion can tell of the character on either side of it.
OTHER, EDGE, NEWLINE, WORD = range(4)
_CONTEXTS = {ord("\n"): NEWLINE} | {c: WORD for c in range(128) if chr(c).isalnum() or chr(c) == "_"}
# Position 0 stands for the start where it is left, and for a match where it is reached.
START = MATCH = 0
_MOST_CELLS = 1 << 22


@dataclass(frozen=True)
class Tables:
    """A *position* is a character of the pattern. A *state* says which positions can lead to a match."""

    # The symbol of the code points from each start on. The pattern cannot tell those of one symbol apart.
    starts: np.ndarray
    symbols: np.ndarray
    # By byte + 1, and at 0 for the edge of the text. All are OTHER if the pattern has no assertion.
    contexts: np.ndarray
    # [state, symbol]: the state before that character. The text ends in state 0.
    earlier: np.ndarray
    # [state]: the context of the character that comes next.
    ahead: np.ndarray
    # [state, position]
    viable: np.ndarray
    # [state, context behind]: whether a match starts here.
    matches: np.ndarray
    # [position left, context behind, context ahead]: where its list of moves begins, the preferred first.
    first_move: np.ndarray
    # [move, 2]: the position reached, and a bit for each end of a group that is passed on the way.
    moves: np.ndarray


@dataclass
class _Step:
    """A node of Thompson's automaton: a position, an assertion, the end of a group, or only a choice."""

    following: list["_Step"]
    position: int | None = None
    assertion: str = ""
    saves: int = 0


class _Automaton:
    def __init__(self, tree: Group, groups: Collection[int]) -> None:
        self._groups = groups
        self.has_assertions = False
        self.characters, self.after = [Character(())], [_Step([])]
        self.after[START] = self._build(tree, _Step([], MATCH))

    def _build(self, tree: Tree, then: _Step) -> _Step:
        match tree:
            case Character():
                self.characters.append(tree)
                self.after.append(then)
                return _Step([], len(self.after) - 1)
            case Assertion(kind):
                self.has_assertions = True
                return _Step([then], assertion=kind)
            case Group(number, options):
                opens = 1 << 2 * number if number is not None and number in self._groups else 0
                end = _Step([then], saves=2 * opens)
                return _Step([self._sequence(items, end) for items in options], saves=opens)
        return self._repeat(tree, then)

    def _sequence(self, items: Sequence[Tree], then: _Step) -> _Step:
        for item in reversed(items):
            then = self._build(item, then)
        return then

    def _repeat(self, tree: Repeat, then: _Step) -> _Step:
        def either(more: _Step) -> list[_Step]:
            return [more, then] if tree.is_greedy else [then, more]

        if tree.most is not None:
            rest = then
            for _ in range(tree.most - tree.least):
                rest = _Step(either(self._build(tree.item, rest)))
            return self._sequence([tree.item] * tree.least, rest)
        again = _Step([])
        again.following = either(body := self._build(tree.item, again))
        if tree.least:
            return self._sequence([tree.item] * (tree.least - 1), body)
        # An item that may be empty needs a second choice, or what follows it would lose its priority.
        return _Step(either(body)) if _may_be_empty(tree.item) else again


def tables(tree: Group, groups: Collection[int], *, is_anchored: bool) -> Tables:
    """`groups` are those to capture. If `is_anchored`, a match must end with the text."""
    automaton = _Automaton(tree, groups)
    count, contexts = len(automaton.after), range(4 if automaton.has_assertions else 1)
    moves = {
        (position, *pair): tuple(_moves(step, *pair))
        for position, step in enumerate(automaton.after)
        for pair in product(contexts, contexts)
    }
    reach = {key: sum(1 << position for position, _ in listed) for key, listed in moves.items()}
    context_of = _CONTEXTS if automaton.has_assertions else {}
    starts, symbols, alphabet = alphabet_of(automaton.characters, context_of)

    states = [(1 << MATCH, EDGE % len(contexts))]
    numbers, earlier = {states[0]: 0}, []
    for viable, ahead in states:
        if len(states) * max(count, len(alphabet), 64) > _MOST_CELLS:
            raise UnsupportedError("the pattern's automaton is too large to be compiled")
        for positions, context in alphabet:
            leading = sum(1 << p for p in positions if reach[p, context, ahead] & viable)
            if (state := (leading | (not is_anchored) << MATCH, context)) not in numbers:
                numbers[state] = len(states)
                states.append(state)
            earlier.append(numbers[state])

    lists = [*dict.fromkeys(moves.values())]
    begins = dict(zip(lists, np.cumsum([0, *map(len, lists)]), strict=False))
    bits = b"".join(viable.to_bytes(count // 8 + 1, "little") for viable, _ in states)
    return Tables(
        starts,
        symbols,
        contexts=np.array([states[0][1], *(context_of.get(byte, OTHER) for byte in range(256))]),
        earlier=np.reshape(earlier, (len(states), -1)),
        ahead=np.array([ahead for _, ahead in states]),
        viable=np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").reshape(len(states), -1),
        matches=np.array(
            [[reach[START, c, ahead] & viable > 0 for c in contexts] for viable, ahead in states]
        ),
        first_move=np.reshape([begins[listed] for listed in moves.values()], (count, len(contexts), -1)),
        moves=np.array([*(move for listed in lists for move in listed), (MATCH, 0)]),
    )


def _moves(start: _Step, behind: int, ahead: int) -> Iterator[tuple[int, int]]:
    """The positions that follow without a character between, in order of priority."""
    pending, seen = [(start, 0)], set()
    while pending:
        step, saves = pending.pop()
        if id(step) not in seen and _holds(step.assertion, behind, ahead):
            seen.add(id(step))
            if step.position is not None:
                yield step.position, saves
            pending += [(following, saves | step.saves) for following in reversed(step.following)]


def _holds(assertion: str, behind: int, ahead: int) -> bool:
    if assertion in ("b", "B"):
        return ((behind == WORD) != (ahead == WORD)) == (assertion == "b")
    side = behind if assertion in ("A", "^") else ahead
    return not assertion or side == EDGE or (side == NEWLINE and assertion in ("^", "$"))


def _may_be_empty(tree: Tree) -> bool:
    if isinstance(tree, Group):
        return any(all(map(_may_be_empty, items)) for items in tree.options)
    return (
        not tree.least or _may_be_empty(tree.item)
        if isinstance(tree, Repeat)
        else isinstance(tree, Assertion)
    )


def alphabet_of(
    characters: Sequence[Character], context_of: dict[int, int]
) -> tuple[np.ndarray, np.ndarray, list[tuple[list[int], int]]]:
    """Ranges of code points, each one's symbol, and each symbol's positions and context."""
    classes = {character: _with_tolerated(character.edges) for character in characters}
    edges = {0, *context_of, *(code + 1 for code in context_of)}.union(*classes.values())
    starts = np.array(sorted(edges))
    inside = [np.searchsorted(own, starts, "right") % 2 for own in classes.values()]
    kinds = np.stack([*inside, [context_of.get(code, OTHER) for code in starts.tolist()]], axis=1)
    distinct, symbols = np.unique(kinds, axis=0, return_inverse=True)
    numbers = {character: number for number, character in enumerate(classes)}
    column = np.array([numbers[character] for character in characters])
    return starts, symbols.ravel(), [(np.flatnonzero(x[column]).tolist(), int(x[-1])) for x in distinct]


def _with_tolerated(edges: tuple[int, ...]) -> tuple[int, ...]:
    takes_all = edges[-1:] == (CODE_POINTS,) and edges[-2] <= 0x80
    return (*edges[:-1], TOLERATED + 1) if takes_all else edges
