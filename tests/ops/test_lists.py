import numpy as np
import tensorflow as tf

from .dialects import both, in_tf1
from .harness import case, fixed, floats, ints, seed, table

seed(__name__)
ops, n, F = tf.raw_ops, np.int32, tf.float32


def listed(x):
    return ops.TensorListFromTensor(tensor=x, element_shape=-1)


def stacked(values, dtype=F):
    return ops.TensorListStack(input_handle=values, element_shape=-1, element_dtype=dtype)


def item(values, index, shape=-1):
    return ops.TensorListGetItem(input_handle=values, index=index, element_shape=shape, element_dtype=F)


def put(values, index, value, **options):
    return ops.TensorListSetItem(input_handle=values, index=index, item=value, **options)


def reserved(count, shape=-1):
    return ops.TensorListReserve(element_shape=shape, num_elements=count, element_dtype=F)


def empty():
    return ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=F)


def push(values, value):
    return ops.TensorListPushBack(input_handle=values, tensor=value)


def pop(values):
    return ops.TensorListPopBack(input_handle=values, element_shape=-1, element_dtype=F)


def old_version_is_read_again(x):
    old = put(listed(x), 0, x[1])
    alias = tf.identity(old)
    new = put(old, 0, -x[1])
    return stacked(new), stacked(put(new, 1, x[0])), item(alias, 0), stacked(new)


def initial_list_is_also_invariant(x):
    start = put(listed(x), 0, x[0] * 2)
    _, end = tf.while_loop(
        lambda i, _: i < 3, lambda i, v: (i + 1, put(v, i, item(start, 2 - i))), (0, start)
    )
    return stacked(end)


def branch_writes(x, flag):
    start = put(listed(x), 0, x[1])
    return stacked(tf.cond(flag, lambda: put(start, 1, -x[0]), lambda: start)), stacked(start)


def pushes_and_pops(x, y):
    rest, last = pop(push(push(empty(), x), y))
    return last, stacked(rest), ops.TensorListLength(input_handle=rest)


def ragged(x, lengths):
    return ops.TensorListSplit(tensor=x, element_shape=-1, lengths=lengths)


def concatenated(x, lengths):
    no_dims = tf.zeros([0], tf.int64)
    return ops.TensorListConcatV2(
        input_handle=ragged(x, lengths), element_shape=-1, leading_dims=no_dims, element_dtype=F
    )


def optional(x, flag):
    maybe = tf.cond(flag, lambda: ops.OptionalFromValue(components=[x]), lambda: ops.OptionalNone())
    value = ops.OptionalGetValue(optional=maybe, output_types=[F], output_shapes=[x.shape])
    return ops.OptionalHasValue(optional=maybe), value


def maps(x):
    return tf.map_fn(lambda row: (row * 2, tf.reduce_sum(row)), x, fn_output_signature=(F, F))


def scans(x):
    return tf.scan(lambda total, row: total * 0.5 + row, x, reverse=True)


def scan_gradient(x):
    return tf.gradients(tf.scan(lambda total, row: tf.tanh(total * row), x), x)


def collects(x, count):
    def step(i, array):
        return i + 1, array.write(i, x[: i + 1])

    start = tf.TensorArray(F, 0, dynamic_size=True, infer_shape=False)
    array = tf.while_loop(lambda i, _: i < count, step, (0, start))[1]
    return array.concat(), array.size()


def reads_last_trip(x):
    def step(i, array):
        return i + 1, array.write(i, tf.cond(i > 0, lambda: array.read(i - 1) + x, lambda: x))

    return tf.while_loop(lambda i, _: i < 4, step, (0, tf.TensorArray(F, 4, clear_after_read=False)))[
        1
    ].stack()


def filled(x, count, length=4):
    """By a loop, so that the list is one buffer."""
    start = ops.TensorListReserve(element_shape=-1, num_elements=length, element_dtype=x.dtype)
    return tf.while_loop(lambda i, _: i < count, lambda i, v: (i + 1, put(v, i, x[i])), (0, start))[1]


