"""The process that serves: its socket, its signals, and the thread that looks for new versions."""

import logging
import signal
import socket
import threading
import time
from urllib.parse import quote

import uvicorn

from ..errors import UsageError
from .app import Limits, Service
from .scheduler import can_batch
from .versions import Versions

_log = logging.getLogger("tvm_tf_frontend.serve")


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}.") from None
    # asyncio sets this only on sockets of its own. Without it, a reply's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url(listener: socket.socket, name: str) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1/models/{quote(name)}"


def serve(listener: socket.socket, name: str, versions: Versions, limits: Limits, poll: float) -> None:
    """Until SIGTERM or SIGINT, and then until the requests in flight are answered."""
    _warn_of_lone_calls(versions, limits)
    if poll:
        threading.Thread(target=_watch, args=(versions, poll), daemon=True).start()
    config = uvicorn.Config(
        Service(name, versions, limits).app(),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=int(limits.seconds) + 2,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has finished, which would make a clean end look like a kill.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])


def _warn_of_lone_calls(versions: Versions, limits: Limits) -> None:
    for name, function in versions.current.signatures.items():
        if limits.batch_rows > 1 and not can_batch(versions.current.model, function):
            _log.warning(
                "Calls of %r are not batched. That needs no state, and dense inputs and outputs whose "
                "first dim is unknown.",
                name,
            )


def _watch(versions: Versions, seconds: float) -> None:
    while True:
        time.sleep(seconds)
        try:
            versions.refresh()
        except Exception:
            _log.exception("Looking for a new version failed.")
