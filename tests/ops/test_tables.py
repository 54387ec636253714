"""Lookup tables within one call. tests/text/test_tables.py covers what outlives a call."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from .harness import case, floats, ints, seed, strings, table

seed(__name__)
ops, i64 = tf.raw_ops, np.int64
_names = (f"table{number}" for number in itertools.count())
WORDS, IDS = strings(["a", "", "long enough for two words", "a", "b"]), i64([5, -1, 2**40, 5, 6])


def static(op, keys, values, queries, default):
    def build(queries, default):
        known = tf.compat.v1.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(keys, values), values[0]
        )
        handle = known.resource_handle
        return ops.LookupTableFindV2(table_handle=handle, keys=queries, default_value=default), known.size()

    return case(op, build, queries, default)


def changed(op, make, keys, values, version="V2", **attributes):
    """Insert all, remove the second, and look all up."""

    def build(keys, values):
        dtypes = {"value_dtype": values.dtype} | ({} if "Dense" in make else {"key_dtype": keys.dtype})
        handle = getattr(ops, make)(shared_name=next(_names), **dtypes, **attributes)
        done = getattr(ops, f"LookupTableInsert{version}")(table_handle=handle, keys=keys, values=values)
        with tf.control_dependencies([done]):
            done = ops.LookupTableRemoveV2(table_handle=handle, keys=keys[1:2]) if version else done
        with tf.control_dependencies([done]):
            found = getattr(ops, f"LookupTableFind{version}")(
                table_handle=handle, keys=keys[::-1], default_value=values[2]
            )
            return found, getattr(ops, f"LookupTableSize{version}")(table_handle=handle)

    return case(op, build, keys, values)


def round_trip(op, version):
    def build(keys, values):
        make, export = (getattr(ops, name + version) for name in ("MutableHashTable", "LookupTableExport"))
        handle = make(key_dtype=tf.int64, value_dtype=tf.string, shared_name=next(_names))
        done = getattr(ops, f"LookupTableImport{version}")(table_handle=handle, keys=keys, values=values)
        with tf.control_dependencies([done]):
            pairs = export(table_handle=handle, Tkeys=tf.int64, Tvalues=tf.string)
        return [tf.gather(part, tf.argsort(pairs[0])) for part in pairs]

    return case(op, build, IDS, WORDS)


def dense(keys, values, empty, deleted, **options):
    made = changed(
        "MutableDenseHashTableV2", "MutableDenseHashTableV2", keys, values, empty_key=empty,
        deleted_key=deleted, value_shape=values.shape[1:], initial_num_buckets=4,
    )  # fmt: skip
    made.raises = options.get("raises", False)
    return made


CASES = [
    static("LookupTableFindV2", ["a", "b", ""], [1.5, 2.5, 3.5], WORDS.reshape(5, 1), floats()),
    static("LookupTableFindV2", i64([5, 6]), ["five", ""], IDS, strings("?")),
    changed("LookupTableRemoveV2", "MutableHashTableV2", WORDS, ints(5)),
    dense(IDS.repeat(2).reshape(5, 2), floats(5), i64([0, 0]), i64([0, 1])),
]

MORE = [
    static("LookupTableFindV2", ["a", "b"], ["x", "yy"], WORDS, WORDS[::-1]),
    static("LookupTableFindV2", i64([5]), i64([6]), IDS, IDS),
    *(changed(op, "MutableHashTableV2", IDS, WORDS) for op in ("MutableHashTableV2", "LookupTableInsertV2")),
    *(
        changed(op, "MutableHashTable", WORDS, floats(5), "")
        for op in ("MutableHashTable", "LookupTableInsert")
    ),
    changed(
        "MutableHashTableOfTensorsV2", "MutableHashTableOfTensorsV2", WORDS, floats(5, 3), value_shape=[3]
    ),
    changed(
        "MutableHashTableOfTensors", "MutableHashTableOfTensors", IDS, WORDS[:, None], "", value_shape=[1]
    ),
    *(
        round_trip(f"LookupTable{op}{version}", version)
        for op in ("Import", "Export")
        for version in ("", "V2")
    ),
    dense(WORDS, floats(5, 2), "empty", "deleted"),
    dense(WORDS, floats(5), "", "deleted", raises=True),
]

test_op = table(CASES)
test_more = pytest.mark.slow(table(MORE))
