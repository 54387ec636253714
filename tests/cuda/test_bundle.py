import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from . import emulator


@pytest.fixture(scope="module")
def scripts():
    # Importing the benchmarks sets the process up for measuring CPUs.
    with mock.patch.dict(os.environ):
        from benchmarks.gpu import bundle, run
    return bundle, run


@pytest.fixture(scope="module")
def folder(device, scripts, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle")
    scripts[0].main([str(path), "--models", "algorithms", "--arch", "sm_75"])
    return path


def test_the_runner_tells_right_from_wrong(scripts, folder, tmp_path, capsys):
    assert scripts[1].main([str(folder), "--repeat=1"]) == 0
    assert "algorithms in float32: right" in capsys.readouterr().out
    (tmp_path / "algorithms.float32.so.xz").symlink_to(folder / "algorithms.float32.so.xz")
    *arrays, total = np.load(folder / "algorithms.npz").values()
    np.savez(tmp_path / "algorithms.npz", *arrays, total * 1.01)
    assert scripts[1].main([str(tmp_path), "--repeat=0"]) == 1


def test_a_bundle_needs_only_numpy(device, folder, tmp_path):
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / path.name).symlink_to(path)

    def run(preamble):
        script = f"{preamble}import runpy; runpy.run_path({str(folder / 'run.py')!r}, run_name='__main__')"
        command = [sys.executable, "-S", "-c", script, "--repeat=1"]
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    done = run(emulator.preamble() if device else "")
    assert "right" in done.stdout, done.stderr
    assert done.returncode == 0, done.stderr
    assert device is None or "no GPU" in run("").stderr
