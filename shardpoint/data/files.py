"""Finding the files of a data set, and noticing that they have changed."""

import functools
import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from crc32c import crc32c

from shardpoint.errors import UsageError
from shardpoint.format.names import without_credentials
from shardpoint.stores.store import Options, Store, open_store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel
from shardpoint.stores.urls import Url, split_url

_NAMED = 5


class File(NamedTuple):
    store: Store
    name: str
    version: str

    @property
    def url(self) -> str:
        return self.store.url_of(self.name)


def find(urls: Url | Iterable[Url], storage_options: Options) -> list[File]:
    """Keeps the order given. A * in a file's name matches in its folder, and the matches are sorted."""
    store_at = functools.cache(lambda folder: open_store(folder, storage_options))
    found: list[tuple[Store, str]] = []
    for url in [urls] if isinstance(urls, str | os.PathLike) else urls:
        folder, name = split_url(url)
        store = store_at(folder)
        matched = [n for n in store.names() if fnmatchcase(n, name.replace("[", "[[]"))] if "*" in name else [name]
        if not matched:
            hint = ". A * matches within a file's name, and not in a folder's" * ("*" in folder)
            raise UsageError(f"no file matches {store.url_of(name)}{hint}")
        found += [(store, name) for name in matched]
    if not found:
        raise UsageError("a data set needs at least one file")
    return list(in_parallel(lambda one: File(*one, one[0].version(one[1])), found, REMOTE_THREADS))


def listing(files: Sequence[File]) -> str:
    """It is stored, so the URLs lose their user, password and query, which may be secrets."""
    return "\n".join(f"{crc32c(file.version.encode()):08x} {without_credentials(file.url)}" for file in files)


def names(listing: str) -> list[str]:
    return [line.rpartition("/")[2] for line in listing.split("\n")]


def changes(before: str, now: str) -> str:
    """Describes how two listings differ, or gives empty text."""
    old, new = ({line[9:]: line[:8] for line in text.split("\n")} for text in (before, now))
    found = [f"{url} has changed" for url in new if old.get(url, new[url]) != new[url]]
    found += [f"{url} is new" for url in new if url not in old] + [f"{url} is gone" for url in old if url not in new]
    if not found and before != now:
        return "they are in another order"
    return "; ".join(found[:_NAMED]) + f"; and {len(found) - _NAMED} more" * (len(found) > _NAMED)
