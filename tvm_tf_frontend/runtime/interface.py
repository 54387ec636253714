"""What a converted module takes and returns. It travels as JSON in the module's attributes.

`main(*inputs, *state, *weights)` returns `(*outputs, *new state)`, or the bare tensor where that is
one. `initial_state()` returns the tuple of state to start from, and exists only if there is state.
A complex tensor is a real one with a last axis of 2. A string tensor is a tuple: see strings.py.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

ATTRIBUTE = "tvm_tf_frontend.interface"
# The function that a module calls under `fallback`: (cluster number, *inputs) -> an array of outputs.
RUN_CLUSTER = "tvm_tf_frontend.run_cluster"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    # None is an unknown dim; equal strings are equal unknown dims.
    shape: tuple[int | str | None, ...]
    # Other names that feed it, such as the tensor behind a signature's key.
    aliases: tuple[str, ...] = ()
    # What an input is if it is left out: a shape, and the bytes in hex, those of each string apart.
    default: tuple[tuple[int, ...], tuple[str, ...]] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Signature:
    name: str
    # The module's function. It takes and returns all of the state, as `main` does.
    function: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Interface:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[TensorSpec, ...] = ()
    # Names of the trailing parameters, under `keep_params_in_input`.
    weights: tuple[str, ...] = ()
    # What runs in TensorFlow, as plain JSON data, or None.
    host: Any = None
    # The first is `main`. Empty where there is only that, and it has no other name.
    signatures: tuple[Signature, ...] = ()

    def all_signatures(self) -> tuple[Signature, ...]:
        name = self.signatures[0].name if self.signatures else "main"
        return Signature(name, "main", self.inputs, self.outputs), *self.signatures[1:]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Interface":
        fields = json.loads(text)
        return cls(
            inputs=_specs(fields["inputs"]),
            outputs=_specs(fields["outputs"]),
            state=_specs(fields["state"]),
            weights=tuple(fields["weights"]),
            host=fields["host"],
            signatures=tuple(
                Signature(item["name"], item["function"], _specs(item["inputs"]), _specs(item["outputs"]))
                for item in fields.get("signatures", ())
            ),
        )


def as_results(returned: Any, sequence: type, count: int) -> tuple[Any, ...]:
    """The `count` results of a function. One alone may be bare, though strings are themselves a pair."""
    return tuple(returned) if isinstance(returned, sequence) and len(returned) == count else (returned,)  # type: ignore[arg-type]


def _specs(items: list[dict[str, Any]]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            item["name"], item["dtype"], *(_frozen(item.get(key)) for key in ("shape", "aliases", "default"))
        )
        for item in items
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
