import json
import os
import pty
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import tvm

import tvm_tf_frontend as ttf
from tests.loading.support import DENSE_OF_X, X, check, dense, graph_def, node, v1
from tvm_tf_frontend import api
from tvm_tf_frontend.runtime.profile import Profile

AWKWARD = '[red]é/"a":b\x1b[2J\u202e'


def test_compile_then_run(tvm_tf, files):
    compiled = tvm_tf("compile", files / "dense.pb", "-o", "mon modèle.so", "--input-shapes", "x:[n,3]")
    assert (compiled.code, compiled.err) == (0, "")
    assert "x  float32[n,3]" in compiled.out
    assert tvm_tf("run", "mon modèle.so", "--inputs", files / "x.npz", "-o", "y.npz").code == 0
    np.testing.assert_array_equal(np.load("y.npz")["y"], DENSE_OF_X)
    assert sorted(os.listdir()) == ["mon modèle.so", "y.npz"]


def test_run_takes_arrays_by_position_and_prints(tvm_tf, files):
    np.save("x.npy", X)
    np.savez("x.npz", X)
    for data in ("x.npy", "x.npz"):
        (output,) = tvm_tf("run", files / "dense.so", "-i", data, "--json").json["outputs"]
        assert output == {"name": "y", "dtype": "float32", "shape": [2, 2], "values": DENSE_OF_X.tolist()}
    assert str(DENSE_OF_X) in tvm_tf("run", files / "dense.so", "-i", "x.npy").out


def test_names_are_printed_as_text_and_stored_as_they_are(tvm_tf, write_graph, files):
    proto = graph_def(dense)
    node(proto, "y").name = AWKWARD
    node(proto, "product").name = node(proto, AWKWARD).input[0] = "file"
    path = write_graph(proto)
    outcomes = [
        tvm_tf("compile", path, "-o", "m.so", "--outputs", f"{AWKWARD},file"),
        tvm_tf("inspect", "m.so"),
        tvm_tf("verify", path),
        tvm_tf("run", "m.so", "--inputs", files / "x.npz", "-o", "y.npz"),
        tvm_tf("inspect", path, "--outputs", f"{AWKWARD}?"),
    ]
    for outcome in outcomes:
        assert r'[red]é/"a":b\x1b[2J\u202e' in outcome.out + outcome.err
        assert "\x1b" not in outcome.out + outcome.err
    assert [outcome.code for outcome in outcomes] == [0, 0, 0, 0, 2]
    assert np.load("y.npz").files == [AWKWARD, "file"]


def test_names_are_escaped_in_what_python_prints():
    name = f"{AWKWARD}\n"
    proto = graph_def(dense)
    node(proto, "y").name = name
    node(proto, "x").name = node(proto, "product").input[0] = f"x{name}"
    model = ttf.compile(proto, shape={f"x{name}": [name, 3]})
    assert model.outputs[0].name.startswith(name)
    assert repr(model).isprintable() and repr(model).count(r"\x1b[2J\u202e\n") >= 3
    profile = model.profile({f"x{name}": X}, repeat=1)
    lines = str(profile).split("\n")
    assert len(lines) == 1 + len(profile) and all(map(str.isprintable, lines))
    assert str(Profile([replace(profile[0], name=name, nodes=(name,))])).count(r"\x1b[2J\u202e\n") == 2


def test_emit(tvm_tf, files):
    for name, emit in [("m.py", "relax"), ("m.json", "relax"), ("m.pb", "graphdef"), ("m.pbtxt", "graphdef")]:
        assert (
            tvm_tf("compile", files / "dense.pb", "-o", name, "--emit", emit, "--json").json["emit"] == emit
        )
    with open("m.py") as script, open("m.json") as module:
        assert "R.matmul" in script.read()
        np.testing.assert_array_equal(ttf.build(tvm.ir.load_json(module.read()))(X), DENSE_OF_X)
    for name in ("m.pb", "m.pbtxt"):
        check(name, [X], DENSE_OF_X)


def test_a_portable_target_and_a_cut(tvm_tf, files):
    flags = ["--target", "x86-64-v3", "--inputs", "product:0[-1,2]", "--json"]
    report = tvm_tf("compile", files / "dense.pb", "-o", "m.so", *flags).json
    assert report["target"]["mcpu"] == "x86-64-v3"
    assert report["inputs"] == [{"name": "product:0", "dtype": "float32", "shape": [None, 2]}]


def unknown_op():
    proto = graph_def(dense)
    node(proto, "y").op = "Homemade"
    return proto