def filled_list_is_read_again(x, count):
    old = filled(x, count)
    first, whole = item(old, 0), stacked(old)
    with tf.control_dependencies([first, whole]):
        new = put(old, 0, -x[1])
    return first + item(new, 0), whole + stacked(new), stacked(put(new, 3, x[0])), stacked(new)


def filled_list_takes_another_shape(x, count):
    values = put(filled(x, count), 0, x[:, 0])
    return item(values, 0), item(values, 1), item(values, 3, [5])


def unwritten_element_has_the_shape_asked_for(x, count):
    return item(
        put(ops.TensorListReserve(element_shape=-1, num_elements=count, element_dtype=F), 0, x[0]), 1, [5]
    )


def filled_list_is_changed(x, count):
    rest, last = pop(push(ops.TensorListResize(input_handle=filled(x, count), size=3), x[0] * 2))
    return stacked(rest), last


def fills_in_nested_loops(x, count):
    def inner(i, j, values):
        return j + 1, tf.cond(j > i, lambda: values, lambda: put(values, 2 * i + j, x[i] * x[j]))

    def outer(i, values):
        return i + 1, tf.while_loop(lambda j, _: j < 2, lambda j, v: inner(i, j, v), (0, values))[1]

    return stacked(tf.while_loop(lambda i, _: i < count, outer, (0, reserved(6)))[1])


def lists_change_places(x, count):
    def step(i, a, b):
        return i + 1, put(b, i, x[i]), put(a, 0, item(b, 0, [2]) - x[i])

    return [*map(stacked, tf.while_loop(lambda i, *_: i < count, step, (0, reserved(3), reserved(3)))[1:])]


def splits(x, lengths):
    return tf.TensorArray(F, 3, infer_shape=False).split(x, lengths).read(2)


def closes(x):
    array = tf.TensorArray(F, 1).write(0, x)
    value = array.read(0)
    with tf.control_dependencies([value]), tf.control_dependencies([array.close()]):
        return tf.identity(value)


def uses_stack(x):
    handle = ops.StackV2(max_size=-1, elem_type=F)
    with tf.control_dependencies([ops.StackPushV2(handle=handle, elem=x)]):
        value = ops.StackPopV2(handle=handle, elem_type=F)
    with tf.control_dependencies([value]), tf.control_dependencies([ops.StackCloseV2(handle=handle)]):
        return tf.identity(value)


