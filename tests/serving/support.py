"""A server in a process of its own, and its clients."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time
from urllib.parse import urlsplit

from tvm_tf_frontend.serving.app import METRICS_PATH


class Server:
    def __init__(self, process, url):
        self.process, self.url = process, urlsplit(url)

    def connect(self):
        return http.client.HTTPConnection(self.url.hostname, self.url.port, timeout=60)

    def request(self, method, path, body=None):
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body)
            return answer(connection)

    def get(self, suffix=""):
        return self.request("GET", self.url.path + suffix)

    def predict(self, suffix="", **body):
        return self.request("POST", f"{self.url.path}{suffix}:predict", json.dumps(body))

    def begin(self, **body):
        """Sends all of a request but its last byte. The result sends that, and gives the answer."""
        connection, data, pending = self.connect(), json.dumps(body).encode(), self.metric("pending_requests")
        connection.request("POST", f"{self.url.path}:predict", data[:-1], {"Content-Length": len(data)})
        wait_until(lambda: self.metric("pending_requests") > pending)

        def finish():
            with contextlib.closing(connection):
                connection.send(data[-1:])
                return answer(connection)

        return finish

    def metric(self, name):
        text = self.request("GET", METRICS_PATH)[1]
        return float(re.search(rf"^tvm_tf_{re.escape(name)} (.*)", text, re.MULTILINE)[1])


def answer(connection):
    response = connection.getresponse()
    body = response.read().decode()
    return response.status, json.loads(body) if response.headers[
        "content-type"
    ] == "application/json" else body


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "tvm_tf_frontend", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, process.stdout.readline().split()[-1])
        finally:
            process.kill()
