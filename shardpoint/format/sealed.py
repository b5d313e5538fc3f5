"""JSON files that carry their format version and a checksum: manifests and log records."""

import contextlib
import re
from collections.abc import Iterator
from typing import ClassVar, TypeVar

from crc32c import crc32c
from pydantic import BaseModel, ConfigDict, ValidationError

from shardpoint.errors import DamagedError, VersionError

_VERSION = re.compile(rb'\{\s*"format":\s*(\d{1,9})\b')
_ENVELOPE = re.compile(rb'\{"format":[1-9],"crc32c":"([0-9a-f]{8})","content":(.*)\}\n', re.DOTALL)


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)
    FORMAT: ClassVar[int] = 1  # the newest version of this kind of file

    @property
    def version(self) -> int:
        return self.FORMAT


S = TypeVar("S", bound=Stored)


def seal(content: Stored) -> bytes:
    return envelope(content.model_dump_json(exclude_defaults=True).encode(), content.version)


def envelope(body: bytes, version: int = 1) -> bytes:
    return b'{"format":%d,"crc32c":"%08x","content":%s}\n' % (version, crc32c(body), body)


def unseal(data: bytes, kind: type[S]) -> S:
    version = _VERSION.match(data)
    if version and int(version[1]) > kind.FORMAT:
        raise VersionError(f"it has format version {int(version[1])}, newer than {kind.FORMAT}. Upgrade Shardpoint")
    parts = _ENVELOPE.fullmatch(data)
    if not parts or int(parts[1], 16) != crc32c(parts[2]):
        raise DamagedError("it is cut short, or does not match its checksum")
    with as_damage():
        return kind.model_validate_json(parts[2])


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """Turns the failure to validate stored content into a DamagedError."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise DamagedError(f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}") from None