X = floats(3, 2)
CASES = [
    *(case("TensorListFromTensor", lambda x: stacked(listed(x), x.dtype), x) for x in (X, ints(1, 2))),
    case("TensorListGetItem", lambda x, i: item(listed(x), i), X, n(2)),
    case("TensorListGetItem", lambda x, i: item(listed(x), i), X, n(3), raises=True),
    case("TensorListGetItem", lambda i: item(reserved(2), i), n(0), label="unwritten", raises=True),
    case("TensorListReserve", lambda x, k: stacked(put(reserved(k), 1, x)), X, n(3)),
    case("TensorListReserve", lambda k, s: stacked(reserved(k, s)), n(2), fixed([3, 1])),
    case("TensorListSetItem", old_version_is_read_again, X),
    case("TensorListSetItem", initial_list_is_also_invariant, X),
    case("TensorListSetItem", branch_writes, X, np.True_),
    case(
        "TensorListSetItem",
        lambda x, i: stacked(put(listed(x), i, x[0], resize_if_index_out_of_bounds=True)),
        X,
        n(4),
    ),
    case("TensorListSetItem", lambda x, i: stacked(put(listed(x), i, x[0])), X, n(3), raises=True),
    *(
        case(op, pushes_and_pops, X, floats(4, 1))
        for op in ("EmptyTensorList", "TensorListPushBack", "TensorListLength")
    ),
    case("TensorListPopBack", lambda x: pop(listed(x))[1], X),
    case("TensorListPopBack", lambda x: pop(listed(x))[1], floats(0, 2), raises=True),
    case("TensorListStack", lambda x, y: stacked(push(push(empty(), x), y)), X, floats(2, 2), raises=True),
    *(
        case(
            "TensorListResize",
            lambda x, k: stacked(ops.TensorListResize(input_handle=listed(x), size=k)),
            X,
            n(k),
        )
        for k in (1, 5)
    ),
    case(
        "TensorListElementShape",
        lambda k: ops.TensorListElementShape(input_handle=reserved(k, [2, -1]), shape_type=tf.int64),
        n(1),
    ),
    case(
        "TensorListGather",
        lambda x, i: ops.TensorListGather(
            input_handle=listed(x), indices=i, element_shape=-1, element_dtype=F
        ),
        X,
        n([2, 0, 2, 1]),
    ),
    case(
        "TensorListScatter",
        lambda x, i: stacked(ops.TensorListScatter(tensor=x, indices=i, element_shape=-1)),
        X,
        n([2, 0, 4]),
    ),
    case(
        "TensorListScatterV2",
        lambda x, i: stacked(ops.TensorListScatterV2(tensor=x, indices=i, element_shape=-1, num_elements=6)),
        X,
        n([2, 0, 4]),
    ),
    case(
        "TensorListScatterIntoExistingList",
        lambda x, i: stacked(
            ops.TensorListScatterIntoExistingList(input_handle=listed(x), tensor=-x[:2], indices=i)
        ),
        X,
        n([3, 0]),
    ),
    case("TensorListSplit", lambda x, k: item(ragged(x, k), 2), floats(6, 2), np.int64([1, 0, 5])),
    case(
        "TensorListSplit", lambda x, k: item(ragged(x, k), 2), floats(6, 2), np.int64([1, 0, 4]), raises=True
    ),
    case("TensorListConcatV2", concatenated, floats(6, 2), np.int64([1, 0, 5])),
    case(
        "TensorListConcat",
        lambda x: ops.TensorListConcat(input_handle=listed(x), element_dtype=F),
        floats(2, 3, 2),
    ),
    *(case(op, optional, X, np.True_) for op in ("OptionalFromValue", "OptionalNone", "OptionalHasValue")),
    case("OptionalGetValue", optional, X, np.False_, raises=True),
    *both("TensorListStack", maps, X, tf1_op="TensorArrayScatterV3"),
    *both("TensorListGetItem", scans, X, tf1_op="TensorArrayReadV3"),
    *both("AddN", scan_gradient, X, tf1_op="TensorArrayGradV3"),
    *both("TensorListConcatV2", collects, floats(4, 2), n(3), tf1_op="TensorArrayConcatV3"),
    *both("TensorListSetItem", reads_last_trip, X, tf1_op="TensorArrayGatherV3"),
    *(
        case("TensorListSetItem", build, X, n(count), label=build.__name__)
        for build, count in [
            (filled_list_is_read_again, 3),
            (filled_list_takes_another_shape, 2),
            (unwritten_element_has_the_shape_asked_for, 2),
            (filled_list_is_changed, 2),
            (fills_in_nested_loops, 3),
            (lists_change_places, 3),
        ]
    ),
    *(
        case("TensorListSetItem", lambda x, k: stacked(filled(x, k), x.dtype), x, n(2), label=x.dtype.name)
        for x in (X > 0, floats(3, dtype="float16"), floats(3, 2, dtype="complex64"))
    ),
    case("TensorListSetItem", lambda x, k: stacked(filled(x, k, 2)), X, n(3), label="overfull", raises=True),
    case("TensorArraySplitV3", in_tf1(splits), floats(6, 2), np.int64([1, 2, 3])),
    case("TensorArrayCloseV3", in_tf1(closes), X),
    case("TensorArraySizeV3", in_tf1(lambda k: tf.TensorArray(F, k, dynamic_size=True).size()), n(3)),
    case("TensorArrayV3", in_tf1(lambda k: tf.TensorArray(F, k, element_shape=[2]).stack()), n(3)),
    case(
        "TensorArrayWriteV3",
        in_tf1(lambda x, i: tf.TensorArray(F, 2).write(1, x).write(i, x).read(1)),
        X,
        n(1),
        raises=True,
    ),
    *(case(op, uses_stack, X) for op in ("StackV2", "StackPushV2", "StackPopV2", "StackCloseV2")),
]

test_op = table(CASES)
