"""An HTTP proxy in front of the tests' own store, which fails as object stores do."""

import contextlib
import dataclasses
import http.client
import http.server
import socket
import struct
import threading
from collections import Counter

_ERRORS = {
    "throttle": (503, "SlowDown"),
    "500": (500, "InternalError"),
    "expired": (400, "ExpiredToken"),
    "deny": (403, "AccessDenied"),
    "unimplemented": (501, "NotImplemented"),
    "unauthorized": (401, "Unauthorized"),
    "gone": (410, "Gone"),
    "conflict": (409, "ConditionalRequestConflict"),
}
FAULTS = ("throttle", "500", "expired", "reset", "stall", "drop reply", "cut reply")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _serve(self):
        proxy = self.server
        fault = proxy.choose(self)
        proxy.seen[fault] += 1
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length // 2 if fault == "reset" else length)
        if fault == "stall":
            proxy.closing.wait(30)
        if fault in ("reset", "stall"):
            return self._reset()
        if fault == "flip a bit":
            body = body[: length // 2] + bytes([body[length // 2] ^ 1]) + body[length // 2 + 1 :]
        if isinstance(fault, bytes):
            status, data, headers = 200, fault, [("Content-Length", len(fault))]
        elif fault in _ERRORS:
            status, code = _ERRORS[fault]
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", len(data))]
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                status, data = reply.status, reply.read()
                headers = [
                    (k, v) for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "content-length")
                ]
                headers.append(("Content-Length", reply.getheader("Content-Length", len(data))))
            if fault == "drop reply":
                return self._reset()
            if fault == "ignore condition" and status == 412:
                status, data, headers = 200, b"", [("Content-Length", 0), ("ETag", '"0"')]
            proxy.sent += len(data)
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "cut reply" else data)
        self.close_connection = fault == "cut reply"
        return None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _serve


class Proxy(http.server.ThreadingHTTPServer):
    """`choose` takes each request and gives a fault's name, the bytes to answer with, or None."""

    request_queue_size = 128

    def __init__(self, bucket, choose=lambda request: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.choose = bucket.endpoint.removeprefix("http://"), choose
        self.seen, self.sent, self.closing = Counter(), 0, threading.Event()
        self.options = dataclasses.replace(bucket, endpoint=f"http://127.0.0.1:{self.server_port}").options

    def handle_error(self, request, client_address):
        pass  # a client that has timed out hangs up

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.socket.close()
