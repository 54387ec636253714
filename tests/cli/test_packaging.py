"""`--emit header` and `--emit wheel`."""

import base64
import csv
import hashlib
import os
import re
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tests.convert.test_signatures import Learner
from tests.loading.support import DENSE_OF_X, X
from tests.runtime.support import adder, on_the_vm, python
from tests.standalone.support import WARNINGS, run
from tvm_tf_frontend.packaging.header import c_string, header_text
from tvm_tf_frontend.packaging.wheel import write_wheel
from tvm_tf_frontend.runtime.interface import Interface, Signature, TensorSpec
from tvm_tf_frontend.runtime.library import Library

NAMES = [
    '*/\n#error "out"\n/*',
    "ends in \\",
    "??/",
    "a\0" + "1",
    "é\u202e\U0001f600\udc80",
    "/",
    "*",
    "%s\r",
]


@pytest.fixture(scope="module")
def library(files):
    return Library.read(files / "dense.so")


def with_interface(library, interface):
    return Library(replace(library.manifest, interface=interface), library.weights, library.code)


def test_a_header_from_a_model_or_from_its_library(tvm_tf, files):
    for source in ("pb", "so"):
        assert tvm_tf("compile", files / f"dense.{source}", "--emit", "header", "-o", f"{source}.h").code == 0
    text = Path("so.h").read_text()
    assert text == Path("pb.h").read_text()
    assert re.search(r'inputs\[0\] +"x" +\{kDLFloat, 32, 1\} +\[\?, 3\]\n', text)
    program = '#include "so.h"\n#include "pb.h"\nint main(void) { ttf_model* m; return ttf_open(&m, 1); }'
    run(
        "cc",
        "-std=c99",
        "-pedantic",
        *WARNINGS,
        "-xc",
        "-",
        "-xnone",
        files / "dense.so",
        input=program.encode(),
    )
    run("./a.out")


def test_a_header_lists_every_signature_and_variable(library):
    x, z = TensorSpec("x", "qint8", ("n", None, 2)), TensorSpec("z", "complex128", ())
    signatures = Signature("train", "main", (x, z), (z,)), Signature("infer", "other", (), (x,))
    interface = Interface((x, z), (z,), (TensorSpec("seen", "bool", (4,)),), signatures=signatures)
    text = " ".join(header_text(replace(library.manifest, interface=interface)).split())
    assert (
        'ttf_run(model, "train", inputs, 2, outputs, 1); * inputs[0] "x" {kDLInt, 8, 1} ["n", ?, 2] '
        '* inputs[1] "z" {kDLComplex, 128, 1} [] * outputs[0] "z"'
    ) in text
    assert 'ttf_run(model, "infer", inputs, 0, outputs, 1); * outputs[0] "x"' in text
    assert 'variable "seen" {kDLBool, 8, 1} [4]' in text


def test_names_are_inert_in_a_header_and_can_be_pasted(library, tmp_path):
    def preprocessed(manifest):
        text = header_text(manifest).encode("ascii")
        return run("cc", "-E", "-P", "-trigraphs", *WARNINGS, "-xc", "-", input=text)

    specs = tuple(TensorSpec(name, name, (name,)) for name in NAMES)
    signatures = tuple(Signature(name, "main", specs, specs) for name in NAMES)
    interface = Interface(specs, specs, specs, signatures=signatures)
    machine = replace(library.manifest.machine, features=NAMES)
    awkward = replace(library.manifest, interface=interface, machine=machine)
    assert preprocessed(awkward) == preprocessed(library.manifest)

    writes = "".join(f"fwrite({x}, 1, sizeof {x} - 1, stdout);" for x in map(c_string, NAMES))
    program = f"#include <stdio.h>\nint main(void) {{ {writes} }}".encode()
    run("cc", "-trigraphs", *WARNINGS, "-xc", "-", "-o", tmp_path / "names", input=program)
    assert run(tmp_path / "names") == "".join(NAMES).encode(errors="surrogatepass")


def test_two_wheels_need_only_numpy_and_work_beside_this_package(tvm_tf, files):
    adder([1, 2]).save("adder.so")
    for source, name in [(files / "dense.pb", "My_Dense"), ("adder.so", "adder")]:
        assert tvm_tf("compile", source, "--emit", "wheel", "--name", name, "-o", "dist/").code == 0
    offline = [
        "--quiet",
        "--no-index",
        "--no-deps",
        "--disable-pip-version-check",
        "--root-user-action=ignore",
    ]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", "site", *Path("dist").iterdir())
    script = f"""
        import pickle, sys, numpy
        sys.path.insert(0, "site")
        before = set(sys.modules)
        import My_Dense, adder
        dense, add = My_Dense.load(), pickle.loads(pickle.dumps(adder.load(threads=2, memory_limit=2**20)))
        assert dense({X.tolist()}).tolist() == {DENSE_OF_X.tolist()} and add([1, 1]).tolist() == [2, 3]
        try:
            add([1])
        except adder.UsageError:
            imported = {{name.split(".")[0] for name in set(sys.modules) - before}}
            print(sorted(imported - sys.stdlib_module_names))
        import tvm_tf_frontend as ttf
        print(ttf.load(adder.LIBRARY)([2, 2]), add([3, 3]))
    """
    environment = os.environ | {"PYTHONPATH": str(Path(ttf.__file__).parents[1])}
    assert python(script, env=environment).splitlines() == ["['My_Dense', 'adder']", "[3. 4.] [4. 5.]"]


