"""Differential tests from tables of cases: TensorFlow against the compiled model.

A family's file lists its cases and ends with `test_op = table(CASES)`. Operands are fed through
placeholders, so that nothing is folded. Cases are compiled in batches, which is many times faster
than one by one; a batch that fails is split, so that the blame falls on the right case.
"""

import contextlib
import itertools
import zlib
from collections import Counter
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tvm
import tvm_ffi
from tvm import relax

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cpu import function, general
from tvm_tf_frontend.runtime.interface import ATTRIBUTE, Interface, as_results
from tvm_tf_frontend.runtime.vm import tensors
from tvm_tf_frontend.tf import oracle
from tvm_tf_frontend.tf.values import as_array

BATCH = 24
TOLERANCE = {
    "float16": 4e-3,
    "bfloat16": 2**-7,  # one unit in the last place
    "float32": 2e-5,
    "float64": 1e-10,
    "complex64": 2e-5,
    "complex128": 1e-10,
}
# The absolute tolerance is the relative one, except here. bfloat16 is computed in float32, and has its range.
ABSOLUTE = {"bfloat16": TOLERANCE["float32"]}

# (engine, whether dims are unknown). `stock` is plain tvm.compile, and `threads` is `on_two_threads`.
MODES = {
    "known": ("llvm", False),
    "unknown": ("llvm", True),
    "threads": ("threads", False),
    "stock-unknown": ("stock", True),
    "stock-known": ("stock", False),
}
# In these modes so many of an op's cases run by default, and the rest are slow. `unknown` runs them all.
QUICK_CASES = {"known": 2, "stock-unknown": 1, "stock-known": 0, "threads": 0}
# Not slow on two threads: an op for each way in which the kernels share out their work.
THREADED_OPS = {
    *("MatMul", "BatchMatMulV2", "Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"),
    *("Sum", "Softmax", "Transpose", "GatherV2", "ResizeBilinear"),
}

_rng = np.random.default_rng(0)


def floats(*shape, low=-2.0, high=2.0, dtype="float32"):
    """Uniform values; complex ones for a complex dtype."""
    values = _rng.uniform(low, high, shape)
    if dtype.startswith("complex"):
        values = values + 1j * _rng.uniform(low, high, shape)
    return np.asarray(values).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def ints(*shape, low=-9, high=10, dtype="int32"):
    return np.asarray(_rng.integers(max(low, 0) if dtype.startswith("u") else low, high, shape)).astype(dtype)


def bools(*shape):
    return np.asarray(_rng.random(shape) < 0.5)


def strings(values):
    """`str` is encoded."""
    encode = np.frompyfunc(lambda text: text.encode() if isinstance(text, str) else text, 1, 1)
    return np.array(encode(np.array(values, object)), object)


def seed(name):
    """Call before a table, so that its values do not depend on which files were imported first."""
    global _rng
    _rng = np.random.default_rng(zlib.crc32(name.encode()))


@dataclass(frozen=True)
class Fixed:
    """An operand that is fed, but whose shape is always known: a list of sizes or axes, say."""

    value: np.ndarray


def fixed(value, dtype=None):
    return Fixed(np.asarray(value, dtype or (None if isinstance(value, np.ndarray) else "int32")))


@dataclass(eq=False)
class Case:
    """`build(*placeholders)` makes the graph; `op` must be in it."""

    op: str
    build: object
    operands: tuple
    label: str = ""
    # TensorFlow raises on these operands, and so must we: when converting, or else when running.
    raises: bool = False
    # Only where the op is ill-conditioned or TensorFlow's own kernel approximates; say which.
    tolerance: float | None = None
    # In place of comparing values, for random ops: `check(ours, tensorflows)`, each a list of arrays.
    check: object = None
    # What TensorFlow runs in place of `build`, where its CPU kernel is missing or rounds at every step.
    reference: object = None
    results: dict = field(default_factory=dict)

    @property
    def arrays(self):
        return [np.asarray(x.value if isinstance(x, Fixed) else x) for x in self.operands]

    def shapes(self, unknown):
        pairs = zip(self.operands, self.arrays, strict=True)
        return [[None] * a.ndim if unknown and not isinstance(x, Fixed) else a.shape for x, a in pairs]


def case(op, build, *operands, **options):
    return Case(op, build, operands, **options)


def raw(op, *, label="", raises=False, tolerance=None, check=None, **arguments):
    """A case of `tf.raw_ops.<op>`. Arrays and `fixed` values, in lists too, are fed; the rest is constant."""

    def is_fed(value):
        return isinstance(value, np.ndarray | np.generic | Fixed)

    def build(*placeholders):
        fed = iter(placeholders)
        filled = tf.nest.map_structure(lambda value: next(fed) if is_fed(value) else value, arguments)
        return getattr(tf.raw_ops, op)(**filled)

    operands = tuple(filter(is_fed, tf.nest.flatten(arguments)))
    return Case(op, build, operands, label, raises, tolerance, check)


def table(cases):
    """The test of every case, in every mode. `pytest -k Conv2D` selects an op's."""
    seen = Counter()

    def number(case):
        seen[case.op] += 1
        return seen[case.op]

    def parameter(mode, case, number):
        is_quick = number <= QUICK_CASES.get(mode, number) or (mode == "threads" and case.op in THREADED_OPS)
        name = f"{mode}-{case.op}-{case.label or number}"
        return pytest.param(mode, case, id=name, marks=[pytest.mark.slow] * (not is_quick))

    numbered = [(case, number(case)) for case in cases]

    @pytest.mark.parametrize(
        ("mode", "case"), [parameter(mode, *pair) for mode in MODES for pair in numbered]
    )
    def test_op(request, mode, case):
        if case.raises:
            return check_raises(case, *MODES[mode])
        if mode not in case.results:
            _run_batch(_batch_from(case, mode, request), mode)
        outcome = case.results.pop(mode)
        if isinstance(outcome, Exception):
            raise outcome
        (case.check or (lambda got, want: assert_same(got, want, case.tolerance)))(*outcome)

    test_op.cases = cases
    return test_op


