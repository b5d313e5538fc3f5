"""S3 and its look-alikes, through s3fs's client: one request a call, with no copy and no second hash.

obstore uploads 512 MB to MinIO in 1.6 s, as this does, but only without a checksum. It has none for GCS or Azure, so
it is not used.
"""

import base64
import contextlib
import hashlib
import io
import os
from collections.abc import Iterator
from typing import Any

import botocore.exceptions as boto
import tenacity
from crc32c import crc32c

from shardpoint.stores.backend import Bytes, NoCreateError, Readable
from shardpoint.stores.backoff import jittered
from shardpoint.stores.remote import FsspecBackend
from shardpoint.stores.signed import SignedReader
from shardpoint.stores.threads import in_parallel

PART_BYTES = 128 << 20
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 4
_PART_TRIES = 4
_EXPRESS = ("--x-s3", "--xa-s3")  # how the name of such a bucket ends, or of an access point to one
_DAMAGED = {"BadDigest", "XAmzContentChecksumMismatch", "IncompleteBody"}  # on its way to the server
_PASSING = {*_DAMAGED, "RequestTimeout", "ExpiredToken", "TokenRefreshRequired", "SlowDown"}
_CHECKSUM_REFUSED = {"NotImplemented", "InvalidArgument", "InvalidRequest", "BadRequest", "400", "501"}


