"""Each tutorial checks its own results against TensorFlow's, so it only has to reach its end."""

import os
import runpy
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

import tvm_tf_frontend as ttf
from tvm_tf_frontend.compiler.cuda import toolkit

ROOT = Path(__file__).parents[1]
DEMO, RAY = ROOT / "tutorials/demo.py", ROOT / "tutorials/score_with_ray.py"


@pytest.mark.parametrize(
    "path", sorted(set(ROOT.glob("tutorials/*.py")) - {DEMO, RAY}), ids=lambda path: path.stem
)
def test_tutorial(path, capsys):
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        # A tutorial ends early, with a word on why, where a GPU or a compiler is missing.
        assert not stop.code
    assert capsys.readouterr().out


def test_the_cuda_tutorial_forgives_only_a_missing_nvcc(monkeypatch, capsys):
    failing = toolkit.Toolkit("false", Path(), ("sm_90",))
    tutorial = partial(runpy.run_path, str(ROOT / "tutorials/compile_for_cuda.py"), run_name="__main__")
    monkeypatch.setattr(ttf, "compile", lambda *_, **__: failing.compile("", "sm_90"))
    with pytest.raises(ttf.BuildError, match="nvcc could not compile"):
        tutorial()

    monkeypatch.setattr(toolkit, "_places", list)
    monkeypatch.setattr(ttf, "compile", lambda *_, **__: toolkit.find())
    with pytest.raises(SystemExit):
        tutorial()
    assert "needs nvcc" in capsys.readouterr().out


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_as_a_script():
    """A script's folder comes first on the path, so a tutorial named `cuda` would be imported by TVM."""
    assert "The answer is TensorFlow's" in run(sys.executable, DEMO)


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.skipif(not find_spec("ray"), reason="needs the `ray` extra")
def test_scoring_on_a_local_ray():
    assert "scored 10,000 rows" in run(sys.executable, RAY, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(way, tmp_path):
    """Installs the last commit in a new environment, which borrows the dependencies of this one."""
    environment, python = tmp_path / "venv", tmp_path / "venv/bin/python"
    venv.create(environment, with_pip=False)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (source,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", source)

    (tmp_path / "model.pbtxt").write_text(
        'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'
        'node { name: "y" op: "Square" input: "x" attr { key: "T" value { type: DT_FLOAT } } }'
    )
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(environment / "bin/tvm-tf", "compile", "model.pbtxt", "-o", "model.so", "--shape", "x:[?]", **outside)
    script = "import tvm_tf_frontend as ttf; print(ttf.load('model.so')([2, 3]), ttf.__file__)"
    assert run(python, "-c", script, **outside).startswith(f"[4. 9.] {packages}")
