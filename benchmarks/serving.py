"""The server under many clients, through a change of version."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import numpy as np

import tvm_tf_frontend as ttf

from .measure import Settings, figure, in_new_process, print_table, progress

CLIENTS, SECONDS, SAMPLES = 64, 60, 1024
WIDTHS = (64, 1024, 1024, 10)


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)
    # How many answers were those of each version.
    right: list[int] = field(default_factory=lambda: [0, 0])
    wrong: int = 0
    lost: int = 0


def report(settings: Settings) -> None:
    inputs = np.random.default_rng(0).standard_normal((SAMPLES, 1, WIDTHS[0]), np.float32)
    expected = in_new_process(_compile_versions, settings.scratch, inputs)
    header = ["--batch", "requests/s", "median, ms", "p99, ms", "old", "new", "wrong", "lost"]
    rows = (_row(settings.scratch, batch, inputs, expected) for batch in (1, CLIENTS))
    title = f"{CLIENTS} clients for {SECONDS} s, with a new version halfway"
    print_table(title, [*header, "MB at 10, 25, 45 and 60 s"], rows)


def _compile_versions(folder: Path, inputs: np.ndarray) -> list[np.ndarray]:
    """Two networks with different weights. Returns TensorFlow's answers."""
    import keras

    answers = []
    for version in (1, 2):
        layers = [keras.layers.Dense(width, "tanh") for width in WIDTHS[1:]]
        network = keras.Sequential([keras.Input(WIDTHS[:1]), *layers])
        ttf.compile(network).save(folder / f"network{version}.so")
        answers.append(network(inputs[:, 0]).numpy())
    return answers


def _row(scratch: Path, batch: int, inputs: np.ndarray, expected: list[np.ndarray]) -> list[str]:
    progress(f"serving with --batch {batch}")
    (folder := scratch / f"served{batch}").mkdir()
    os.link(scratch / "network1.so", folder / "1.so")
    # The clients take one core.
    options = ["--port", "0", "--batch", str(batch), "--threads", "1", "--workers", "1"]
    command = [sys.executable, "-m", "tvm_tf_frontend", "serve", str(folder), *options]
    tally, memory = Tally(), []

    async def watch(pid: int, start: float) -> None:
        for moment in (10, 25, SECONDS / 2, 45, SECONDS):
            await asyncio.sleep(start + moment - time.monotonic())
            if moment == SECONDS / 2:
                os.link(scratch / "network2.so", folder / "2.so")
            else:
                memory.append(int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]))

    async def load(pid: int, url: SplitResult) -> None:
        requests, start = [_request(url, x) for x in inputs], time.monotonic()
        clients = (_client(url, k, requests, expected, start + SECONDS, tally) for k in range(CLIENTS))
        await asyncio.gather(watch(pid, start), *clients)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            asyncio.run(load(server.pid, urlsplit(server.stdout.readline().split()[-1])))
        finally:
            server.terminate()
    times = (len(tally.seconds) / SECONDS, *np.percentile(tally.seconds, (50, 99)) * 1e3)
    counts = (f"{count:,}" for count in (*tally.right, tally.wrong, tally.lost))
    return [str(batch), *map(figure, times), *counts, ", ".join(figure(kib * 1024 / 1e6) for kib in memory)]


def _request(url: SplitResult, rows: np.ndarray) -> bytes:
    body = json.dumps({"instances": rows.tolist()})
    head = f"POST {url.path}:predict HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


async def _client(
    url: SplitResult, k: int, requests: list[bytes], expected: list[np.ndarray], end: float, tally: Tally
) -> None:
    """It asks again as soon as it has an answer. A library of HTTP would be slower than the server."""
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    while (start := time.monotonic()) < end:
        k = (k + CLIENTS + 1) % SAMPLES
        try:
            writer.write(requests[k])
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), SECONDS)
            reply = json.loads(await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0])))
            (scores,) = reply["predictions"]
        except (OSError, EOFError, KeyError):
            tally.lost += 1
            break
        tally.seconds.append(time.monotonic() - start)
        errors = [np.abs(answers[k] - scores).max() for answers in expected]
        if min(errors) < 1e-4:
            tally.right[int(np.argmin(errors))] += 1
        else:
            tally.wrong += 1
    writer.close()
