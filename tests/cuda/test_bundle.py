import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from ..loading.support import graph_def, v1
from . import emulator


@pytest.fixture(scope="module")
def scripts():
    # Importing the benchmarks sets the process up for measuring CPUs.
    with mock.patch.dict(os.environ):
        from benchmarks.gpu import bundle, run
    return bundle, run


def unpacked(folder):
    with tarfile.open(folder / "models.tar.xz") as archive:
        archive.extractall(folder / "unpacked", filter="data")
    return sorted(map(str, folder.glob("unpacked/*.so")))


@pytest.fixture(scope="module")
def folder(device, scripts, tmp_path_factory):
    """A bundle of one recorded case, whose second run raises."""
    path = tmp_path_factory.mktemp("bundle")
    (case := path / "cases/pick").mkdir(parents=True)
    graph = graph_def(lambda: tf.gather([1.0, 2.0], v1.placeholder(tf.int32, [2], "k"), name="y"))
    (case / "graph.pb").write_bytes(graph.SerializeToString())
    meta = {"inputs": ["k"], "outputs": ["y"], "shapes": [[2]], "runs": 2, "rtol": 1e-5, "atol": 0}
    (case / "case.json").write_text(json.dumps(meta))
    np.savez(
        case / "values.npz",
        run0_in0=np.int32([1, 0]),
        run0_out0=np.float32([2, 1]),
        run1_in0=np.int32([0, 2]),
    )
    scripts[0].main([str(path), "--models", "--cases", str(path / "cases"), "--arch", "sm_75"])
    return path


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "right"),
        ({"run0_out0": np.float32([2, 1.001])}, "WRONG in run 0"),
        ({"run1_in0": np.int32([0, 0])}, "WRONG in run 1"),
        ({"run0_in0": np.int32([5, 0])}, "FAILS in run 0"),
    ],
)
def test_the_runner_tells_right_from_wrong(scripts, folder, capsys, change, verdict):
    libraries = unpacked(folder)
    np.savez(folder / "unpacked/pick.npz", **dict(np.load(folder / "unpacked/pick.npz")) | change)
    assert scripts[1].main(["--only", *libraries]) == bool(change)
    assert f"pick in float32: {verdict}" in capsys.readouterr().out


def test_a_bundle_needs_only_numpy_and_writes_one_report(device, folder, tmp_path):
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / path.name).symlink_to(path)
    # It stands for the sanitizer, and finds a fault with one tool.
    stand_in = f'#!{shutil.which("sh")}\ntool=$2; shift 4; "$@" && [ $tool != racecheck ]\n'
    (tmp_path / "compute-sanitizer").write_text(stand_in)
    (tmp_path / "compute-sanitizer").chmod(0o755)

    def run(preamble):
        (tmp_path / "sitecustomize.py").write_text(preamble)
        environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PATH": str(tmp_path)}
        python = Path(sys.executable).resolve()  # outside the virtual environment
        done = subprocess.run([python, folder / "run.py"], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 1, done.stderr
        return (tmp_path / "report.txt").read_text()

    report = run(emulator.preamble() if device else "")
    assert "pick in float32: right" in report and "memcheck: clean" in report and "1 of 4 parts" in report
    assert device is None or "no GPU" in run("")


@pytest.mark.slow
def test_the_small_models_are_right_and_timed(device, scripts, tmp_path, capsys):
    scripts[0].main([str(tmp_path), "--models", "algorithms", "schedules"])
    assert scripts[1].main(["--repeat=1", "--no-peers", "--profile", "--only", *unpacked(tmp_path)]) == 0
    assert capsys.readouterr().out.count("ours from NumPy") == 4
