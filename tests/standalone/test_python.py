"""The C runtime's promises, from Python. What concerns a whole process runs in one of its own."""

import gc
from pathlib import Path

import numpy as np
import pytest

import tvm_tf_frontend as ttf

from ..runtime.support import adder, on_the_vm, python
from .support import FOR_EVER, TOTALS, WIDTH

X, SCALE = np.ones([160, WIDTH], "float32"), np.ones(160, "float32")
PROLOGUE = f"""
        import os, signal, sys, threading, time
        import numpy as np, tvm_tf_frontend as ttf
        counter = ttf.load(sys.argv[1] + "/counter.so", threads=3)
        recurrent = ttf.load(sys.argv[1] + "/recurrent.so", threads=3)
        FOR_EVER, x, scale = {FOR_EVER}, np.ones([160, {WIDTH}], "float32"), np.ones(160, "float32")
        signal.alarm(100)
"""


@pytest.fixture
def counter(models):
    return ttf.load(models / "counter.so")


def test_a_timeout_leaves_the_model_and_its_state(counter):
    counter(3, 0)
    with pytest.raises(ttf.RunError, match=r"timeout of 0\.02 s"):
        counter.run({"steps": FOR_EVER, "index": 0}, timeout=0.02)
    assert counter.get_state()["calls"] == 1
    assert counter(10_000, 0) == 10_003, "the timeout was that call's alone"


def test_a_memory_limit_leaves_the_model_usable(models):
    model = ttf.load(models / "recurrent.so", memory_limit=4 << 20)
    expected = model(X, SCALE, 2)
    with pytest.raises(ttf.RunError, match="memory limit of 4194304 bytes"):
        model(X, SCALE, 40)
    np.testing.assert_equal(model(X, SCALE, 2), expected)


def test_a_memory_limit_leaves_the_state(models):
    counter = ttf.load(models / "counter.so", memory_limit=6 * TOTALS)
    counter(1, 0)
    with pytest.raises(ttf.RunError, match="memory limit"):
        counter(2, 0)  # The second iteration's result, beside the first's.
    assert counter(1, 0) == 2


@pytest.mark.parametrize("value", [0, -1, float("nan"), True, "1"])
def test_limits_must_be_positive(models, counter, value):
    with pytest.raises(ttf.UsageError, match="timeout must be a positive number"):
        counter.run({"steps": 1, "index": 0}, timeout=value)
    with pytest.raises(ttf.UsageError, match="memory_limit must be a positive number"):
        ttf.load(models / "counter.so", memory_limit=value)


def test_the_vm_refuses_limits_that_it_cannot_keep(tmp_path):
    with on_the_vm():
        model = adder([1])
    model.save(tmp_path / "model.so")
    with pytest.raises(ttf.UsageError, match="needs native host code"):
        model.run({"x": [1]}, timeout=1)
    with pytest.raises(ttf.UsageError, match="needs native host code"):
        ttf.load(tmp_path / "model.so", memory_limit=2**30)


def test_state_is_read_and_set_as_copies(counter):
    counter(2, 0)
    state = counter.get_state()
    np.testing.assert_equal(state, {"calls": 1, "total": np.arange(TOTALS) + 2})
    state["total"] *= -1
    assert counter(0, 1) == 3
    counter.set_state({"total": state["total"][::-1]})
    state["total"][:] = 0
    assert counter(0, TOTALS - 1) == -2 and counter.get_state()["calls"] == 3


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"total": np.zeros(3, "float32")}, "The variable 'total' must be"), ({"sum": 1}, "no variable called")],
)
def test_a_refused_state_changes_nothing(counter, wrong, message):
    with pytest.raises(ttf.UsageError, match=message):
        counter.set_state({"calls": 9} | wrong)
    assert counter.get_state()["calls"] == 0


def test_a_model_saved_with_its_state_starts_from_it(counter, tmp_path):
    counter(5, 0)
    counter.save(tmp_path / "later.so", state=True)
    later = ttf.load(tmp_path / "later.so")
    assert later(1, 2) == 8
    later.reset_state()
    np.testing.assert_equal(later.get_state(), counter.get_state())
    counter.reset_state()
    assert counter(0, 2) == 2


def test_dropping_a_model_unmaps_it_but_not_its_outputs(models, counter):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [sum(name in line for line in lines) for name in (f"{models}/recurrent.so", "memfd:model")]

    gc.collect()
    before = mapped()
    model = ttf.load(models / "recurrent.so")
    last, history = model(X, SCALE, 2)
    assert all(np.greater(mapped(), before))
    del model
    assert mapped()[0] == before[0]
    np.testing.assert_array_equal(last, history[1])
    del last, history
    assert mapped() == before


def test_loading_imports_neither_tvm_nor_tensorflow(models):
    script = """
        recurrent(x, scale, counter(1, 0).astype("int32"))
        print(sorted({"tvm", "tvm_ffi", "tensorflow", "ml_dtypes"} & set(sys.modules)))
    """
    assert python(PROLOGUE + script, models) == "[]"


def test_ctrl_c_ends_a_loop_and_a_handler_may_read_the_state(models):
    script = """
        def handle(*_):
            print(counter.get_state()["calls"])
            raise KeyboardInterrupt
        counter(1, 0)
        for handler in (signal.default_int_handler, handle):
            signal.signal(signal.SIGINT, handler)
            try:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                counter(FOR_EVER, 0)
            except KeyboardInterrupt:
                print("interrupted")
        print(counter(1, 0))
    """
    assert python(PROLOGUE + script, models).split() == ["interrupted", "1", "interrupted", "2.0"]


def test_exit_with_daemon_threads_in_calls(models):
    script = """
        def serve(model, *inputs):
            while True:
                model(*inputs)
        for arguments in [(counter, FOR_EVER, 0), (recurrent, x, scale, 50), (recurrent, x, scale, 1)]:
            threading.Thread(target=serve, args=arguments, daemon=True).start()
        time.sleep(0.1)
        del counter, recurrent
    """
    python(PROLOGUE + script, models)


def test_fork_during_a_call_of_a_model_with_state(models):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        counter(3, 0)
        threading.Thread(target=counter, args=(FOR_EVER, 0), daemon=True).start()
        try:
            while True:
                counter.run({"steps": 0, "index": 0}, timeout=0.05)
        except ttf.RunError:
            pass  # The thread has the turn.
        if not os.fork():
            signal.alarm(60)
            os._exit(int(counter(1, 0)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(PROLOGUE + script, models) == "4"


def test_callers_and_models_share_one_pool(models):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        others = [ttf.load(f"{sys.argv[1]}/recurrent.so", threads=3) for _ in range(8)]
        with ThreadPoolExecutor(8) as callers:
            answers = list(callers.map(lambda model: model(x, scale, 2)[0], others))
            names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        print(names.count("ttf-worker\\n"), (np.array(answers) == answers[0]).all())
    """
    assert python(PROLOGUE + script, models) == "2 True"
