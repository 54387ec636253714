"""`tvm-tf serve`, over loopback."""

import math
import os
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cli.conftest import tvm_tf  # noqa: F401 - a fixture

from .support import answer, serving, wait_until

ROW = [[1, 2]]


@pytest.fixture(scope="module")
def server(libraries):
    with serving(libraries / "shop.so", "--max-body", 300_000, "--max-pending", 3) as running:
        yield running


def test_it_listens_on_loopback_without_tensorflow(server):
    assert (server.url.hostname, server.url.path) == ("127.0.0.1", "/v1/models/shop")
    assert server.predict(instances=ROW)[0] == 200
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "numpy" in mapped and "libtensorflow" not in mapped and "libtvm" not in mapped


def test_status_and_metadata(server):
    entry = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.get() == server.get("/versions/1") == (200, {"model_version_status": [entry]})
    status, metadata = server.get("/versions/1/metadata")
    assert (status, metadata["model_spec"]) == (200, {"name": "shop", "signature_name": "", "version": "1"})
    signatures = metadata["metadata"]["signature_def"]["signature_def"]
    assert list(signatures) == ["serving_default", "scale", "label", "spin"]
    dims = [{"size": "-1", "name": ""}, {"size": "2", "name": ""}]
    x = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": dims, "unknown_rank": False}, "name": "x:0"}
    assert signatures["serving_default"]["inputs"] == {"x": x}
    assert signatures["label"]["inputs"]["word"]["dtype"] == "DT_STRING"


def test_rows_and_columns(server):
    doubled = [[2, 4], [6, -math.inf]]
    rows = [[1, 2.0], [3, -math.inf]]
    assert server.predict(instances=rows) == (200, {"predictions": doubled})
    assert server.predict("/versions/1", instances=[{"x": row} for row in rows]) == (
        200,
        {"predictions": doubled},
    )
    assert server.predict(inputs=rows) == server.predict(inputs={"x": rows}) == (200, {"outputs": doubled})
    assert math.isnan(server.predict(signature_name="scale", inputs=[[math.nan, 0]])[1]["outputs"][0][0])
    assert server.predict(signature_name="spin", inputs=1) == (200, {"outputs": 1.0})


def test_strings_and_several_outputs(server):
    binary = {"b64": "/wA="}
    instances = [{"word": "é", "k": 1}, {"word": binary, "k": 0}, {"word": {"b64": "aGk"}, "k": 0}]
    assert server.predict(signature_name="label", instances=instances)[1]["predictions"] == [
        {"price": 2.5, "same": "é", "same_bytes": {"b64": "w6k="}},
        {"price": 1.5, "same": binary, "same_bytes": binary},
        {"price": 1.5, "same": "hi", "same_bytes": {"b64": "aGk="}},
    ]
    outputs = server.predict(signature_name="label", inputs={"word": ["a", ""], "k": [0]})[1]["outputs"]
    assert outputs == {"price": [1.5], "same": ["a", ""], "same_bytes": [{"b64": "YQ=="}, {"b64": ""}]}


