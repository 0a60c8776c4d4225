"""A client for an engine on the loopback interface."""

import json
import time
import urllib.request
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

START_SECONDS = 900


class Served:
    def __init__(self, port):
        self.port = port
        self._address = f"http://127.0.0.1:{port}"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def fetch(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._address + path, data, {"Content-Type": "application/json"} | (headers or {})
        )
        with self._open(request, timeout=300) as response:
            return response.read().decode()

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics"))
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_for(self, process, path="/health"):
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self.fetch(path)
            time.sleep(0.5)
        raise AssertionError("The engine did not start: see its output")
