"""Reads from S3 by signed URL, straight into the caller's memory: three times as fast as through the client."""

import contextlib
import http.client
import os
import queue
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

from shardpoint.stores.backend import Readable

_PLAIN_OPTIONS = {"key", "secret", "token", "endpoint_url", "profile", "anon", "use_ssl", "client_kwargs"}
_PLAIN_CLIENT_OPTIONS = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key"}
_SIGN_EVERY_SECONDS = 300


class SignedReader:
    def __init__(self, sign: Callable[[str], str], timeout: float) -> None:
        self._sign, self._timeout = sign, timeout
        self._urls: dict[str, tuple[float, urllib.parse.SplitResult]] = {}
        self._idle: queue.SimpleQueue[http.client.HTTPConnection] = queue.SimpleQueue()

    @staticmethod
    def suits(options: dict[str, Any]) -> bool:
        """Tells whether a plain request is what the client would send: no proxy, own certificates or extra headers."""
        plain = options.keys() <= _PLAIN_OPTIONS and options.get("client_kwargs", {}).keys() <= _PLAIN_CLIENT_OPTIONS
        return plain and not urllib.request.getproxies() and "AWS_CA_BUNDLE" not in os.environ

    def _url(self, path: str) -> urllib.parse.SplitResult:
        signed = self._urls.get(path)
        if signed is None or time.monotonic() - signed[0] > _SIGN_EVERY_SECONDS:
            if len(self._urls) > 10_000:
                self._urls.clear()
            signed = self._urls[path] = time.monotonic(), urllib.parse.urlsplit(self._sign(path))
        return signed[1]

    @contextlib.contextmanager
    def open(self, path: str, start: int, size: int) -> Iterator[Readable | None]:
        """Gives the range as a stream, or None where the server answers with anything else."""
        url = self._url(path)
        try:
            connection = self._idle.get_nowait()
        except queue.Empty:
            kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
            connection = kind(url.netloc, timeout=self._timeout)
        reusable = False
        try:
            try:
                connection.request(
                    "GET", f"{url.path}?{url.query}", headers={"Range": f"bytes={start}-{start + size - 1}"}
                )
                reply = connection.getresponse()
            except (OSError, http.client.HTTPException) as error:
                if isinstance(error, TimeoutError):
                    raise
                reply = None  # also an idle connection that the server has closed
            if reply is None or reply.status != 206 or reply.length is None:
                self._urls.pop(path, None)
                yield None
            else:
                yield _Reply(reply)
                reusable = reply.isclosed()
        finally:
            if reusable:
                self._idle.put(connection)
            else:
                connection.close()


class _Reply:
    def __init__(self, reply: http.client.HTTPResponse) -> None:
        self._reply = reply

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._reply.readinto(buffer)
        if not count and self._reply.length:  # or a lost connection would pass for a short file
            raise ConnectionResetError("the connection closed midway through the reply")
        return count
