"""Variables within one call, and tables. tests/convert/test_state.py covers what outlives a call."""

import itertools

import numpy as np
import tensorflow as tf

from .harness import case, fixed, floats, ints, seed, table

seed(__name__)
ops, F = tf.raw_ops, tf.float32
_names = (f"shared{number}" for number in itertools.count())


def after(step, then):
    with tf.control_dependencies([step]):
        return then()


def on_resource(use):
    """`use(handle, *operands)` of a variable that starts as the first operand, and what it then holds."""

    def build(start, *operands):
        handle = ops.VarHandleOp(dtype=start.dtype, shape=start.shape, shared_name=next(_names))
        result = after(ops.AssignVariableOp(resource=handle, value=start), lambda: use(handle, *operands))
        held = after(result, lambda: ops.ReadVariableOp(resource=handle, dtype=start.dtype))
        return [held, result] if tf.is_tensor(result) else held

    return build


def on_ref(use, make=ops.VariableV2):
    def build(start, *operands):
        ref = make(shape=X.shape, dtype=start.dtype, shared_name=next(_names))
        return use(ops.Assign(ref=ref, value=start), *operands)

    return build


def looks_up(queries, default):
    pairs = tf.lookup.KeyValueTensorInitializer(np.int64([5, -1, 2**40, 7, 3]), np.float32([1, 2, 3, 4, 5]))
    static = tf.compat.v1.lookup.StaticHashTable(pairs, 0.0)
    return ops.LookupTableFindV2(
        table_handle=static.resource_handle, keys=queries, default_value=default
    ), static.size()


def looks_up_among(keys):
    def build(queries):
        pairs = tf.lookup.KeyValueTensorInitializer(keys, np.arange(keys.size, dtype="int32"))
        return tf.compat.v1.lookup.StaticHashTable(pairs, -1).lookup(queries)

    return case("LookupTableFindV2", build, np.concatenate([keys, keys + 1, ~keys, keys[:1] * 0]))


def looks_up_by_ref(queries):
    handle = ops.HashTable(key_dtype=tf.int32, value_dtype=tf.int32, shared_name=next(_names))
    filled = ops.InitializeTable(table_handle=handle, keys=[4, 2], values=[40, 20])
    tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS, filled)
    return ops.LookupTableFind(table_handle=handle, keys=queries, default_value=-1), ops.LookupTableSize(
        table_handle=handle
    )


X, Y = floats(4, 3), floats(4, 3)
ROWS, DISTINCT_ROWS, UPDATES = np.int32([3, 0, 3]), np.int32([3, 0, 1]), floats(3, 3, low=0.5)
SCATTERS = ("Update", "Add", "Sub", "Mul", "Min", "Max")


def rows_for(kind):
    return DISTINCT_ROWS if kind == "Update" else ROWS


