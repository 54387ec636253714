"""Pruning, validation, order, inlining and limits, on graphs written by hand."""

import pytest

from tvm_tf_frontend.errors import GraphError, UnsupportedError
from tvm_tf_frontend.graph.batches import batch
from tvm_tf_frontend.graph.edit import by_name, typed
from tvm_tf_frontend.graph.ir import Graph, Node, Ref
from tvm_tf_frontend.graph.limits import MAX_NESTING
from tvm_tf_frontend.graph.prepare import prepare

X = typed("x", "Placeholder", "float32")
ARG = typed("arg", "_Arg", "float32")


def op(name, *inputs, after=()):
    return typed(name, "Neg", "float32", map(Ref, inputs), after)


def write(name, source, after=()):
    return Node(name, "PrintV2", (Ref(source),), controls=tuple(after), dtypes=(), stateful=True)


def call(name, body, source, after=()):
    stateful = any(node.stateful for node in body.nodes.values())
    dtypes = ("float32",) * len(body.outputs)
    return Node(name, "PartitionedCall", (Ref(source),), {"f": body}, tuple(after), dtypes, stateful)


def model(*nodes, outputs):
    return Graph(by_name([X, *nodes]), ("x",), tuple(map(Ref, outputs)))


def function(*nodes, outputs):
    return Graph(by_name([ARG, *nodes]), ("arg",), tuple(map(Ref, outputs)), name="f")


def test_it_keeps_all_inputs_and_the_source_order_where_that_is_free():
    nodes = [
        op("late", "early"),
        op("free", "x"),
        op("early", "x"),
        op("unused", "missing"),
        write("log", "x"),
    ]
    assert list(prepare(model(*nodes, outputs=["late", "free"])).nodes) == ["x", "free", "early", "late"]
    assert list(prepare(model(op("alone"), outputs=["alone"])).nodes) == ["x", "alone"]


@pytest.mark.parametrize(
    "nodes, words",
    [
        ([op("y", "gone")], "'y' .* dangling input: there is no node named 'gone'"),
        ([op("y", "x", after=["gone"])], "no node named 'gone'"),
        ([typed("y", "Neg", "float32", [Ref("x", 1)])], "reads 'x:1', but that node .* has 1 output"),
        ([op("y", "a"), op("a", "b"), op("b", "x", after=["a"])], "cycle .*: 'b' -> 'a' -> 'b'"),
        (
            [call("y", Graph(by_name([op("c")]), (), (Ref("c"),), name="f"), "x")],
            "passes 1 argument.* 'f' takes 0",
        ),
        ([typed("y", "Exit", "float32", [Ref("x")])], "'y' .Exit. is in no loop"),
    ],
)
def test_an_invalid_graph_is_refused_by_name(nodes, words):
    with pytest.raises(GraphError, match=words):
        prepare(model(*nodes, outputs=["y"]))


def test_calls_keep_their_effects_in_order_and_lose_their_unused_results():
    inner = function(write("log", "arg"), op("used", "arg"), op("unused", "arg"), outputs=["used", "unused"])
    outer = function(call("inner", inner, "arg"), outputs=["inner"])
    nodes = [call("b", outer, "x", after=["a"]), call("a", outer, "x"), op("b/inner/used", "b")]
    graph = prepare(model(*nodes, outputs=["b/inner/used"]))
    names = [name for name, node in graph.nodes.items() if node.op != "NoOp"]
    assert names == ["x", "a/inner/log", "b/inner/log", "b/inner/used_1", "b/inner/used"]
    assert graph.effects == ("a/inner/log", "b/inner/log")
    assert graph.nodes["b/inner/log"].controls == ("b/begin",)
    assert graph.nodes["b/begin"].controls == ("a",)


def test_a_long_chain_needs_no_recursion():
    nodes = [op(f"n{i}", f"n{i - 1}" if i else "x") for i in reversed(range(20_000))]
    assert list(prepare(model(*nodes, outputs=["n19999"])).nodes)[-2:] == ["n19998", "n19999"]


def nested_calls(depth, width):
    body = function(op("y", "arg"), outputs=["y"])
    for _ in range(depth - 1):
        calls = [call(f"c{i}", body, f"c{i - 1}" if i else "arg") for i in range(width)]
        body = function(*calls, outputs=[calls[-1].name])
    return model(call("y", body, "x"), outputs=["y"])


def test_limits_on_nesting_and_size():
    assert len(prepare(nested_calls(MAX_NESTING, 1)).nodes) == 2
    with pytest.raises(UnsupportedError, match=f"more than {MAX_NESTING} loops, branches and calls deep"):
        prepare(nested_calls(MAX_NESTING + 1, 1))
    with pytest.raises(UnsupportedError, match="nodes once its calls are inlined"):
        prepare(nested_calls(40, 2))


def test_a_batch_is_split_only_where_a_path_leaves_it_and_comes_back():
    before = {"a": [], "b": ["a"], "c": ["b"], "d": [], "e": ["d"], "f": ["a", "e"], "g": ["c", "f"]}
    assert batch(before, dict.fromkeys("acefg", "host")) == [["a", "e", "f"], ["c", "g"]]