def test_what_a_wheel_holds(tvm_tf, files):
    arguments = ["compile", files / "dense.so", "--emit", "wheel", "--name", "m", "--wheel-version", "2.10"]
    path, again = (Path(tvm_tf(*arguments, "-o", folder, "--json").json["path"]) for folder in "ab")
    assert path.read_bytes() == again.read_bytes()
    assert re.fullmatch(rf"m-2\.10-py3-none-manylinux_2_\d+_{os.uname().machine}\.whl", path.name)
    with zipfile.ZipFile(path) as archive:
        assert {member.date_time for member in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}
        members = {name: archive.read(name) for name in archive.namelist()}
    *rows, last = csv.reader(members.pop("m-2.10.dist-info/RECORD").decode().splitlines())
    assert [row[0] for row in rows] == list(members) and last == ["m-2.10.dist-info/RECORD", "", ""]
    for name, digest, size in rows:
        expected = base64.urlsafe_b64encode(hashlib.sha256(members[name]).digest()).decode().rstrip("=")
        assert (digest, int(size)) == (f"sha256={expected}", len(members[name]))
    assert members["m/compiled-model.so"] == (files / "dense.so").read_bytes()
    assert (
        members["m/runtime/model.py"]
        == Path(ttf.__file__).with_name("runtime").joinpath("model.py").read_bytes()
    )
    assert [name for name in members if re.search(r"/(vm|c)/|host\.py", name)] == []


@pytest.mark.parametrize(("dtype", "needed"), [("float32", ["numpy"]), ("bfloat16", ["numpy", "ml_dtypes"])])
def test_a_wheels_dependencies(library, tmp_path, dtype, needed):
    library = with_interface(library, Interface((), (TensorSpec("y", dtype, ()),)))
    metadata = zipfile.Path(write_wheel(library, tmp_path, "m"), "m-1.0.dist-info/METADATA").read_text()
    assert re.findall(r"Requires-Dist: (\w+)", metadata) == needed


@pytest.mark.parametrize(
    "name", ["my-model", "../up", "1st", "_m", "m_", "class", "modèle", "m\n", "m" * 101, "json", "NumPy"]
)
def test_a_bad_name_is_refused_before_the_model_is_read(tvm_tf, name):
    outcome = tvm_tf("compile", "absent.pb", "--emit", "wheel", "--name", name, "-o", "dist")
    assert outcome.code == 2 and "cannot name a wheel" in " ".join(outcome.err.split())
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--emit wheel -o dist", "needs the name"),
        ("--emit wheel --name m --wheel-version 1-2 -o dist", "version"),
        ("--emit wheel --name m -o no/dist", "Cannot make the folder"),
        ("--emit header --name m -o m.h", "are for --emit wheel"),
        ("--emit header --target aarch64 -o m.h", "compiled already"),
    ],
)
def test_mistakes_in_the_arguments(tvm_tf, files, arguments, message):
    outcome = tvm_tf("compile", files / "dense.so", *arguments.split())
    assert outcome.code == 2 and message in " ".join(outcome.err.split())


def test_a_model_that_needs_tensorflow_or_the_vm_is_refused(tvm_tf, files):
    ttf.compile(files / "dense.pb", host_ops=["MatMul"]).save("fallback.so")
    with on_the_vm():
        adder([1]).save("vm.so")
    for source, message in [("fallback.so", "without TensorFlow"), ("vm.so", "runs on TVM's VM")]:
        for arguments in ("--emit header -o m.h", "--emit wheel --name m -o ."):
            outcome = tvm_tf("compile", source, *arguments.split())
            assert outcome.code == 4 and message in " ".join(outcome.err.split())
    assert sorted(os.listdir()) == ["fallback.so", "vm.so"]


def test_several_signatures_in_one_library(tvm_tf):
    learner = Learner()
    tf.saved_model.save(learner, "learner", {"infer": learner.infer, "count": learner.count})
    both = "learner", "--signature", "count", "--signature", "infer"
    assert tvm_tf("compile", *both, "-o", "both.so").code == 0
    assert list(ttf.load("both.so").signatures) == ["count", "infer"]
    assert "give --signature once" in tvm_tf("verify", *both).err