CASES = [
    *(
        case(op, on_resource(lambda h, y, op=op: getattr(ops, op)(resource=h, value=y)), X, Y)
        for op in ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
    ),
    case(
        "AssignAddVariableOp",
        on_resource(lambda h, y: ops.AssignAddVariableOp(resource=h, value=y)),
        X,
        Y[:1],
        raises=True,
    ),
    *(
        case(op, on_resource(lambda h: ops.VariableShape(input=h)), X)
        for op in ("VarHandleOp", "ReadVariableOp", "VariableShape")
    ),
    case("VarIsInitializedOp", on_resource(lambda h: ops.VarIsInitializedOp(resource=h)), X),
    case(
        "VarIsInitializedOp",
        lambda: ops.VarIsInitializedOp(resource=ops.VarHandleOp(dtype=F, shape=[], shared_name="unset")),
    ),
    case("DisableCopyOnRead", on_resource(lambda h: ops.DisableCopyOnRead(resource=h)), X),
    case(
        "ResourceGather",
        on_resource(lambda h, i: ops.ResourceGather(resource=h, indices=i, dtype=F)),
        X,
        ints(2, 2, low=0, high=4),
    ),
    case(
        "ResourceGather",
        on_resource(lambda h, i: ops.ResourceGather(resource=h, indices=i, dtype=F, batch_dims=1)),
        X,
        ints(4, 2, low=0, high=3),
    ),
    case(
        "ResourceGather",
        on_resource(lambda h, i: ops.ResourceGather(resource=h, indices=i, dtype=F)),
        X,
        np.int32([4]),
        raises=True,
    ),
    case(
        "ResourceGatherNd",
        on_resource(lambda h, i: ops.ResourceGatherNd(resource=h, indices=i, dtype=F)),
        X,
        fixed(ints(5, 2, low=0, high=3)),
    ),
    *(
        case(
            f"ResourceScatter{kind}",
            on_resource(
                lambda h, i, u, kind=kind: getattr(ops, f"ResourceScatter{kind}")(
                    resource=h, indices=i, updates=u
                )
            ),
            X,
            rows_for(kind),
            UPDATES,
        )
        for kind in SCATTERS
    ),
    case(
        "ResourceScatterAdd",
        on_resource(lambda h, i, u: ops.ResourceScatterAdd(resource=h, indices=i, updates=u)),
        X,
        ROWS,
        floats(),
    ),
    *(
        case(
            f"Scatter{kind}",
            on_ref(lambda r, i, u, kind=kind: getattr(ops, f"Scatter{kind}")(ref=r, indices=i, updates=u)),
            X,
            rows_for(kind),
            UPDATES,
        )
        for kind in SCATTERS
    ),
    *(
        case(
            f"ResourceScatterNd{kind}",
            on_resource(
                lambda h, i, u, kind=kind: getattr(ops, f"ResourceScatterNd{kind}")(
                    ref=h, indices=i, updates=u
                )
            ),
            X,
            rows_for(kind)[:, None],
            UPDATES,
        )
        for kind in SCATTERS[:3]
    ),
    *(
        case(
            f"ScatterNd{kind}",
            on_ref(lambda r, i, u, kind=kind: getattr(ops, f"ScatterNd{kind}")(ref=r, indices=i, updates=u)),
            X,
            rows_for(kind)[:, None],
            UPDATES,
        )
        for kind in SCATTERS[:3]
    ),
    *(
        case(op, on_ref(lambda r, y, op=op: getattr(ops, op)(ref=r, value=y)), X, Y)
        for op in ("Assign", "AssignAdd", "AssignSub")
    ),
    case("Assign", on_ref(lambda r, y: ops.Assign(ref=r, value=y)), X, Y[:1], raises=True),
    case("Variable", on_ref(lambda r: r * 2, ops.Variable), X),
    *(
        case(op, on_ref(lambda r: ops.IsVariableInitialized(ref=r)), X)
        for op in ("VariableV2", "IsVariableInitialized")
    ),
    *(
        case(op, looks_up, np.int64([[3, 4, 2**40], [-1, -2, 7]]), np.float32(-9))
        for op in ("HashTableV2", "LookupTableFindV2", "LookupTableSizeV2")
    ),
    looks_up_among(np.int64([7])),
    looks_up_among(np.arange(-2000, 2000, dtype="int64") << 52),
    looks_up_among(np.int32([-(2**31), 2**31 - 1, *range(1, 9000, 3)])),
    *(
        case(op, looks_up_by_ref, np.int32([2, 3, 4]))
        for op in ("HashTable", "LookupTableFind", "LookupTableSize")
    ),
    case(
        "ResourceScatterMax",
        on_resource(lambda h, i, u: ops.ResourceScatterMax(resource=h, indices=i, updates=u)),
        np.float32([1, np.nan, 1]),
        np.int32([0, 1, 2]),
        np.float32([np.nan, 1, 2]),
        label="nan",
    ),
]

test_op = table(CASES)
