"""The choices that trade accuracy for speed."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

from ..errors import UsageError

_PRECISIONS, _STORAGES = ("float32", "int8", "float16", "tf32"), ("int8", "int4", "float16")


@dataclass(frozen=True)
class Options:
    # 3x3 convolutions in as few as a quarter of the multiplications, with a few times the rounding error.
    winograd: bool = True
    # What products may round their operands to: int8 on a CPU, and tf32 or float16 on a GPU.
    precision: str = "float32"
    # Approximate division and transcendental functions on a GPU.
    fast_math: bool = False
    # What constant weights are stored as.
    weights: str | None = None
    # The nodes and scopes that `precision` and `weights` leave alone. On a GPU, only `weights` does.
    keep_float: tuple[str, ...] = ()
    # Offer a GPU a few tile shapes for each product, to time on its first call.
    tune: bool = False

    @property
    def storage(self) -> str | None:
        """That of the weights of whatever is no product of integers."""
        return "int8" if self.precision == "int8" else self.weights

    def quantisation(self, *, is_calibrated: bool) -> dict[str, Any]:
        """For the manifest."""
        scales = None if self.precision != "int8" else "static" if is_calibrated else "dynamic"
        return {"weights": self.storage, "activations": scales, "keep_float": sorted(self.keep_float)}

    def for_target(self, kind: str, *, is_calibrated: bool) -> tuple["Options", list[str]]:
        """As they apply to "llvm" or "cuda", and those that do nothing there, as they were written."""
        given = self._checked(is_calibrated)
        if kind == "cuda":
            precision = "float32" if given.precision == "int8" else given.precision
            keep_float = given.keep_float if given.weights else ()
            used = replace(given, precision=precision, winograd=True, keep_float=keep_float)
        else:
            precision = "float32" if given.precision == "tf32" else given.precision
            used = replace(given, precision=precision, fast_math=False, tune=False)
        names = (field.name for field in fields(self))
        idle = [f"{x}={getattr(self, x)!r}" for x in names if getattr(used, x) != getattr(given, x)]
        if (kind, used.precision) == ("llvm", "float16"):
            used = replace(used, precision="float32", weights=used.weights or "float16")
        return used, idle

    def _checked(self, is_calibrated: bool) -> "Options":
        if self.precision not in _PRECISIONS:
            raise UsageError(f"precision must be {_one_of(_PRECISIONS)}, not {self.precision!r}.")
        if self.weights not in (None, *_STORAGES):
            raise UsageError(f"weights must be {_one_of(_STORAGES)}, not {self.weights!r}.")
        if self.precision == "int8" and self.weights not in (None, "int8"):
            raise UsageError(
                f"precision='int8' multiplies int8 weights, so it cannot go with weights={self.weights!r}."
            )
        if is_calibrated and self.precision != "int8":
            raise UsageError("calibration is for precision='int8'.")
        is_many = isinstance(self.keep_float, Iterable) and not isinstance(self.keep_float, str)
        names: Any = tuple(self.keep_float) if is_many else (self.keep_float,)
        if not all(isinstance(name, str) for name in names):
            raise UsageError(f"keep_float must be names of nodes or scopes, not {self.keep_float!r}.")
        if names and not (self.storage or self.precision == "float16"):
            raise UsageError("keep_float is for precision='int8' or for weights=.")
        flags = {name: bool(getattr(self, name)) for name in ("winograd", "fast_math", "tune")}
        return replace(self, keep_float=names, **flags)  # type: ignore[arg-type]


def _one_of(names: tuple[str, ...]) -> str:
    return f"{', '.join(map(repr, names[:-1]))} or {names[-1]!r}"
