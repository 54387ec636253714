"""Prefix beam search for CTC (Graves, "Supervised Sequence Labelling with Recurrent Neural Networks", 7.5).

The beam is pruned while it grows, so the result depends on the order of the steps, which is TensorFlow's.
A prefix whose probability is zero counts as outside the beam even while it has a place there, and may
then get a second place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...emit import kernel, maths
from ...emit.builder import Builder
from ...emit.dims import Dim
from ...emit.kernel import Kernel, Local
from ...emit.values import Tensor
from . import log_space
from .log_space import ZERO
from .scratch import Scratch
from .top_n import TopN

# The node that stands for no prefix, and that of the empty one.
_NONE, _ROOT = 0, 1


class Paths(NamedTuple):
    """The best paths of each sequence, the best first."""

    reversed_labels: Tensor  # [batch, paths, time]
    lengths: Tensor  # [batch, paths]
    log_probabilities: Tensor  # [batch, paths]


def search(
    b: Builder, logits: Tensor, lengths: Tensor, width: int, count: int, merge_repeated: bool
) -> Paths:
    """`logits` is [time, batch, classes], and the last class is the blank."""
    time, batch, classes = logits.shape
    with b.kernel("beam_search", [batch]) as k:
        (n,) = k.index
        labels, sizes = k.output([batch, count, time], "int64"), k.output([batch, count], "int64")
        scores, is_complete = k.output([batch, count], logits.dtype), k.output([batch], "bool")
        beam, steps = _Beam(k, time, classes, width, logits.dtype), maths.maximum(lengths[n], 0)
        # A round more than there are steps, so that the kernel holds the code of the sort only once.
        with kernel.loop(steps.astype("int64") + 1) as t:
            with kernel.when(t == steps):
                beam.leaves.narrow(count)
            beam.leaves.sort()
            with kernel.when(t < steps):
                beam.step(lambda label: logits[t, n, label])
        is_complete[n] = beam.leaves.size.value == count
        with kernel.loop(beam.leaves.size.value) as path:
            node, size, later = Local(beam.leaves.items[path]), Local(0), Local(-1)
            scores[n, path] = beam.total[node.value]
            with kernel.repeat_while(lambda: node.value > _ROOT):
                label = beam.trie.label[node.value]
                with kernel.when(~((label == later.value) & merge_repeated)):
                    labels[n, path, size.value] = label
                    size.value += 1
                node.value, later.value = beam.trie.parent[node.value], label
            sizes[n, path] = size.value
    b.require_all(is_complete.tensor, "the beam has fewer paths than top_paths")
    return Paths(labels.tensor, sizes.tensor, scores.tensor)


class _Trie:
    """The prefixes that have been in the beam. One that comes back must be the same node to its children.

    A node that is dropped in the step that made it has no children, and is reused. So a step takes at most
    one node more than the beam is wide.
    """

    def __init__(self, k: Kernel, capacity: Dim, blank: Dim) -> None:
        self.parent, self.label, self._first_child, self._sibling, self._holders = (
            Scratch(k, [capacity], "int64") for _ in range(5)
        )
        self._size, self._first_new, self._free = Local(_ROOT + 1), Local(0), Local(_NONE)
        for node in (_NONE, _ROOT):
            self.parent[node], self.label[node], self._first_child[node] = _NONE, blank, _NONE

    def begin_step(self) -> None:
        self._first_new.value, self._free.value = self._size.value, _NONE

    def add(self, parent: Any, label: Any) -> Any:
        free = self._free.value
        node = maths.where(free == _NONE, self._size.value, free)
        with kernel.when(free == _NONE):
            self._size.value += 1
        with kernel.otherwise():
            self._free.value = self._sibling[free]
        self.parent[node], self.label[node] = parent, label
        self._first_child[node], self._holders[node] = _NONE, 0
        self._sibling[node], self._first_child[parent] = self._first_child[parent], node
        return node

    def hold(self, node: Any) -> None:
        with kernel.when(node >= self._first_new.value):
            self._holders[node] += 1

    def release(self, node: Any) -> None:
        with kernel.when(node >= self._first_new.value):
            self._holders[node] -= 1
            with kernel.when(self._holders[node] == 0):
                self._unlink(node)
                self._sibling[node], self._free.value = self._free.value, node

    def index_children(self, parent: Any, by_label: Scratch) -> None:
        child = Local(self._first_child[parent])
        with kernel.repeat_while(lambda: child.value != _NONE):
            by_label[self.label[child.value]] = child.value
            child.value = self._sibling[child.value]

    def _unlink(self, node: Any) -> None:
        parent = self.parent[node]
        before = Local(self._first_child[parent])
        with kernel.when(before.value == node):
            self._first_child[parent] = self._sibling[node]
        with kernel.otherwise():
            with kernel.repeat_while(lambda: self._sibling[before.value] != node):
                before.value = self._sibling[before.value]
            self._sibling[before.value] = self._sibling[node]
        self.parent[node] = _NONE


class _Beam:
    """The likeliest prefixes of one sequence.

    Each node has the log probability of its paths that end in a blank, of those that end in its label, and of
    all; and the first and the last of these as they were a step earlier.
    """

    def __init__(self, k: Kernel, time: Dim, classes: Dim, width: int, dtype: str) -> None:
        capacity = _ROOT + 1 + time * (width + 1)
        self._width, self._blank, self._dtype = width, classes - 1, dtype
        self.trie = _Trie(k, capacity, self._blank)
        self._in_blank, self._in_label, self.total, self._old_in_blank, self._old_total = (
            Scratch(k, [capacity], dtype) for _ in range(5)
        )
        self.leaves = TopN(k, width, lambda node: self.total[node])
        self._branches, self._children = Scratch(k, [width], "int64"), Scratch(k, [classes], "int64")
        with kernel.loop(classes) as label:
            self._children[label] = _NONE
        self._restart(_NONE, ZERO)
        self._in_blank[_ROOT], self._in_label[_ROOT], self.total[_ROOT] = 0, ZERO, 0
        self.leaves.append(_ROOT)

    def step(self, logit: Callable[[Any], Any]) -> None:
        """Take in one time step. The leaves must be sorted."""
        offset, count = self._log_sum_exp(logit), self.leaves.size.value
        with kernel.loop(count) as i:
            node = self._branches[i] = self.leaves.items[i]
            self._old_in_blank[node], self._old_total[node] = self._in_blank[node], self.total[node]
        self.leaves.clear()
        self.trie.begin_step()
        with kernel.loop(count) as i:
            self._prolong(self._branches[i], logit, offset)
        with kernel.loop(count) as i, kernel.when(self._is_candidate(self._old_total[self._branches[i]])):
            self._extend(self._branches[i], logit, offset)

    def _log_sum_exp(self, logit: Callable[[Any], Any]) -> Any:
        """By the C library and in order, so that near ties round as they do in TensorFlow."""
        classes = [self._blank + 1]
        highest = kernel.fold(classes, logit(0), lambda top, label: maths.maximum(top, logit(label)))
        total = kernel.sum_over(classes, self._dtype, lambda label: maths.call("exp", logit(label) - highest))
        return Local(highest + maths.call("log", total)).value

    def _prolong(self, node: Any, logit: Callable[[Any], Any], offset: Any) -> None:
        """Update a prefix of the beam: it stays as it is, or is reached from its parent."""
        parent, label = self.trie.parent[node], self.trie.label[node]
        with kernel.when(self.total[parent] != ZERO):
            self._in_label[node] = log_space.add(self._in_label[node], self._old_before(parent, label))
        self._in_label[node] += logit(label) - offset
        self._in_blank[node] = self._old_total[node] + logit(self._blank) - offset
        self.total[node] = log_space.add(self._in_blank[node], self._in_label[node])
        self.leaves.append(node)

    def _extend(self, parent: Any, logit: Callable[[Any], Any], offset: Any) -> None:
        """Offer the beam each child of a prefix that it does not have."""
        self.trie.index_children(parent, self._children)
        with kernel.loop(self._blank) as label:
            # The index keeps what other prefixes put there, and a node may have been reused since.
            found = self._children[label]
            exists = (self.trie.parent[found] == parent) & (self.trie.label[found] == label)
            child = maths.where(exists, found, _NONE)
            with kernel.when(self.total[child] == ZERO):
                self._offer(parent, label, child, logit(label) - offset + self._old_before(parent, label))

    def _offer(self, parent: Any, label: Any, child: Any, score: Any) -> None:
        score, node = Local(score).value, Local(child)
        with kernel.when(child != _NONE):  # it may have a place, and so be what it is compared with
            self._restart(child, score)
        with kernel.when(self._is_candidate(score)):
            with kernel.when(child == _NONE):
                node.value = self.trie.add(parent, label)
                self._restart(node.value, score)
            with kernel.when(self.leaves.size.value == self._width):
                self._restart(self.leaves.items[0], ZERO)
            self.trie.hold(node.value)
            self.trie.release(self.leaves.push(node.value, self._width))
        with kernel.otherwise(), kernel.when(child != _NONE):
            self._restart(child, ZERO)
            self._old_in_blank[child], self._old_total[child] = ZERO, ZERO

    def _is_candidate(self, score: Any) -> Any:
        """Whether the beam would take this score. If it is full, this puts its worst leaf first."""
        least = Local(ZERO, self._dtype)
        with kernel.when((score > ZERO) & (self.leaves.size.value == self._width)):
            least.value = self.total[self.leaves.worst()]
        return score > least.value

    def _old_before(self, parent: Any, label: Any) -> Any:
        """The paths to `parent` that `label` may follow: a repeat needs a blank in between."""
        is_repeat = self.trie.label[parent] == label
        return maths.where(is_repeat, self._old_in_blank[parent], self._old_total[parent])

    def _restart(self, node: Any, score: Any) -> None:
        self._in_blank[node], self._in_label[node], self.total[node] = ZERO, score, score
