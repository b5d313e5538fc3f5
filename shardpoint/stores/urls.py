"""What a URL means as people type it: a folder on a local disk, a place in a store, or a slip."""

import os
import re

from shardpoint.errors import UsageError

Url = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)(?:://|::)")
_BROKEN_SCHEME = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|file)(?::(?!//|:)[/\\]*|//)(.*)", re.IGNORECASE)
_VARIABLE = re.compile(r"(?:\w+://)?\$\{?([A-Za-z_]\w*)")


def local_path(url: Url, base: Url = "") -> str | None:
    """Gives the absolute path that a URL stands for, if it is on a local disk."""
    _refuse_slips(os.fspath(url))
    text = re.sub(r"^(file|local)://", "", os.fspath(url))
    return None if _SCHEME.match(text) else os.path.abspath(os.path.join(base, os.path.expanduser(text)))


def split_url(url: Url) -> tuple[str, str]:
    path = local_path(url)
    folder, _, name = os.fspath(url).rstrip("/").rpartition("/")
    return os.path.split(path) if path else (folder, name)


def without_password(url: str) -> str:
    return re.sub(r"(:/*[^/:@]*):[^/@]*@", r"\1:***@", url)


def _refuse_slips(text: str) -> None:
    """Each would be a local folder of an odd name. It is not corrected, since a run may already lie in that folder."""
    shown = without_password(text)
    literal = f"For a local folder of that very name, write './{shown}'"
    if text[:1].isspace():
        raise UsageError(f"{shown!r} begins with white space. Remove it. {literal}")
    if slip := _BROKEN_SCHEME.fullmatch(shown):
        meant = f"{slip[1].lower()}://{'/' * (slip[1].lower() == 'file')}{slip[2]}"
        raise UsageError(f"{shown!r} is no URL. Did you mean {meant}? {literal}")
    if variable := _VARIABLE.match(text):
        raise UsageError(
            f"{shown!r} names the environment variable {variable[1]}, which nothing has expanded. A config reads one "
            f"that is written ${{{variable[1]}}}. {literal}"
        )
