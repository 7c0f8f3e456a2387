"""Servers on the loopback address that fail as real ones do."""

import http.client
import re
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

PATIENCE = 60
"""Seconds after which a test that would hang fails."""


class Asked(NamedTuple):
    name: str
    range: str | None
    query: str
    authorization: str | None
    cache_control: str | None


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class Server(ThreadingHTTPServer):
    """Serves `folder`, or passes requests on to the port `upstream`.

    `faults` holds, by file name, what befalls its next requests: a status, a `Reply`, "drop", "cut", "stall" or
    "corrupt". `head_faults` does so for HEAD. `extra_headers` go over those of every reply, and None takes one away.
    """

    request_queue_size = 128

    def __init__(self, folder=None, upstream=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.upstream, self.url = folder, upstream, f"http://127.0.0.1:{self.server_port}"
        self.faults, self.asked, self.ranges, self.sent = {}, [], True, 0
        self.head_faults, self.extra_headers, self.longest_range = {}, {}, 2**62
        self.stalled, self.released = threading.Event(), threading.Event()
        self.before_answering = lambda name: None

    def count(self, name):
        return sum(asked.name == name for asked in self.asked)

    def secure(self, folder, address="127.0.0.1", days=1):
        """Speak HTTPS, certified by a lab's own authority, with as few extensions as can be. Returns its file."""
        keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("lab", "server")}

        def certificate(name, extension):
            names = (x509.Name.from_rfc4514_string(f"CN={common}") for common in ("lab", name))
            span = (datetime.now(UTC) + timedelta(offset) for offset in (-9, days))
            builder = x509.CertificateBuilder(*names, keys[name].public_key(), x509.random_serial_number(), *span)
            return builder.add_extension(extension, False).sign(keys["lab"], hashes.SHA256()).public_bytes(Encoding.PEM)

        (folder / "lab.pem").write_bytes(certificate("lab", x509.BasicConstraints(True, None)))
        own = certificate("server", x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))]))
        key = keys["server"].private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (folder / "server.pem").write_bytes(own + key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "server.pem")
        self.socket, self.url = context.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")
        return str(folder / "lab.pem")

    def handle_error(self, request, client_address):
        """Clients hang up on stalls."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url, fault = self.server, urlsplit(self.path), None
        name = unquote(url.path).rpartition("/")[2]
        if self.command == "GET":
            wanted, login, caching = (self.headers[header] for header in ("Range", "Authorization", "Cache-Control"))
            server.asked.append(Asked(name, wanted, url.query, login, caching))
            server.before_answering(name)
        with suppress(KeyError, IndexError):
            fault = (server.faults if self.command == "GET" else server.head_faults)[name].pop(0)
        if fault == "drop":
            return
        if isinstance(fault, int):
            return self.send_error(fault)
        if isinstance(fault, Reply):
            status, headers, body = fault
        else:
            status, headers, body = self.from_upstream() if server.upstream else self.from_folder(unquote(url.path))
        self.send_response_only(status)
        for header in {"Content-Length": len(body), **headers, "Connection": "close", **server.extra_headers}.items():
            if header[1] is not None:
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

    def do_CONNECT(self):
        """As a proxy, which leads only to `upstream`."""
        self.server.asked.append(Asked("tunnel", None, "", None, None))
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as far:
            self.send_response_only(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while ready := select.select(list(other), [], [], PATIENCE)[0]:
                data = ready[0].recv(2**16)
                if not data:
                    return
                other[ready[0]].sendall(data)

    def from_folder(self, path):
        if not (file := self.server.folder / path.lstrip("/")).is_file():
            return 404, {}, b""
        data, wanted = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (wanted and self.server.ranges):
            return 200, {}, data
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, int(wanted[1]) + self.server.longest_range, len(data))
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
