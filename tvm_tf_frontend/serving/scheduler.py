"""Calls wait in one queue for a few threads. With batching, a thread takes several at once."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import RunError
from ..runtime.model import Function, Model

Outputs = dict[str, np.ndarray]
# The parts of a sparse or a ragged tensor, whose first axis is no batch.
_PARTS = (".indices", ".row_splits")


@dataclass(eq=False)
class Call:
    model: Model
    function: Function
    inputs: Sequence[np.ndarray]
    # By time.monotonic.
    deadline: float
    result: Future[Outputs] = field(default_factory=Future)

    @property
    def rows(self) -> int:
        return len(self.inputs[0]) if self.inputs and self.inputs[0].ndim else 1

    def joins(self, other: "Call") -> bool:
        """Whether the two differ only in the size of their batch."""
        return self.function is other.function and all(
            (x.shape[:1], y.shape[:1], x.shape[1:]) == ((self.rows,), (other.rows,), y.shape[1:])
            for x, y in zip(self.inputs, other.inputs, strict=True)
        )


def can_batch(model: Model, function: Function) -> bool:
    specs = (*function.inputs, *function.outputs)
    has_rows = all(x.shape and not isinstance(x.shape[0], int) and not x.name.endswith(_PARTS) for x in specs)
    return bool(function.inputs) and has_rows and not model.manifest.interface.state


class Scheduler:
    """No call waits for others to arrive: a batch is what queued up while the threads were busy."""

    def __init__(self, workers: int, most_rows: int, on_run: Callable[[int], None]) -> None:
        self._most_rows, self._on_run = most_rows, on_run
        # A dict, as an ordered set.
        self._queue: dict[Call, None] = {}
        self._changed = threading.Condition()
        for _ in range(workers):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, call: Call) -> None:
        with self._changed:
            self._queue[call] = None
            self._changed.notify()

    def withdraw(self, call: Call) -> None:
        with self._changed:
            self._queue.pop(call, None)

    def _work(self) -> None:
        while True:
            self._answer([call for call in self._take() if call.result.set_running_or_notify_cancel()])

    def _take(self) -> list[Call]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            first, *others = self._queue
            batch, rows = [first], first.rows
            for call in others if self._most_rows > 1 and can_batch(first.model, first.function) else ():
                if rows + call.rows <= self._most_rows and first.joins(call):
                    batch.append(call)
                    rows += call.rows
            for call in batch:
                del self._queue[call]
            return batch

    def _answer(self, batch: Sequence[Call]) -> None:
        """If a batch fails, each call runs alone, so that the error reaches only the one at fault."""
        if len(batch) > 1:
            with contextlib.suppress(Exception):
                for call, outputs in zip(batch, self._run_together(batch), strict=True):
                    call.result.set_result(outputs)
                return
        for call in batch:
            try:
                call.result.set_result(self._run(call, call.inputs, call.deadline))
            except Exception as error:
                # Its traceback would hold the model, in a cycle.
                call.result.set_exception(error.with_traceback(None))

    def _run_together(self, batch: Sequence[Call]) -> list[Outputs]:
        inputs = [np.concatenate(parts) for parts in zip(*(call.inputs for call in batch), strict=True)]
        outputs = self._run(batch[0], inputs, min(call.deadline for call in batch))
        ends = np.cumsum([call.rows for call in batch]).tolist()
        if any(len(array) != ends[-1] for array in outputs.values()):
            raise RunError("the outputs have other rows than the inputs")
        bounds = zip([0, *ends], ends, strict=False)
        return [{name: array[start:end] for name, array in outputs.items()} for start, end in bounds]

    def _run(self, call: Call, inputs: Sequence[Any], deadline: float) -> Outputs:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._on_run(len(inputs[0]) if inputs and inputs[0].ndim else 1)
        feeds = {spec.name: value for spec, value in zip(call.function.inputs, inputs, strict=True)}
        try:
            return call.function.run(feeds, timeout=left if call.model.manifest.is_native else None)
        except RunError:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
            raise
