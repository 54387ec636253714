"""`tvm-tf serve`."""

import logging
from importlib.util import find_spec
from pathlib import Path

from ..errors import UsageError
from ..runtime.threads import usable_cores
from .options import ServeOptions
from .terminal import say

_NEEDED = ("starlette", "uvicorn", "prometheus_client")


def serve(path: Path, options: ServeOptions, threads: int | None) -> None:
    if not all(map(find_spec, _NEEDED)):
        raise UsageError("Serving needs the `serve` extra: pip install starlette uvicorn prometheus-client")
    from ..serving import server
    from ..serving.app import Limits
    from ..serving.versions import Versions

    name = options.name or path.absolute().name.removesuffix(".so")
    if not name or "/" in name:
        raise UsageError(f"{name!r} cannot be part of a URL. Choose another with --name.")
    if not 0 < options.timeout < float("inf"):
        raise UsageError("--timeout must be a positive number.")
    workers = options.workers or usable_cores()
    limits = Limits(options.max_body, options.timeout, options.max_pending, workers, options.batch)
    versions = Versions(path, threads, options.memory_limit)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tvm_tf_frontend.serve").setLevel(logging.INFO)
    with server.listen(options.host, options.port) as listener:
        say(f"Serving version {versions.current.number} at {server.url(listener, name)}", "green")
        server.serve(listener, name, versions, limits, options.poll)