def label(**inputs):
    return {"signature_name": "label", "inputs": {"word": ["a"], "k": [0]} | inputs}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "either 'instances' or 'inputs'"),
        ({"instances": ROW, "inputs": ROW}, "either 'instances' or 'inputs'"),
        ({"instances": []}, "at least one"),
        ({"instances": [[1, 2, 3]]}, "dim 1 is 3, not 2"),
        ({"instances": [1, 2]}, "rank 1, not 2"),
        ({"instances": [[1, 2], [3]]}, "unequal lengths"),
        ({"instances": [[1, "2"]]}, "holds a string"),
        ({"instances": [[1, None]]}, "holds null"),
        ({"instances": [[1, 10**400]]}, "beyond that type's range"),
        ({"instances": [{"x": [1, 2]}, {"y": [1, 2]}]}, "the same inputs"),
        ({"inputs": {"X": ROW}}, "Did you mean 'x'"),
        ({"signature_name": "lable", "inputs": ROW}, "Did you mean 'label'"),
        ({"signature_name": [1], "inputs": ROW}, "not found in signature def"),
        ({"signature_name": "label", "inputs": ["a"]}, "by their names"),
        (label(k=[0.0]), "holds a float"),
        (label(k=[True]), "holds a boolean"),
        (label(k=[2**31]), "beyond that type's range"),
        (label(k=[2]), "GatherV2"),
        (label(word=[1]), "holds an integer"),
        (label(word=["\ud800"]), "surrogate"),
        (label(word=[{"b64": "*"}]), "not Base64"),
    ],
)
def test_a_wrong_request(server, body, cause):
    status, reply = server.predict(**body)
    assert (status, list(reply)) == (400, ["error"]) and cause in reply["error"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "shop:predict", b"{", 400, "JSON Parse error"),
        ("POST", "shop:predict", b"", 400, "JSON Parse error"),
        ("POST", "shop:predict", b'{"inputs": "\xff"}', 400, "JSON Parse error"),
        ("POST", "shop:predict", b"[" * 100_000, 400, "JSON Parse error"),
        ("POST", "shop:predict", b'{"inputs": ' + b"[" * 99 + b"]" * 99 + b"}", 400, "must be float32"),
        ("POST", "shop:predict", b" " * 300_001, 413, "300,000 bytes"),
        ("POST", "shop:predict", [b" " * 200_000] * 2, 413, "300,000 bytes"),
        ("POST", "half:predict", b"{}", 404, "Servable not found for request: Latest(half)"),
        ("POST", "shop:classify", b"{}", 501, "Only :predict"),
        ("GET", "shop/versions/2", None, 404, "Specific(shop, 2)"),
        ("GET", "shop/nothing", None, 404, "Malformed request: GET"),
        ("PUT", "shop", None, 405, "Malformed request: PUT"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_malformed_request(server, method, path, body, status, cause):
    found, reply = server.request(method, f"/v1/models/{path}", body)
    assert found == status and cause in reply["error"]
    assert server.predict(instances=ROW) == (200, {"predictions": [[2, 4]]})


def test_overload_is_refused_and_counted(server):
    waiting = [server.begin(instances=ROW) for _ in range(3)]
    status, reply = server.predict(instances=ROW)
    assert status == 503 and "overloaded" in reply["error"] and server.get()[0] == 200
    assert [finish()[0] for finish in waiting] == [200] * 3
    assert server.metric('requests_total{api="predict",status="503"}') == 1
    assert server.metric('request_seconds_count{api="predict"}') >= 4
    assert (server.metric("pending_requests"), server.metric("model_version")) == (0, 1)


def test_a_call_or_a_client_past_the_timeout(libraries):
    with serving(libraries / "shop.so", "--timeout", 0.5, "--workers", 1) as server:
        stalled = server.connect()
        stalled.request("POST", f"{server.url.path}:predict", b"{", {"Content-Length": 2})
        late = 504, {"error": "The request took more than 0.5 s."}
        assert server.predict(signature_name="spin", inputs=2**62) == answer(stalled) == late
        stalled.close()
        # The only worker is free again.
        wait_until(lambda: server.predict(instances=ROW)[0] == 200)


def test_sigterm_finishes_the_requests_in_flight(libraries):
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex((server.url.hostname, server.url.port)) != 0

    with serving(libraries / "shop.so") as server:
        finish = server.begin(instances=ROW)
        server.process.send_signal(signal.SIGTERM)
        wait_until(is_closed)
        assert finish() == (200, {"predictions": [[2, 4]]})
        assert server.process.wait(60) == 0


def test_batches_keep_answers_and_errors_apart(libraries):
    def ask(k):
        if k % 8 == 0:  # It keeps the worker busy while the others arrive.
            return server.predict(signature_name="spin", inputs=3 * 10**6)[0] == 200
        if k % 8 < 5:
            return server.predict(inputs=[[k, 1]] * (k % 3 + 1)) == (
                200,
                {"outputs": [[2 * k, 2]] * (k % 3 + 1)},
            )
        status, reply = server.predict(**label(word=[str(k)], k=[2 if k == 13 else 0]))
        return status == 400 if k == 13 else reply["outputs"]["same"] == [str(k)]

    def has_batched():
        assert all(clients.map(ask, range(32)))
        return server.metric('batch_rows_bucket{le="4.0"}') < server.metric("batch_rows_count")

    with (
        serving(libraries / "shop.so", "--batch", 16, "--workers", 1) as server,
        ThreadPoolExecutor(32) as clients,
    ):
        wait_until(has_batched)
        assert server.metric('batch_rows_bucket{le="16.0"}') == server.metric("batch_rows_count")


def test_a_new_version_takes_over_and_no_request_is_lost(libraries, tmp_path):
    def publish(name, place):
        (tmp_path / place).parent.mkdir(exist_ok=True)
        os.replace(shutil.copy(libraries / name, tmp_path / "next"), tmp_path / place)

    def states():
        return [(entry["version"], entry["state"]) for entry in server.get()[1]["model_version_status"]]

    def keep_asking():
        replies = []
        while not is_done.is_set():
            replies.append(server.predict(inputs=ROW))
        return replies

    publish("triple.so", "2/model.so")
    publish("shop.so", "009/model.so")
    is_done = threading.Event()
    with serving(tmp_path, "--name", "m", "--poll", 0.02) as server, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            assert states() == [("9", "AVAILABLE")]
            (tmp_path / "10.so").write_bytes((libraries / "triple.so").read_bytes()[:1000])
            wait_until(lambda: states() == [("9", "AVAILABLE"), ("10", "END")])
            assert (
                "10.so" in server.get("/versions/10")[1]["model_version_status"][0]["status"]["error_message"]
            )
            publish("triple.so", "10.so")
            wait_until(lambda: states() == [("10", "AVAILABLE")])
            assert server.predict(inputs=ROW)[1] == {"outputs": [[3, 6]]}
            assert server.predict("/versions/9", inputs=ROW)[0] == 404
            (tmp_path / "10.so").unlink()
            wait_until(lambda: states() == [("9", "AVAILABLE")])
        finally:
            is_done.set()
        replies = [reply for client in clients for reply in client.result()]
    assert replies and all(reply in [(200, {"outputs": [[k, 2 * k]]}) for k in (2, 3)] for reply in replies)


def test_what_keeps_it_from_starting(tvm_tf, server, libraries, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "model.pb").write_bytes(b"not a library")
    for arguments, code, cause in [
        ([tmp_path], 3, "tvm-tf compile"),
        (["model.pb"], 3, "model.pb"),
        ([libraries / "shop.so", "--port", server.url.port], 2, "Cannot listen"),
        ([libraries / "shop.so", "--name", "a/b"], 2, "--name"),
        ([libraries / "shop.so", "--timeout", 0], 2, "--timeout"),
    ]:
        outcome = tvm_tf("serve", *arguments)
        assert outcome.code == code and cause in outcome.err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "`serve` extra" in tvm_tf("serve", libraries / "shop.so").err
