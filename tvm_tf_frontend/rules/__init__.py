"""The rules that turn TensorFlow ops into Relax, one module for each family."""

import importlib
import pkgutil

from .registry import RULES, Rule, rule

__all__ = ["RULES", "STRUCTURAL", "Rule", "limits", "rule", "supported_ops"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

# Ops that give a graph its structure. Graph passes and the walker deal with them, not rules.
STRUCTURAL = frozenset(
    {
        *("Placeholder", "PlaceholderV2", "PartitionedCall", "StatefulPartitionedCall"),
        *("If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile"),
        *("Enter", "Merge", "Switch", "LoopCond", "NextIteration", "Exit", "ControlTrigger"),
        *("RefEnter", "RefMerge", "RefSwitch", "RefNextIteration", "RefExit"),
    }
)


def supported_ops() -> set[str]:
    return set(RULES) | STRUCTURAL


def limits() -> dict[str, str]:
    """For each op that is supported only in part, what is left out."""
    return {op: found.limits for op, found in RULES.items() if found.limits}
