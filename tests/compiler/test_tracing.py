"""The dumps, the verifier and the log of what is slow."""

import re
from dataclasses import replace

import pytest
import tensorflow as tf
from tvm import tirx

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.ir import control, dims, graph, scalar, verifier
from tvm_tf_frontend.compiler.passes import rewrite

from ..ops.harness import floats

WEIGHTS = floats(3, 3)


@tf.function(input_signature=[tf.TensorSpec([None, 3])], autograph=False)
def recurrent(x):
    def step(i, v):
        return i + 1, tf.cond(i > 0, lambda: tf.matmul(v, WEIGHTS, name="product") * 2, lambda: tf.cumsum(v))

    return tf.while_loop(lambda i, _: i < 4, step, (0, x), name="rnn")[1]


def test_every_stage_is_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path / "new"))
    ttf.compile(recurrent)
    files = {path.name.partition("-")[2]: path.read_text() for path in sorted((tmp_path / "new").iterdir())}
    stages = [name.split(".")[1] for name in files if name.startswith("main.")]
    assert " ".join(stages) == (
        "import growth caches attention decompose canonicalise fold subsample narrow "
        "operands lower merge tie fuse"
    )
    assert all(f"{node}(" in files["main.import.ir"] for node in ("While", "If", "MatMul", "OpaqueKernel"))
    assert files["main.fold.ir"].startswith("# fold_affine: 1\n")
    assert "Gemm(" in files["main.lower.ir"] and "MatMul(" not in files["main.lower.ir"]
    assert "= gemm_" in files["main.fuse.ir"] and "/product'" in files["main.fuse.ir"]


def test_halves_and_softmax_reach_the_compiler_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path))
    signature = [tf.TensorSpec([2, 3], tf.float16)]
    ttf.compile(
        tf.function(lambda x: tf.nn.softmax(x @ WEIGHTS.astype("float16")), input_signature=signature)
    )
    imported, decomposed = (next(tmp_path.glob(f"*.{x}.ir")).read_text() for x in ("import", "decompose"))
    assert "Softmax(" in imported and "float16[3, 3] = Constant(" in imported
    assert decomposed.startswith("# widen_operands: 1\n# softmax: 1\n") and "Softmax(" not in decomposed


def test_the_code_is_dumped_though_the_cache_has_it(tmp_path, monkeypatch):
    ttf.compile(recurrent)
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path))
    ttf.compile(recurrent)
    assert any("def gemm_" in path.read_text() for path in tmp_path.glob("*.tir"))
    assert any(re.search(r"^_?gemm_\w+:", path.read_text(), re.MULTILINE) for path in tmp_path.glob("*.s"))


def test_a_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVM_TF_DUMP", str(tmp_path / "file"))
    with pytest.raises(ttf.UsageError, match="TVM_TF_DUMP"):
        ttf.compile(recurrent)


def test_a_missed_fast_path_is_logged(caplog):
    def function(x, filters):
        return tf.cumsum(tf.nn.conv2d(x, filters, 1, "SAME", name="layer"))

    signature = [tf.TensorSpec([1, 4, 4, 2]), tf.TensorSpec([3, 3, 2, 2])]
    with caplog.at_level("INFO", "tvm_tf_frontend"):
        ttf.compile(tf.function(function, input_signature=signature))
    assert "'layer' does not use Winograd: its weights are not constant" in caplog.text
    assert "'tf_scan_sum' is neither fused nor vectorised" in caplog.text


def test_the_verifier_runs_after_each_pass(monkeypatch):
    def breaks(node, readers):
        return replace(node, dtype="float64") if isinstance(node, graph.Map) else None

    monkeypatch.setattr(rewrite, "_fold_padding", breaks)
    with pytest.raises(AssertionError, match=r"(?s)invalid after fold:.*has a body of dtype float32"):
        ttf.compile(recurrent)


X = graph.Input((2, 3), "float32", (), object())
DOUBLED = graph.compute((2, 3), lambda i, j: scalar.apply("mul", graph.read(X, [i, j]), 2))
UNKNOWN = dims.from_tir(tirx.Var("n", "int64"))


def region(*nodes, parameters=(X,)):
    return control.Region(parameters, [*nodes, control.Yield((), "", nodes[-1:], ())])


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (region(DOUBLED, X), "comes before one of its inputs"),
        (region(X, DOUBLED, parameters=()), "neither a parameter nor an earlier result"),
        (region(X, graph.Reshape((5,), "float32", (X,))), "changes the number of elements"),
        (region(X, graph.Reshape((UNKNOWN,), "float32", (X,))), "symbol that is not defined"),
        (region(X, replace(DOUBLED, shape=(3, 2))), "an axis that is not its own"),
        (region(X, replace(DOUBLED, inputs=())), "an input that it does not have"),
        (region(X, graph.MatMul((2, 3), "float32", (X, X))), "inner dims that differ"),
        (region(X, control.Block((), "", (), (region(X),), results=(X,))), "its regions' parameters"),
        (region(X, control.Block((), "", (X,), (region(X),))), "what a region yields"),
        (control.Region((X,), [X]), "does not end with a Yield"),
    ],
)
def test_the_verifier_finds(broken, fault):
    assert not [*verifier.faults(region(X, DOUBLED))]
    (found,) = verifier.faults(broken)
    assert fault in found
