"""Tables and strings that outlive a call."""

import pickle
import random
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.rules.lib import hashing

from ..cuda.support import gpu, on_the_vm
from ..ops.harness import strings
from .support import TEXTS, assert_agree, compiled

slow = pytest.mark.slow
Mutable, Dense = tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable


class Tally(tf.Module):
    """Counts words, forgets those seen three times, and remembers the last."""

    def __init__(self, table):
        self.table, self.last = table, tf.Variable("none", name="last")
        table.insert(tf.constant(["old", "gone"]), tf.constant([2, 1]))
        table.remove(tf.constant(["gone"]))

    @tf.function(input_signature=[TEXTS])
    def add(self, words):
        counts, before = self.table.lookup(words) + 1, self.last.read_value()
        self.table.insert(words, counts)
        self.table.remove(words[tf.reshape(counts, [-1]) >= 3])
        self.last.assign(tf.strings.reduce_join(words[-1:]))
        return {"before": before, "size": self.table.size()}

    @tf.function(input_signature=[TEXTS])
    def count(self, words):
        return {"counts": self.table.lookup(words)}


def saved_tally(folder, table):
    tally = Tally(table)
    tf.saved_model.save(tally, folder, {"add": tally.add, "count": tally.count})
    return tally


def assert_tallies(tally, model):
    rng, words = random.Random(0), ["old", "gone", "", *map(str, range(40))]
    for _ in range(30):
        batch = strings(rng.sample(words, rng.randrange(9)))
        assert assert_agree(tally.add, model.signatures["add"], [[batch]]) == 1
        assert assert_agree(tally.count, model.signatures["count"], [[strings(words)]]) == 1


def test_a_mutable_table_is_state_that_signatures_share(tmp_path):
    tally = saved_tally(tmp_path / "model", Mutable(tf.string, tf.int32, 0, name="seen"))
    model = ttf.compile(tmp_path / "model", signature=["add", "count"])
    first = model.get_state()
    assert {name.rpartition("/")[2] for name in first} == {"last", "keys", "values", "slots"}
    assert_tallies(tally, model)

    words = strings([*map(str, range(40))])
    model.save(tmp_path / "model.so", state=True)
    for copy in (ttf.load(tmp_path / "model.so"), pickle.loads(pickle.dumps(model))):
        assert assert_agree(tally.count, copy.signatures["count"], [[words]]) == 1
        assert copy([])[0] == tally.last.numpy()
    for forget in (lambda: model.set_state(first), model.reset_state):
        model(["a"])
        forget()
        assert model.signatures["count"](["old", "a"]).tolist() == [2, 0]

    slots = next(name for name in first if name.endswith("slots"))
    model.set_state({slots: np.int32([7, 0, 0, 0, 0])})
    assert model.signatures["count"](["new"]).tolist() == [0]
    model.set_state({slots: np.int32([])})
    with pytest.raises(ttf.RunError, match="do not belong together"):
        model(["a"])


@slow
def test_a_dense_table_from_a_checkpoint(tmp_path):
    tally = saved_tally(tmp_path, Dense(tf.string, tf.int32, 0, "empty", "deleted", 8))
    with pytest.raises(ttf.UnsupportedError, match="dense hash table"):
        ttf.compile(tally.count)
    # TensorFlow's own dense table may hold a key twice once others have been removed.
    tally = Tally(Mutable(tf.string, tf.int32, 0))
    assert_tallies(tally, ttf.compile(tmp_path, signature=["add", "count"]))


@slow
@pytest.mark.parametrize("target", ["vm", "cuda"])
def test_elsewhere(tmp_path, target):
    tally = saved_tally(tmp_path, Mutable(tf.string, tf.int32, 0))
    with on_the_vm() if target == "vm" else nullcontext(), gpu() if target == "cuda" else nullcontext():
        model = ttf.compile(tmp_path, signature=["add", "count"], target=target.replace("vm", "llvm"))
        assert model.manifest.is_native == (target == "cuda")
        assert_tallies(tally, model)


def test_a_lone_string_result_on_the_vm():
    with on_the_vm():
        assert compiled(lambda x: x[::-1])(["a", "bc"]).tolist() == [b"bc", b"a"]


@slow
def test_a_captured_table_of_vectors_that_a_loop_fills():
    table = Mutable(tf.int64, tf.string, ["?", "??"])
    table.insert(tf.constant([7], tf.int64), [["a", "b"]])

    def fill(ids):
        def step(i):
            table.insert(ids[i : i + 1], table.lookup(ids[i : i + 1] - 1) + "+")
            return [i + 1]

        tf.while_loop(lambda i: i < tf.size(ids), step, [0], parallel_iterations=1)
        return table.lookup(tf.range(12, dtype=tf.int64))

    model = compiled(fill, tf.TensorSpec([None], tf.int64))
    assert assert_agree(fill, model, [[np.int64(ids)] for ids in ([8, 9], [], [3, 10, 4, 8])]) == 3


def test_a_static_table_whose_probes_wrap_round():
    # Of the 13 slots for three keys, these all start at the last.
    keys = np.flatnonzero(hashing._home([np.arange(200, dtype="uint64")], 13) == 12)[:4]
    assert hashing.probing_table(keys[:3])[[-1, 0, 1, 2]].tolist() == [0, 1, 2, -1]
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys[:3], ["a", "b", "c"]), "?")
    assert compiled(table.lookup, tf.TensorSpec([None], tf.int64))(keys).tolist() == [b"a", b"b", b"c", b"?"]
