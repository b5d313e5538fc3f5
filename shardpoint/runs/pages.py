"""Pages: files that hold the older part of a long list of checkpoints, so that each record need not repeat it.

Many records depend on one page, so it is stored twice. It is named for its content, and is never changed or deleted.
"""

import bisect
import functools
import hashlib
from collections.abc import Mapping, Sequence

from shardpoint.errors import DamagedError, MissingError
from shardpoint.format.records import CheckpointEntry, Page, PageContent
from shardpoint.format.sealed import seal, unseal
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

_ENTRIES = 32  # in a full page

Paged = Mapping[Page, list[CheckpointEntry]]  # in the order of the list


def _paths(page: Page) -> list[str]:
    return [f"log/pages/{page.name}-{copy}.json" for copy in "ab"]


def _name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _divide(entries: list[CheckpointEntry], before: Paged) -> list[list[CheckpointEntry]]:
    """Keeps the earlier bounds, so that a removal changes one page. What fills no page is left out."""
    groups: list[list[CheckpointEntry]] = []
    start = 0
    for earlier in before.values():
        stop = bisect.bisect_right(entries, earlier[-1].record, key=lambda entry: entry.record)
        if groups and len(groups[-1]) + stop - start <= _ENTRIES:
            groups[-1] += entries[start:stop]
        elif stop > start:
            groups.append(entries[start:stop])
        start = stop
    return groups + [entries[at : at + _ENTRIES] for at in range(start, len(entries) - _ENTRIES + 1, _ENTRIES)]


def write_pages(store: Store, entries: list[CheckpointEntry], before: Paged) -> Paged:
    """Gives pages for the first of the entries. It writes those that are not among the pages of the record before."""
    known = {group[0].record: (page, group) for page, group in before.items()}
    paged, files = {}, dict[str, bytes]()
    for group in _divide(entries, before):
        page, content = known.get(group[0].record, (None, None))
        if page is None or content != group:
            data = seal(PageContent(checkpoints=group))
            page = Page(name=_name(data), size=len(data))
            files |= dict.fromkeys(_paths(page), data)
        paged[page] = group
    in_parallel(lambda path: store.write(path, files[path]), list(files), REMOTE_THREADS)
    return paged


def read_pages(store: Store, pages: Sequence[Page]) -> list[CheckpointEntry]:
    return [entry for group in in_parallel(functools.partial(_read, store), pages, REMOTE_THREADS) for entry in group]


@functools.lru_cache(1024)  # `follow` and `status` read the log again and again
def _read(store: Store, page: Page) -> list[CheckpointEntry]:
    for path in _paths(page):
        try:
            if _name(data := store.read_range(path, 0, page.size)) == page.name:
                return unseal(data, PageContent).checkpoints
        except (MissingError, DamagedError):
            continue
    raise DamagedError(f"both copies of its page {store.url_of(_paths(page)[0])} are damaged or missing")
