"""The HTTP side: routes, limits, errors and metrics."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ..errors import Error
from . import protocol
from .scheduler import Call, Scheduler
from .versions import Version, Versions

METRICS_PATH = "/monitoring/prometheus/metrics"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

_log = logging.getLogger("tvm_tf_frontend.serve")


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    seconds: float
    # Predictions that are being read, are waiting or are running.
    pending: int
    workers: int
    batch_rows: int


class Service:
    def __init__(self, name: str, versions: Versions, limits: Limits) -> None:
        self._name, self._versions, self._limits, self._pending = name, versions, limits, 0
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "tvm_tf", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Requests answered.", ["api", "status"], **own)
        self._seconds = prometheus.Histogram(
            "request_seconds", "Time to answer.", ["api"], buckets=_SECONDS, **own
        )
        rows = prometheus.Histogram(
            "batch_rows", "Rows in a call of the model.", buckets=[2**k for k in range(11)], **own
        )
        prometheus.Gauge("pending_requests", "Predictions in flight.", **own).set_function(
            lambda: self._pending
        )
        prometheus.Gauge("model_version", "The version served.", **own).set_function(
            lambda: versions.current.number
        )
        self._scheduler = Scheduler(limits.workers, limits.batch_rows, rows.observe)

    def app(self) -> Starlette:
        apis: list[tuple[str, str, str, Callable[[Request], Awaitable[Any]]]] = [
            ("predict", "POST", ":predict", self._predict),
            ("classify", "POST", ":classify", _refuse_examples),
            ("regress", "POST", ":regress", _refuse_examples),
            ("metadata", "GET", "/metadata", self._metadata),
            ("status", "GET", "", self._status),
        ]
        routes = [
            Route(f"/v1/models/{{name}}{version}{suffix}", self._endpoint(api, answer), methods=[method])
            for api, method, suffix, answer in apis
            for version in ("", "/versions/{version:int}")
        ]
        return Starlette(
            routes=[*routes, Route(METRICS_PATH, self._metrics)],
            exception_handlers={HTTPException: _no_route},
        )

    def _endpoint(self, api: str, answer: Callable[[Request], Awaitable[Any]]) -> Callable[..., Any]:
        async def endpoint(request: Request) -> Response:
            start = time.monotonic()
            try:
                response = _json(await answer(request))
            except Exception as error:
                status, message = self._explain(error)
                response = _json({"error": message}, status)
            self._requests.labels(api, response.status_code).inc()
            self._seconds.labels(api).observe(time.monotonic() - start)
            return response

        return endpoint

    def _explain(self, error: Exception) -> tuple[int, str]:
        match error:
            case HTTPException():
                return error.status_code, error.detail
            case TimeoutError():
                return HTTPStatus.GATEWAY_TIMEOUT, f"The request took more than {self._limits.seconds:g} s."
            case Error():
                return HTTPStatus.BAD_REQUEST, str(error)
            case ClientDisconnect():
                return HTTPStatus.BAD_REQUEST, "The body was cut short."
        _log.error("A request failed.", exc_info=error)
        return HTTPStatus.INTERNAL_SERVER_ERROR, f"The server failed, with a {type(error).__name__}."

    def _version(self, request: Request) -> Version:
        name, number = request.path_params["name"], request.path_params.get("version")
        current = self._versions.current
        if name != self._name or number not in (None, current.number):
            wanted = f"Latest({name})" if number is None else f"Specific({name}, {number})"
            raise HTTPException(HTTPStatus.NOT_FOUND, f"Servable not found for request: {wanted}")
        return current

    async def _status(self, request: Request) -> Any:
        number, failures = request.path_params.get("version"), self._versions.failures
        entries = {k: _entry(k, "END", "INVALID_ARGUMENT", reason) for k, (_, reason) in failures.items()}
        if request.path_params["name"] != self._name or number not in entries:
            current = self._version(request).number
            entries[current] = _entry(current, "AVAILABLE", "OK", "")
        # Clients look at the first.
        listed = sorted(entries.items(), key=lambda item: item[1]["state"])
        return {"model_version_status": [entry for k, entry in listed if number in (None, k)]}

    async def _metadata(self, request: Request) -> Any:
        version = self._version(request)
        return protocol.write_metadata(self._name, version.number, version.signatures)

    async def _predict(self, request: Request) -> Any:
        version = self._version(request)
        if self._pending >= self._limits.pending:
            message = f"The server is overloaded: {self._pending} requests are pending. Try again later."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message)
        self._pending += 1
        try:
            deadline = time.monotonic() + self._limits.seconds
            async with asyncio.timeout(self._limits.seconds):
                asked = protocol.read_request(await self._body(request), version.signatures)
                outputs = await self._run(Call(version.model, asked.function, asked.inputs, deadline))
            return protocol.write_response(outputs, asked.is_row_form)
        finally:
            self._pending -= 1

    async def _body(self, request: Request) -> bytes:
        def require_within(size: int) -> None:
            if size > self._limits.body_bytes:
                message = f"The body is larger than the limit of {self._limits.body_bytes:,} bytes."
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

        require_within(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            require_within(len(body))
        return bytes(body)

    async def _run(self, call: Call) -> Mapping[str, Any]:
        self._scheduler.submit(call)
        try:
            return await asyncio.wrap_future(call.result)
        finally:
            self._scheduler.withdraw(call)

    async def _metrics(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)


async def _refuse_examples(request: Request) -> Any:
    message = "Only :predict is served. Send it serialised tf.Examples as Base64."
    raise HTTPException(HTTPStatus.NOT_IMPLEMENTED, message)


async def _no_route(request: Request, error: Any) -> Response:
    return _json({"error": f"Malformed request: {request.method} {request.url.path}"}, error.status_code)


def _entry(version: int, state: str, code: str, message: str) -> dict[str, Any]:
    return {"version": str(version), "state": state, "status": {"error_code": code, "error_message": message}}


def _json(value: Any, status: int = HTTPStatus.OK) -> Response:
    """With NaN and Infinity, as TensorFlow Serving writes them."""
    return Response(json.dumps(value), int(status), media_type="application/json")