@pytest.mark.parametrize(
    ("graph", "flags", "code", "cause"),
    [
        (dense, ["--outputs", "prodcut"], 2, "Did you mean 'product'"),
        (dense, ["--shape", "x:1x3"], 2, "Cannot read the shapes"),
        (dense, ["--target", "abacus"], 2, "is not a target"),
        (dense, ["-o", "nowhere/m.so"], 2, "no folder 'nowhere'"),
        (dense, ["-o", "model.pb"], 2, "would overwrite"),
        (lambda: -v1.placeholder(tf.float32, None, "x"), [], 2, "--shape 'x:["),
        (lambda: None, [], 3, "model.pb'"),
        (dense, ["--shape", "x:[1,5]"], 3, "'product'"),
        (unknown_op(), [], 4, "Homemade"),
    ],
)
def test_a_failure_is_a_sentence_and_leaves_the_old_file(
    tvm_tf, write_graph, tmp_path, graph, flags, code, cause
):
    path = write_graph(graph)
    (tmp_path / "m.so").write_text("old")
    outcome = tvm_tf("compile", path, "-o", "m.so", *flags)
    assert (outcome.code, outcome.out) == (code, "")
    assert outcome.err.startswith("error: ") and cause in outcome.err
    assert (sorted(os.listdir()), (tmp_path / "m.so").read_text()) == (["m.so", "model.pb"], "old")


def test_a_bug_has_a_traceback_only_on_request(tvm_tf, files, monkeypatch):
    monkeypatch.setattr(api, "build", lambda *arguments, **options: 1 / 0)
    outcome = tvm_tf("compile", files / "dense.pb", "-o", "m.so", "--json")
    assert (outcome.code, outcome.json["error"]["type"]) == (70, "ZeroDivisionError")
    assert "TVM_TF_DEBUG=1" in outcome.err and "Traceback" not in outcome.err
    monkeypatch.setenv("TVM_TF_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        tvm_tf("compile", files / "dense.pb", "-o", "m.so")


def test_an_interrupt_leaves_nothing(tvm_tf, files, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "build", interrupt)
    outcome = tvm_tf("compile", files / "dense.pb", "-o", "m.so")
    assert (outcome.code, "Traceback" in outcome.err, os.listdir()) == (130, False, [])


def test_bad_input_to_run(tvm_tf, files, tmp_path):
    library = files / "dense.so"
    np.savez("double.npz", x=X.astype(float))
    np.savez("misnamed.npz", xx=X)
    np.savez("objects.npz", x=np.array([None]))
    (tmp_path / "short.npz").write_bytes((files / "x.npz").read_bytes()[:-30])
    (tmp_path / "short.so").write_bytes(library.read_bytes()[:-100])
    for arguments, code, cause in [
        ([library], 2, "takes 'x' float32[?,3]"),
        ([library, "-i", "double.npz"], 2, "float64"),
        ([library, "-i", "misnamed.npz"], 2, "Did you mean 'x'"),
        ([library, "-i", "objects.npz"], 3, "never unpickled"),
        ([library, "-i", "short.npz"], 3, "not a whole .npz"),
        ([library, "-i", "absent.npz"], 3, "No such file"),
        (["short.so", "-i", files / "x.npz"], 3, "truncated"),
        ([files / "dense.pb", "-i", files / "x.npz"], 3, "tvm-tf compile"),
    ]:
        outcome = tvm_tf("run", *arguments, "-o", "y.npz")
        assert (outcome.code, cause in outcome.err) == (code, True), outcome.err
    assert not os.path.exists("y.npz")


def test_a_failed_check_at_run_time(tvm_tf, write_graph):
    path = write_graph(lambda: tf.math.floordiv(1, v1.placeholder(tf.int32, [], "x"), name="y"))
    tvm_tf("compile", path, "-o", "m.so")
    np.savez("zero.npz", x=np.int32(0))
    outcome = tvm_tf("run", "m.so", "-i", "zero.npz")
    assert outcome.code == 6 and "'y'" in outcome.err


def test_help_and_run_do_not_import_tensorflow(files):
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "tvm_tf_frontend", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "tvm_tf_frontend.cli" in done.stderr and "tensorflow" not in done.stderr
        return done.stdout

    assert "verify" in run("--help")
    assert json.loads(run("run", files / "dense.so", "-i", files / "x.npz", "--json"))["outputs"]


def test_a_terminal_shows_progress_and_no_log_noise(files):
    terminal, stderr = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TF_CPP_MIN_LOG_LEVEL": "0"}
    command = [sys.executable, "-m", "tvm_tf_frontend", "inspect", files / "dense.pb", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment) as process:
        os.close(stderr)
        shown = b""
        with open(terminal, "rb", buffering=0) as screen, pytest.raises(OSError):
            while chunk := screen.read(4096):
                shown += chunk
        assert json.load(process.stdout)["problem"] is None
    assert b"Importing TensorFlow" in shown
    assert b".cc:" not in shown and b"WARNING" not in shown


def test_run_writes_the_parts_of_a_ragged_output_under_both_names(tvm_tf):
    spec = tf.RaggedTensorSpec([None, None])
    ttf.compile(tf.function(lambda x: -x, input_signature=[spec], autograph=False)).save("m.so")
    np.savez("in.npz", x=X[0], x_1=np.array([0, 1, 3]))
    assert tvm_tf("run", "m.so", "-i", "in.npz", "-o", "out.npz").code == 0
    with np.load("out.npz") as results:
        np.testing.assert_equal([results["output_0.values"], results["output_0"]], [-X[0], -X[0]])
