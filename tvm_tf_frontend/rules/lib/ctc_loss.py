"""The CTC loss and its gradient, by the forward-backward algorithm.

See Graves, "Supervised Sequence Labelling with Recurrent Neural Networks", 7.3 and 7.4. A path moves through
states: the labels at the odd ones, and a blank at each even one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...emit import indexing, kernel, maths
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.kernel import Kernel, Local, Output
from ...emit.values import Tensor
from . import log_space, ragged
from .log_space import ZERO
from .scratch import Scratch


def loss_and_gradient(
    b: Builder,
    probabilities: Tensor,
    lengths: Tensor,
    labels: Tensor,
    splits: Tensor,
    blank: Dim,
    merge_repeated: bool,
) -> list[Tensor]:
    """The gradient is that of the logits, whose softmax is `probabilities`, [time, batch, classes].

    `splits` gives each sequence its labels. One with no steps has neither loss nor gradient.
    """
    time, batch, classes = probabilities.shape
    most_states = b.size(2 * indexing.largest(b, ragged.row_lengths(b, splits), 0) + 1)
    with b.kernel("ctc_loss", [batch]) as k:
        (n,) = k.index
        loss, gradient = (
            k.output([batch], probabilities.dtype),
            k.output(probabilities.shape, probabilities.dtype),
        )
        steps, states = Local(lengths[n], "int64").value, Local(2 * (splits[n + 1] - splits[n]) + 1).value
        lattice = _Lattice(
            probabilities, n, steps, states, Scratch(k, [most_states], "int64"), merge_repeated
        )
        with kernel.loop(states) as u:
            lattice.classes[u] = maths.where(u % 2 == 0, blank, labels.get([splits[n] + u // 2], 0))
        # The gradient first holds, for each step and class, the log probability of the paths through them.
        with kernel.loops([time, classes]) as (t, label):
            gradient[t, n, label] = maths.where(t < steps, ZERO, 0)
        forward = Scratch(k, [time, most_states], probabilities.dtype)
        _forward(lattice, forward)
        total = _backward(k, lattice, forward, gradient, most_states)
        loss[n] = maths.where(steps > 0, -total, 0)
        with kernel.loops([steps, classes]) as (t, label):
            share = gradient[t, n, label] - total
            gradient[t, n, label] = probabilities[t, n, label]
            with kernel.when((total != ZERO) & (share != ZERO)):
                gradient[t, n, label] -= log_space.exp_in_float32(share)
    return [loss.tensor, gradient.tensor]


@dataclass(frozen=True)
class _Lattice:
    """Inside a kernel: the steps `t` and the states `u` of the sequence `n`."""

    probabilities: Tensor
    n: Any
    steps: Any
    states: Any
    classes: Scratch
    merge_repeated: bool

    def emission(self, t: Any, u: Any) -> Any:
        p = self.probabilities[t, self.n, self.classes[u]]
        # TensorFlow flushes a subnormal probability to zero, and then finds no path through it.
        return maths.where(p < float(np.finfo(p.dtype).tiny), ZERO, maths.call("log", p))

    def is_on_a_path(self, t: Any, u: Any) -> Any:
        """A path moves at most two states a step, from the start and toward the end."""
        return (u < 2 * (t + 1)) & (u >= self.states - 2 * (self.steps - t))

    def neighbours(self, u: Any, direction: int, value: Callable[[Any], Any]) -> Any:
        """The sum of `value` over the states that are one step before `u`, or for direction 1 after it."""
        is_label = u % 2 == 1
        total = Local(maths.where(~is_label | self.merge_repeated, value(u), ZERO))
        with kernel.loop(maths.where(is_label, 2, 1)) as skipped:
            other = u + direction * (skipped + 1)
            with kernel.when(indexing.is_inside([other], [self.states])):
                is_repeat = (self.classes[other] == self.classes[u]) & self.merge_repeated
                total.value = log_space.add(total.value, maths.where(is_repeat, ZERO, value(other)))
        return total.value


def _forward(lattice: _Lattice, forward: Scratch) -> None:
    """The log probability of reaching each state at each step, with what it emits."""
    with kernel.loops([lattice.steps, lattice.states]) as (t, u):
        with kernel.when(t == 0):
            forward[t, u] = maths.where(u < 2, lattice.emission(t, u), ZERO)
        with kernel.otherwise():
            forward[t, u] = ZERO
            with kernel.when(lattice.is_on_a_path(t, u)):
                forward[t, u] = lattice.emission(t, u) + lattice.neighbours(
                    u, -1, lambda v: forward[t - 1, v]
                )


def _backward(k: Kernel, lattice: _Lattice, forward: Scratch, through: Output, most_states: Dim) -> Any:
    """Add the paths through each state to its class in `through`. Returns the log probability of all."""
    # For this step and the one after it: the log probability of emitting a state and going on to the end.
    onward, total = Scratch(k, [2, most_states], through.dtype), Local(ZERO, through.dtype)
    with kernel.loops([lattice.steps, lattice.states]) as (back, u):
        t, side = lattice.steps - 1 - back, back % 2
        rest = Local(maths.where((back == 0) & (u >= lattice.states - 2), 0, ZERO), through.dtype)
        with kernel.when((back > 0) & lattice.is_on_a_path(t, u)):
            rest.value = lattice.neighbours(u, 1, lambda v: onward[1 - side, v])
        onward[side, u] = rest.value + lattice.emission(t, u)
        paths, at = forward[t, u] + rest.value, (t, lattice.n, lattice.classes[u])
        through[at] = log_space.add(through[at], paths)
        with kernel.when(t == 0):
            total.value = log_space.add(total.value, paths)
    return total.value
