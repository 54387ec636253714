"""The table of rules. A rule is a plain function: `rule(b, *operands, **attributes)`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

from ..emit import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Matmul(Protocol):
    """What a rule gets for its keyword `matmul`: `b.matmul`, except that it hoists input projections.

    A rule that has itself concatenated `x` along the last axis passes the `parts` too.
    """

    def __call__(self, x: Tensor, weights: Tensor, parts: Sequence[Tensor] = ()) -> Tensor: ...


@dataclass(frozen=True)
class Rule:
    convert: Callable[..., Any]
    # What TensorFlow's kernel does and this rule refuses, in a few words for the docs.
    limits: str = ""
    # Whether operands may be other than numeric tensors: handles, lists or strings.
    any_value: bool = False
    # Whether they may be strings, though not handles or lists.
    strings: bool = False

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.convert).parameters
        return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def takes_any_keyword(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self.convert).parameters.values())


RULES: dict[str, Rule] = {}


def rule(
    *ops: str, limits: str = "", any_value: bool = False, strings: bool = False
) -> Callable[[Function], Function]:
    """Register a rule for these ops.

    It gets one positional argument for each input of the OpDef (a list for a list input), and the
    attributes that it declares as keywords; one that only some of the ops have needs a default. It
    returns a value, or a flat sequence of them. One that multiplies an operand by a matrix declares
    the keyword `matmul` too.
    """

    def register(function: Function) -> Function:
        for op in ops:
            assert op not in RULES, f"{op} has two rules"
            RULES[op] = Rule(function, limits, any_value, strings)
        return function

    return register
