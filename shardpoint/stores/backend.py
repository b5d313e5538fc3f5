"""What Shardpoint asks of a store. Each call is one try, and raises the store's own errors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

Bytes = bytes | memoryview


class Readable(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


class NoCreateError(OSError):
    """The store cannot create a file only if it is absent."""


class Backend(Protocol):
    """Paths are relative to the backend's root, and literal. An absent file is a FileNotFoundError."""

    remote: bool
    links: bool  # whether a copy shares its bytes with the original, and so shares any damage to them

    def size(self, path: str) -> int: ...

    def version(self, path: str) -> str:
        """Gives text that changes when the file does."""

    def open(self, path: str, start: int, size: int) -> AbstractContextManager[Readable]:
        """Gives a stream of a range that is not empty. It ends early only where the file does."""

    def write(self, path: str, data: Bytes) -> None:
        """Writes a file whole and durably, or not at all."""

    def create(self, path: str, data: bytes) -> None:
        """Does what `write` does, but raises a FileExistsError where the path is taken."""

    def copy(self, source: str, path: str, size: int) -> int | None:
        """Copies a file whole, durably with the next write to its folder. It gives the CRC32C if the server has it."""

    def inode(self, path: str) -> int:
        """Gives a number that is equal for paths that share their bytes, in a store that `links`."""

    def names(self, folder: str) -> list[str]:
        """Gives what lies directly in a folder, folders with a final slash. Empty where there is no such folder."""

    def delete(self, path: str) -> None:
        """Removes a file, or with a final slash an empty folder. What is absent is no error."""

    def uploads(self) -> Iterator[tuple[str, str]]:
        """Gives the path and id of each upload that was begun in parts and not finished."""

    def abort(self, path: str, upload: str) -> None: ...

    def passing(self, error: Exception) -> bool:
        """Tells whether another try may end otherwise."""

    def throttled(self, error: Exception) -> bool:
        """Tells whether the store has answered, with a request to slow down."""
