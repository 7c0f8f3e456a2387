"""Servers on the loopback address that fail as real ones do."""

import http.client
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

PATIENCE = 60
"""Seconds after which a test that would hang fails."""


class Asked(NamedTuple):
    name: str
    range: str | None
    query: str
    authorization: str | None


class Server(ThreadingHTTPServer):
    """Serves `folder`, or passes requests on to the port `upstream`.

    `faults` holds, by file name, what befalls its next requests: a status, "drop", "cut", "stall" or "corrupt".
    """

    request_queue_size = 128

    def __init__(self, folder=None, upstream=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.upstream, self.url = folder, upstream, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.asked, self.ranges, self.sent = {}, [], True, 0
        self.stalled, self.released = threading.Event(), threading.Event()
        self.before_answering = lambda name: None

    def count(self, name):
        return sum(asked.name == name for asked in self.asked)

    def handle_error(self, request, client_address):
        """Clients hang up on stalls."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url, fault = self.server, urlsplit(self.path), None
        name = unquote(url.path).rpartition("/")[2]
        if self.command == "GET":
            server.asked.append(Asked(name, self.headers["Range"], url.query, self.headers["Authorization"]))
            server.before_answering(name)
            with suppress(KeyError, IndexError):
                fault = server.faults[name].pop(0)
        if fault == "drop":
            return
        if isinstance(fault, int):
            return self.send_error(fault)
        status, headers, body = self.from_upstream() if server.upstream else self.from_folder(unquote(url.path))
        self.send_response_only(status)
        for header in {"Content-Length": len(body), **headers, "Connection": "close"}.items():
            self.send_header(*header)
        self.end_headers()
        half = len(body) // 2
        if fault == "corrupt":
            body = body[:half] + bytes([body[half] ^ 1]) + body[half + 1 :]
        server.sent += len(body)
        self.wfile.write(body[:half])
        if fault == "stall":
            server.stalled.set()
            server.released.wait(PATIENCE)
        if fault != "cut":
            self.wfile.write(body[half:])

    do_HEAD = do_GET

    def from_folder(self, path):
        if not (file := self.server.folder / path.lstrip("/")).is_file():
            return 404, {}, b""
        data, wanted = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (wanted and self.server.ranges):
            return 200, {}, data
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return 416, {}, b""
        return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]

    def from_upstream(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        connection.request(self.command, self.path, headers=dict(self.headers))
        with connection.getresponse() as response:
            return response.status, dict(response.headers), response.read()

    def log_message(self, *_):
        pass


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield server
    finally:
        if isinstance(server, Server):
            server.released.set()
        server.shutdown()
        server.server_close()