class S3Backend(FsspecBackend):
    def __init__(self, url: str, options: dict[str, Any], timeout: float) -> None:
        given = options.get("config_kwargs", {})
        region = None if os.environ.get("AWS_DEFAULT_REGION") else os.environ.get("AWS_REGION")
        config = {
            "region_name": region or None,  # botocore itself reads only AWS_DEFAULT_REGION
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "max_pool_connections": 32,
            "connect_timeout": timeout,
            "read_timeout": timeout,
            # Signed URLs would otherwise be of version 2. An S3 Express bucket has a scheme of its own.
            **({} if url.split("/")[2].endswith(_EXPRESS) else {"signature_version": "s3v4"}),
            **given,
            "retries": {"total_max_attempts": 1},  # the store retries, with a fresh body and under one deadline
            "s3": {"payload_signing_enabled": False, **given.get("s3", {})},
        }
        super().__init__(url, {**options, "config_kwargs": config}, timeout)
        self.fs.retries = 1
        self._bucket, _, self._prefix = self._root.partition("/")
        self._takes_crc = True
        self._signed = SignedReader(self._sign, timeout) if SignedReader.suits(options) else None

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}" if self._prefix else path

    def _request(self, operation: str, **arguments: Any) -> Any:
        return self._call("call_s3", operation, Bucket=self._bucket, **arguments)

    def _sign(self, path: str) -> str:
        return str(self._call("url", self._full(path)))

    def size(self, path: str) -> int:
        return int(self._request("head_object", Key=self._key(path))["ContentLength"])

    def version(self, path: str) -> str:
        return str(self._request("head_object", Key=self._key(path))["ETag"])

    @contextlib.contextmanager
    def open(self, path: str, start: int, size: int) -> Iterator[Readable]:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self._signed.open(path, start, size)) if self._signed else None
            # Whatever the plain request cannot do, the client does, or explains.
            yield stream or stack.enter_context(super().open(path, start, size))

    def write(self, path: str, data: Bytes) -> None:
        view = memoryview(data)
        if len(view) <= PART_BYTES:
            self._checked_put(view, Key=self._key(path))
        else:
            self._write_parts(self._key(path), view)

    def create(self, path: str, data: bytes) -> None:
        try:
            self._checked_put(memoryview(data), Key=self._key(path), IfNoneMatch="*")
        except OSError as error:
            if _code(error) == "PreconditionFailed":
                raise FileExistsError(path) from None
            if _code(error) == "NotImplemented":
                raise NoCreateError("it does not implement If-None-Match") from error
            raise

    def copy(self, source: str, path: str, size: int) -> int | None:
        """S3 refuses one of over 5 GB. It computes the checksum as it copies; MinIO carries the source's over."""
        origin = {"Bucket": self._bucket, "Key": self._key(source)}
        algorithm = {"ChecksumAlgorithm": "CRC32C"} if self._takes_crc else {}
        reply = self._request("copy_object", Key=self._key(path), CopySource=origin, nbytes=size, **algorithm)
        crc = reply["CopyObjectResult"].get("ChecksumCRC32C")
        if not crc and self._takes_crc:
            crc = self._request("head_object", Key=self._key(path), ChecksumMode="ENABLED").get("ChecksumCRC32C")
        return int.from_bytes(base64.b64decode(crc), "big") if crc and "-" not in crc else None  # else it is of parts

    def _checked_put(self, view: memoryview, **arguments: Any) -> None:
        if self._takes_crc:
            try:
                self._send("put_object", view, _crc(view), **arguments)
                return
            except OSError as error:
                if _code(error) not in _CHECKSUM_REFUSED:
                    raise
        self._send("put_object", view, _md5(view), **arguments)
        self._takes_crc = False

    def _send(self, operation: str, view: memoryview, checksum: dict[str, str], **arguments: Any) -> Any:
        body = _Body(view) if len(view) > 1 << 16 else bytes(view)
        return self._request(operation, Body=body, nbytes=len(view), **checksum, **arguments)

    def _write_parts(self, key: str, view: memoryview) -> None:
        def begin(**algorithm: str) -> dict[str, str]:
            return {"Key": key, "UploadId": self._request("create_multipart_upload", Key=key, **algorithm)["UploadId"]}

        try:
            upload = begin(ChecksumAlgorithm="CRC32C") if self._takes_crc else begin()
        except OSError as error:
            if _code(error) not in _CHECKSUM_REFUSED:
                raise
            upload, self._takes_crc = begin(), False
        size = max(PART_BYTES, -(-len(view) // _MAX_PARTS))

        def send(number: int) -> dict[str, Any]:
            part = view[(number - 1) * size : number * size]
            crc = _crc(part) if self._takes_crc else {}
            # A few tries of its own, or one throttled part would send the whole file again.
            for attempt in tenacity.Retrying(
                retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and self.passing(error)),
                wait=jittered(0.1),
                stop=tenacity.stop_after_attempt(_PART_TRIES),
                reraise=True,
            ):
                with attempt:
                    reply = self._send("upload_part", part, crc or _md5(part), PartNumber=number, **upload)
            return {"PartNumber": number, "ETag": reply["ETag"], **crc}

        try:
            parts = in_parallel(send, range(1, -(-len(view) // size) + 1), _PARTS_AT_ONCE)
            self._request("complete_multipart_upload", MultipartUpload={"Parts": parts}, nbytes=size, **upload)
        except Exception:
            with contextlib.suppress(Exception):  # garbage collection finds what this misses
                self._request("abort_multipart_upload", **upload)
            raise

    def names(self, folder: str) -> list[str]:
        prefix = self._key(f"{folder}/" if folder else "")
        names: list[str] = []
        page: dict[str, str] = {}
        while True:
            reply = self._request("list_objects_v2", Prefix=prefix, Delimiter="/", **page)
            names += [item["Prefix"] for item in reply.get("CommonPrefixes", [])]
            names += [item["Key"] for item in reply.get("Contents", [])]
            if not reply.get("IsTruncated"):
                return [name[len(prefix) :] for name in names if name != prefix]
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    def uploads(self) -> Iterator[tuple[str, str]]:
        prefix = self._key("")
        # MinIO takes a prefix for a whole key, so the bucket's uploads are listed and sifted here.
        page: dict[str, str] = {}
        while True:
            reply = self._request("list_multipart_uploads", **page)
            for upload in reply.get("Uploads", []):
                if upload["Key"].startswith(prefix):
                    yield upload["Key"][len(prefix) :], upload["UploadId"]
            if not reply.get("IsTruncated"):
                return
            page = {name: reply[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if f"Next{name}" in reply}

    def abort(self, path: str, upload: str) -> None:
        self._request("abort_multipart_upload", Key=self._key(path), UploadId=upload)

    def passing(self, error: Exception) -> bool:
        if isinstance(error.__cause__, boto.ClientError):
            status = self._status(error)
            # An answer to HEAD has no body, so expired credentials show there as a bare 400.
            return _code(error) in _PASSING or _code(error) == "400" or status in (408, 409, 429, 500, 502, 503, 504)
        lasting = (
            boto.NoCredentialsError,
            boto.PartialCredentialsError,
            boto.ParamValidationError,
            boto.ProfileNotFound,
        )
        return not isinstance(error, lasting) and super().passing(error)

    def _status(self, error: Exception) -> int | None:
        if isinstance(error.__cause__, boto.ClientError):
            return int(error.__cause__.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))
        return super()._status(error)


def _code(error: Exception) -> str:
    cause = error.__cause__
    return str(cause.response["Error"].get("Code")) if isinstance(cause, boto.ClientError) else ""


def _crc(view: memoryview) -> dict[str, str]:
    return {"ChecksumCRC32C": base64.b64encode(crc32c(view).to_bytes(4, "big")).decode()}


def _md5(view: memoryview) -> dict[str, str]:
    return {"ContentMD5": base64.b64encode(hashlib.md5(view, usedforsecurity=False).digest()).decode()}


class _Body(io.RawIOBase):
    """Sends memory as a request body. botocore refuses a memoryview, and bytes would copy the whole file."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def __len__(self) -> int:
        return len(self._view)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = self._view[self._position : self._position + size if size >= 0 else None]
        self._position += len(chunk)
        return bytes(chunk)
