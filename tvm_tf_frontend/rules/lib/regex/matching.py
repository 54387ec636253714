"""The kernels that run a pattern's tables."""

from collections.abc import Callable, Collection
from typing import Any

from ....emit import Builder, Tensor, kernel, maths, spans
from ....emit.kernel import Local, kept
from ....emit.rows import Sink
from ....emit.text import Text
from .. import utf
from . import automaton
from .automaton import INVALID, MATCH, START, TOLERATED
from .syntax import Group

# Writes what stands for a match, given the text of each group.
Rewrite = Callable[[Sink, dict[int, Text]], None]


class Matcher:
    """A pattern, and the state at each position of each string of a tensor."""

    def __init__(
        self, b: Builder, x: Tensor, tree: Group, groups: Collection[int] = (), *, is_anchored: bool = False
    ) -> None:
        tables = automaton.tables(tree, groups, is_anchored=is_anchored)
        self._b, self._groups, self._strings = b, groups, spans.pack(b, b.reshape(x, [x.size]))
        self._contexts, self._ahead, self._viable, self._matches = (
            b.constant(table, "uint8")
            for table in (tables.contexts, tables.ahead, tables.viable, tables.matches)
        )
        self._first_move, self._moves = (
            b.constant(tables.first_move, "int32"),
            b.constant(tables.moves, "int32"),
        )
        symbol_of, earlier = (
            utf.character_table(b, tables.starts, tables.symbols),
            b.constant(tables.earlier.T, "int32"),  # so that the next state is one load away
        )
        with b.kernel("regex_states", [x.size]) as k:
            states = k.output([self._strings.heap.size + x.size], "int32")
            text = self._strings[k.index]
            first = kept(text.start + k.index[0])
            states[first + text.length] = 0
            state = Local(0, "int32")
            with kernel.loop(text.length) as back:
                at = kept(text.length - 1 - back)
                code = Local(text.byte(at))
                with kernel.when(code.value >= 0x80):
                    code.value, width = character_at(text, at)
                    state.value = states[first + at + width]
                state.value = earlier[symbol_of(code.value), state.value]
                states[first + at] = state.value
        self._states = states.tensor

    def match_at_start(self) -> Tensor:
        return self._b.compute(self._strings.shape, "bool", lambda i: self._starts(i, self._strings[i], 0))

    def replace(self, rewrite: Rewrite, *, is_global: bool) -> Tensor:
        def write(i: Any, sink: Sink) -> None:
            text, at, last_end = self._strings[i], Local(0), Local(-1)
            with kernel.repeat_while(lambda: at.value <= text.length):
                start = at.value
                at.value = start + 1
                with kernel.when(self._starts(i, text, start)):
                    end, groups = self._walk(i, text, start)
                    # An empty match just after another does not count.
                    with kernel.when(end == last_end.value):
                        code, width = character_at(text, start)
                        at.value = start + maths.where(code < TOLERATED, width, 1)
                    with kernel.otherwise():
                        sink.write(text.part(maths.maximum(last_end.value, 0), start))
                        rewrite(sink, groups)
                        last_end.value, at.value = end, end if is_global else text.length + 1
            sink.write(text.part(maths.maximum(last_end.value, 0), text.length))

        return spans.build(self._b, self._strings.shape, write)

    def _state(self, i: Any, text: Text, at: Any) -> Any:
        return kept(self._states[text.start + i + at])

    def _behind(self, text: Text, at: Any) -> Any:
        return self._contexts[text[at - 1] + 1] if self._matches.shape[1] != 1 else 0

    def _starts(self, i: Any, text: Text, at: Any) -> Any:
        return self._matches[self._state(i, text, at), self._behind(text, at)] > 0

    def _walk(self, i: Any, text: Text, start: Any) -> tuple[Any, dict[int, Text]]:
        """The end and the groups of the match that is known to start here."""
        at, position, is_going = Local(start), Local(START), Local(1)
        ends = {2 * group + side: Local(0) for group in self._groups for side in (0, 1)}
        with kernel.repeat_while(lambda: is_going.value > 0):
            state = self._state(i, text, at.value)
            move = Local(self._first_move[position.value, self._behind(text, at.value), self._ahead[state]])
            with kernel.repeat_while(lambda: self._viable[state, self._moves[move.value, 0]] == 0):
                move.value += 1
            position.value = self._moves[move.value, 0]
            for bit, end in ends.items():
                end.value = maths.where((self._moves[move.value, 1] >> bit & 1) > 0, at.value, end.value)
            is_going.value = position.value != MATCH
            with kernel.when(position.value != MATCH):
                at.value += character_at(text, at.value)[1]
        return at.value, {k: text.part(ends[2 * k].value, ends[2 * k + 1].value) for k in self._groups}


def character_at(text: Text, at: Any) -> tuple[Any, Any]:
    """A character's code as RE2 sees it, and its width."""
    code, width = utf.decode_utf8(text, at, strict=False)
    is_proper = (utf.utf8_width(code) == width) & (code <= utf.LAST)
    is_invalid = code == utf.INVALID
    code = maths.where(is_invalid, INVALID, maths.where(is_proper, code, TOLERATED))
    return kept(code), kept(maths.where(is_invalid, 1, width))