def _batch_from(first, mode, request):
    """The case, and those that pytest is going to run next in the same mode."""
    items = request.session.items
    later = items[items.index(request.node) + 1 :]
    same_table = itertools.takewhile(lambda item: item.function is request.function, later)
    cases = (item.callspec.params["case"] for item in same_table if item.callspec.params["mode"] == mode)
    return [first, *itertools.islice((case for case in cases if not case.raises), BATCH - 1)]


def _run_batch(cases, mode):
    try:
        for case, outcome in zip(cases, run_cases(cases, *MODES[mode]), strict=True):
            case.results[mode] = outcome
    except Exception as error:
        if len(cases) == 1:
            cases[0].results[mode] = error
        else:
            _run_batch(cases[: len(cases) // 2], mode)
            _run_batch(cases[len(cases) // 2 :], mode)


def run_cases(cases, engine, unknown):
    """For each case, our outputs and TensorFlow's."""
    graph, feeds, outputs = _graph_of(cases, unknown)
    runnable = _graph_of(cases, unknown, references=True) if any(c.reference for c in cases) else None
    expected = _run_tensorflow(*runnable or (graph, feeds, outputs))
    actual = iter(run_compiled(graph.as_graph_def(), feeds, list(itertools.chain(*outputs)), engine))
    return [
        (
            [next(actual) for _ in group],
            [np.asarray(x, object if isinstance(x, bytes) else None) for x in group],
        )
        for group in expected
    ]


def check_raises(case, engine, unknown):
    # TensorFlow may refuse to build the graph for known shapes, so they are given only to us.
    graph, feeds, outputs = _graph_of([case], unknown=True)
    with pytest.raises(tf.errors.OpError):
        _run_tensorflow(graph, feeds, outputs)
    shape = dict(zip(feeds, case.shapes(unknown), strict=True))
    with pytest.raises(
        ttf.Error if engine != "stock" else (ttf.Error, RuntimeError), match="node '"
    ) as error:
        run_compiled(graph.as_graph_def(), feeds, outputs[0], engine, shape=shape)
    assert not isinstance(error.value, NotImplementedError), error.value


def _graph_of(cases, unknown, references=False):
    feeds, outputs = {}, []
    with tf.Graph().as_default() as graph:
        for number, case in enumerate(cases):
            first_node = len(graph.get_operations())
            with tf.name_scope(f"case{number}"):
                placeholders = [
                    tf.compat.v1.placeholder(array.dtype, shape)
                    for array, shape in zip(case.arrays, case.shapes(unknown), strict=True)
                ]
                build = (references and case.reference) or case.build
                outputs.append([tf.identity(x).name for x in tf.nest.flatten(build(*placeholders))])
            feeds.update({p.name: as_array(x) for p, x in zip(placeholders, case.arrays, strict=True)})
            assert references or case.op in _ops_in(graph, first_node), f"the case has no {case.op} node"
    return graph, feeds, outputs


def _ops_in(graph, first_node):
    inner = (
        node.op for function in graph._functions.values() for node in function.cached_definition.node_def
    )
    return itertools.chain((operation.type for operation in graph.get_operations()[first_node:]), inner)


def _run_tensorflow(graph, feeds, outputs):
    config = oracle.config()
    config.intra_op_parallelism_threads = config.inter_op_parallelism_threads = 1
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        session.run(graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS))
        return session.run(outputs, feeds)


@contextlib.contextmanager
def on_two_threads():
    """Yields options for `compile`. The cases are too small to be worth a second thread, so any work is."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (function, general):
            patch.setattr(module, "WORTH_THREADS", 0)
        yield {"threads": 2}


def run_compiled(graph_def, feeds, outputs, engine, **options):
    if engine == "threads":
        with on_two_threads() as threaded:
            return run_compiled(graph_def, feeds, outputs, "llvm", **options | threaded)
    options |= {"inputs": list(feeds), "outputs": outputs}
    if engine != "stock":
        model = ttf.compile(graph_def, target=engine, **options)
        assert model.manifest.is_native
        results = model.run(feeds)
        return [results[name] for name in outputs]
    module, _ = ttf.from_tensorflow(graph_def, **options)
    vm = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    returned = vm["main"](
        *(tensors.from_numpy(np.asarray(array)) for array in feeds.values()), *_first_state(vm, module)
    )
    results = as_results(returned, tvm_ffi.Array, len(outputs) + len(_interface(module).state))
    return [
        tensors.to_numpy(x, spec.dtype) for x, spec in zip(results, _interface(module).outputs, strict=False)
    ]


def _first_state(vm, module):
    return vm["initial_state"]() if _interface(module).state else ()


def _interface(module):
    return Interface.from_json(str(module.attrs[ATTRIBUTE]))


def assert_same(actual, expected, tolerance=None):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for got, want in zip(actual, expected, strict=True):
        if want.dtype.name not in TOLERANCE:
            np.testing.assert_array_equal(got, want)
        else:
            wide = "complex128" if want.dtype.kind == "c" else "float64"
            limit = tolerance or TOLERANCE[want.dtype.name]
            absolute = tolerance or ABSOLUTE.get(want.dtype.name, limit)
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol=limit, atol=absolute)
