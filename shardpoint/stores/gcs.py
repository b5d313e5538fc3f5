"""Google Cloud Storage, through gcsfs's client: one request a call, and no right needed beyond the objects."""

import base64
import contextlib
import functools
import json
from typing import Any

import aiohttp
from crc32c import crc32c

from shardpoint.errors import UsageError
from shardpoint.stores.backend import Bytes
from shardpoint.stores.remote import FsspecBackend

_PASSING = {401, 410}  # a token that has just expired, and an upload that the server has given up


class GcsBackend(FsspecBackend):
    def __init__(self, url: str, options: dict[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        # gcsfs would retry for half a minute inside our deadline, and so hide that the store is throttling.
        self.fs._request = functools.partial(type(self.fs)._request.__wrapped__, self.fs)
        self._bucket = self._root.partition("/")[0]

    def _key(self, path: str) -> str:
        return self._full(path).partition("/")[2]

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        """Asking for it takes only the right to list objects. Emulators do not answer."""
        try:
            return dict(self._call("call", "GET", "b/{}/storageLayout", self._bucket, json_out=True))
        except Exception as error:
            if self.passing(error) and self._status(error) != 501:
                raise
            return {}

    def _info(self, path: str) -> dict[str, Any]:
        return dict(self._call("get_object", self._full(path)))

    def write(self, path: str, data: Bytes) -> None:
        self._upload(path, memoryview(data))

    def create(self, path: str, data: bytes) -> None:
        self._upload(path, memoryview(data), ifGenerationMatch="0")

    def copy(self, source: str, path: str, size: int) -> int | None:
        """Within one bucket and storage class, a rewrite ends in its first call."""
        objects = self._bucket, self._key(source), self._bucket, self._key(path)
        url, headers = "b/{}/o/{}/rewriteTo/b/{}/o/{}", {"Content-Type": "application/json"}
        reply = self._call("call", "POST", url, *objects, headers=headers, json_out=True, nbytes=size)
        crc = reply["resource"].get("crc32c")
        return int.from_bytes(base64.b64decode(crc), "big") if crc else None

    def _upload(self, path: str, view: memoryview, **condition: str) -> None:
        """The server compares the checksum before the object appears. gcsfs would compare it afterwards."""
        if self._layout.get("locationType") == "zone":
            raise UsageError(
                f"{self._bucket} is a zonal bucket, where others can see a file that is half written. Save to a "
                "regional bucket. `shardpoint copy` can take a checkpoint there"
            )
        about = {"name": self._key(path), "crc32c": base64.b64encode(crc32c(view).to_bytes(4, "big")).decode()}
        body = aiohttp.MultipartWriter("related")
        body.append(json.dumps(about), {"Content-Type": "application/json; charset=UTF-8"})
        body.append(view, {"Content-Type": "application/octet-stream"})
        url = f"{self.fs._location}/upload/storage/v1/b/{{}}/o"
        self._call("call", "POST", url, self._bucket, uploadType="multipart", data=body, nbytes=len(view), **condition)

    def names(self, folder: str) -> list[str]:
        prefix = f"{self._key(folder)}/".lstrip("/")
        names: list[str] = []
        query: dict[str, Any] = {"prefix": prefix, "delimiter": "/", "pageToken": None}
        while True:
            reply = self._call("call", "GET", "b/{}/o", self._bucket, json_out=True, **query)
            names += [*reply.get("prefixes", []), *(item["name"] for item in reply.get("items", []))]
            if "nextPageToken" not in reply:
                return [name[len(prefix) :] for name in set(names) if name != prefix]
            query["pageToken"] = reply["nextPageToken"]

    def _remove_folder(self, path: str) -> None:
        if self._layout.get("hierarchicalNamespace", {}).get("enabled"):
            with contextlib.suppress(Exception):  # it is not empty, or is gone. An empty folder does no harm
                self._call("call", "DELETE", "b/{}/folders/{}", self._bucket, f"{self._key(path)}/")

    def passing(self, error: Exception) -> bool:
        return self._status(error) in _PASSING or "Provided CRC32C" in str(error) or super().passing(error)
