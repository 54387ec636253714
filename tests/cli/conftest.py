import json
from typing import NamedTuple

import numpy as np
import pytest

from tests.loading.support import X, dense, graph_def
from tvm_tf_frontend import compile
from tvm_tf_frontend.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def tvm_tf(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("TVM_TF_DEBUG", "FORCE_COLOR", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        monkeypatch.setenv(name, "")  # So that what a command sets is undone.
        monkeypatch.delenv(name)

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture
def write_graph(tmp_path):
    def write(graph, name="model.pb"):
        (tmp_path / name).write_bytes((graph_def(graph) if callable(graph) else graph).SerializeToString())
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with dense.pb, dense.so and x.npz."""
    folder = tmp_path_factory.mktemp("dense")
    (folder / "dense.pb").write_bytes(graph_def(dense).SerializeToString())
    compile(folder / "dense.pb").save(folder / "dense.so")
    np.savez(folder / "x.npz", x=X)
    return folder
