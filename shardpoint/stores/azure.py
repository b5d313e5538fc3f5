"""Azure Blob Storage, through adlfs's client: no retries of its own, and no right needed beyond the container."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from azure.core.exceptions import HttpResponseError, ResourceExistsError, ResourceNotFoundError

from shardpoint.stores.backend import Bytes
from shardpoint.stores.remote import FsspecBackend


class AzureBackend(FsspecBackend):
    def __init__(self, url: str, options: dict[str, Any], timeout: float) -> None:
        super().__init__(url, options, timeout)
        self._container = self.fs.service_client.get_container_client(self._root.partition("/")[0])

    def _key(self, path: str) -> str:
        return self._full(path).partition("/")[2]

    def _request(self, call: Callable[..., Awaitable[Any]], *args: object, nbytes: int = 0, **kwargs: object) -> Any:
        """The SDK would retry inside our deadline, and so hide that the store is throttling."""
        try:
            return self._in_time(call, *args, nbytes=nbytes, retry_total=0, **kwargs)
        except ResourceNotFoundError as error:
            raise FileNotFoundError(error.reason) from error

    def _properties(self, path: str) -> Any:
        return self._request(self._container.get_blob_client(self._key(path)).get_blob_properties)

    def _info(self, path: str) -> dict[str, Any]:
        found = self._properties(path)
        return {"size": found.size, "etag": found.etag}

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        async def download(**options: Any) -> bytes:
            stream = await self._container.download_blob(self._key(path), start, stop - start, **options)
            return bytes(await stream.readall())

        return bytes(self._request(download, nbytes=stop - start))

    def write(self, path: str, data: Bytes) -> None:
        self._upload(path, bytes(data), overwrite=True)

    def create(self, path: str, data: bytes) -> None:
        try:
            self._upload(path, data, overwrite=False)
        except ResourceExistsError as error:  # the SDK has this class for every conflict
            if getattr(error, "error_code", None) == "BlobAlreadyExists":
                raise FileExistsError(path) from None
            raise

    def copy(self, source: str, path: str, size: int) -> None:
        """Within one account a copy usually ends at once. One that does not is given up."""
        origin, blob = (self._container.get_blob_client(self._key(one)) for one in (source, path))
        begun = self._request(blob.start_copy_from_url, origin.url)
        if begun["copy_status"] != "success":
            self._request(blob.abort_copy, begun["copy_id"])
            raise TimeoutError("the copy did not end at once")

    def _upload(self, path: str, data: bytes, overwrite: bool) -> None:
        """Each request carries an MD5, which the server compares before the blob appears."""
        blob = self._container.get_blob_client(self._key(path))
        self._request(blob.upload_blob, data, overwrite=overwrite, validate_content=True, nbytes=len(data))

    def names(self, folder: str) -> list[str]:
        prefix = f"{self._key(folder)}/".lstrip("/")

        async def listed(**options: Any) -> list[str]:
            return [item.name async for item in self._container.walk_blobs(prefix or None, **options)]

        return [name[len(prefix) :] for name in self._request(listed) if name != prefix]

    def delete(self, path: str) -> None:
        """A hierarchical namespace shows a folder as a marked blob, and refuses to delete one that is not empty."""
        with contextlib.suppress(FileNotFoundError):
            if not path.endswith("/"):
                self._request(self._container.delete_blob, self._key(path))
            elif self._properties(path).metadata.get("hdi_isfolder") == "true":
                with contextlib.suppress(HttpResponseError):
                    self._request(self._container.delete_blob, self._key(path))

    def passing(self, error: Exception) -> bool:
        return getattr(error, "error_code", None) == "Md5Mismatch" or super().passing(error)
