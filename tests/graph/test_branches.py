"""Switch and Merge, however they are wired, become If and Case."""

import itertools

import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.graph.limits import MAX_NESTING

from .support import (
    answers,
    assert_same,
    build,
    check_export,
    nodes_with,
    placeholder,
    prepared,
    scramble,
    v1,
)

RUNS = [{"p": p, "q": q, "x": 2.0} for p, q in itertools.product([False, True], repeat=2)]


def switch(value, predicate):
    return tf.raw_ops.Switch(data=value, pred=predicate)


def merge(*values):
    return tuple(tf.raw_ops.Merge(inputs=values))


def on_inputs(function):
    return lambda: function(placeholder("p", tf.bool), placeholder("q", tf.bool), placeholder("x"))


def guarded_by_control(p, q, x):
    with tf.control_dependencies([tf.identity(switch(p, p)[1])]):
        taken = tf.constant(5.0)
    return merge(taken + x, switch(x, p)[0])


def triggered(p, q, x):
    with tf.control_dependencies([switch(x, p)[1] + 1]):
        trigger = tf.raw_ops.ControlTrigger()
    with tf.control_dependencies([trigger]):
        return x * 3


def checked(p, q, x):
    with tf.control_dependencies([tf.Assert(p | q, ["neither", x])]):
        return x + 1


def three_ways(p, q, x):
    no, yes = switch(x, p)
    return switch(yes, q)[1] + 1, no * 2, switch(yes, q)[0] - 7


def gradient(function):
    return lambda p, q, x: tf.gradients(tf.square(function(p, q, x)), x)


def nested(p, q, x):
    return tf.cond(p, lambda: tf.cond(q & (x > 0), lambda: tf.exp(x) * x, lambda: x * 2), lambda: tf.sin(x))


CASES = {
    "constants": lambda p, q, x: tf.cond(p, lambda: 1.0, lambda: 2.0),
    "nested": nested,
    "one predicate nested": lambda p, q, x: tf.cond(
        p, lambda: tf.cond(p, lambda: x, lambda: -x), lambda: x * 3
    ),
    "one predicate twice": lambda p, q, x: (
        tf.cond(p, lambda: x, lambda: -x) * tf.cond(p, lambda: 2.0, lambda: x)
    ),
    "constant predicate": lambda p, q, x: tf.cond(tf.constant(False), lambda: x + 1, lambda: x * 5),
    "case": lambda p, q, x: v1.case([(p, lambda: x + 1), (q, lambda: x * 5)], default=lambda: x),
    "value index": lambda p, q, x: merge(switch(x, p)[1], switch(x, p)[0] * 2),
    "many inputs": lambda p, q, x: merge(*three_ways(p, q, x)),
    "not exhaustive": lambda p, q, x: merge(*three_ways(p, q, x)[:2]),
    "completed later": lambda p, q, x: merge(merge(*(ways := three_ways(p, q, x))[:2])[0], ways[2]),
    "other predicates": lambda p, q, x: merge(switch(x, p)[1], switch(x * 2, ~p & q)[1]),
    "either order": lambda p, q, x: merge(
        switch(switch(x, p)[1], q)[1] + switch(switch(x * 3, q)[1], p)[1],
        merge(switch(switch(x, q)[0], p)[1], switch(-x, p)[0])[0],
    ),
    "bare switch": lambda p, q, x: switch(x, p)[1] + 1,
    "control only": guarded_by_control,
    "control trigger": triggered,
    "assert": checked,
    "gradient": gradient(nested),
    "second gradient": gradient(lambda p, q, x: gradient(nested)(p, q, x)[0]),
}


@pytest.mark.parametrize("name", CASES)
def test_tensorflow_agrees_with_the_export_and_the_compiled_model(name):
    wanted = check_export(on_inputs(CASES[name]), RUNS)
    graph_def, outputs = build(on_inputs(CASES[name]))
    model = ttf.compile(scramble(graph_def, [*"pqx", *outputs], seed=0), inputs=list("pqx"), outputs=outputs)

    def run(feeds):
        try:
            return list(model.run(feeds).values())
        except ttf.RunError:
            return None

    assert_same(list(map(run, RUNS)), wanted)


@pytest.mark.parametrize(
    "name, ifs, optionals",
    [("nested", 2, 0), ("one predicate nested", 1, 0), ("constant predicate", 0, 0), ("gradient", 4, 1)],
)
def test_no_more_ifs_than_needed_and_optionals_only_between_them(name, ifs, optionals):
    graph = prepared(on_inputs(CASES[name]))
    assert (len(nodes_with(graph, "If")), bool(nodes_with(graph, "OptionalGetValue"))) == (ifs, optionals)


def test_a_merge_of_two_live_inputs_is_an_error():
    graph_def, outputs = build(on_inputs(lambda p, q, x: merge(switch(x, p)[1], switch(-x, q)[1])[0]))
    exported = ttf.export_graph(graph_def, inputs=list("pqx"), outputs=outputs)
    assert answers(exported, outputs, RUNS) == [None, [-2], [2], None]


def test_an_output_that_is_never_alive_is_refused():
    with pytest.raises(ttf.GraphError, match="'out0' is in a branch that is never taken"):
        prepared(on_inputs(lambda p, q, x: tf.add(*switch(x, p))))


@pytest.mark.parametrize("version", [1, 2])
def test_only_the_branch_taken_has_its_effect_and_unread_results_go(version):
    def function(p, q, x):
        total = v1.Variable(0.0, use_resource=version == 2)
        added, _ = tf.cond(p, lambda: (v1.assign_add(total, x) * 0, tf.sin(x)), lambda: (x, x))
        with tf.control_dependencies([added]):
            return total + 0

    assert check_export(on_inputs(function), RUNS, version) == [[0], [0], [2], [4]]
    assert not nodes_with(prepared(on_inputs(function), version), "Sin")


def test_a_reference_variable_is_read_when_its_reader_runs():
    def function(p, q, x):
        total = v1.Variable(1.0, use_resource=False)
        before = total * 1
        with tf.control_dependencies([before]):
            added = v1.assign_add(total, x)
        with tf.control_dependencies([added]):
            return before, total * 1

    assert check_export(on_inputs(function), RUNS[:2]) == [[1, 3], [3, 5]]
    graph_def, outputs = build(on_inputs(function))
    assert ttf.compile(graph_def, outputs=outputs)(2.0) == (1, 3)


@pytest.mark.parametrize("depth", [MAX_NESTING, MAX_NESTING + 1])
def test_the_limit_on_nesting(depth):
    def function():
        x = value = placeholder("x")
        exits = []
        for level in range(depth):
            no, value = switch(value, x > level)
            exits.append(no + level)
        return merge(value, *exits)[0]

    if depth > MAX_NESTING:
        with pytest.raises(ttf.UnsupportedError, match=f"more than {MAX_NESTING}"):
            prepared(function)
    else:
        assert len(nodes_with(prepared(function), "If")) == depth
        ttf.from_tensorflow(build(function)[0], outputs=["out0"])  # The converter's recursion fits too.
