"""Keeping secrets out of everything that we print or store."""

import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|pass_?phrase|credential|conn(ection)?_?str(ing)?$|authorization|webhook"
    r"|(api|access|auth|private)_?(key|token)|^tf_token_"
    r"|(^|[_.\-])(key|key_id|token|sas|pass|pw|auth|bearer|jwt|pat|sig|signature|cookies?)(_?\d+)?$"
    r"|token$|(db|sql|user|admin|mail)pass$|^(?!(?-i:(OLD)?PWD$)).*pwd$",  # PWD itself is the shell's folder
    re.IGNORECASE,
)
_USER = re.compile(r"(?<![\w+])([\w+]+)://([^/:@\s]*)(?::([^/\s]*))?@")
_NAMES_A_PLACE = ("abfs", "abfss", "wasb", "wasbs", "az", "oci", "ssh", "git+ssh", "sftp", "hdfs")  # before its @
_TOKEN_AS_USER = ("http", "git+http", "ws", "redis", "nats")
_IN_QUERY = re.compile(r"[?&]([\w.\-]+)=([^&\s\"'#]+)")
# As in a connection string, a command line or a header.
_IN_TEXT = re.compile(r"(?<![\w.\-/])([\w.\-]+)[\"']?\s*(?:=|:(?!/))\s*[\"']?([^&;,\s\"']+)")
_OPTION = re.compile(r"--([\w\-]+)\s+([^\s\-]\S*)")
_BY_FORM = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|xox[abpr]-|sk-|AIza)[\w\-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w\-]{8,}\.[\w\-]{8,}\.[\w\-]+)|(?<=Bearer )[\w.~+/=\-]{12,}|(?<=: Basic )[\w+/=]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
)
_SHORTEST = 6  # masking every "key" or "1" in a log would hide more than it protects
_LONGEST_USER = 19  # beside a password. A longer one is a token


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Gives the parts of any text that are secrets by their form or by their place in a URL."""
    yield from (found.span() for found in _BY_FORM.finditer(text))
    yield from (found.span(2) for found in _IN_QUERY.finditer(text) if found[1] == "code" or is_secret_name(found[1]))
    for found in _USER.finditer(text) if "://" in text else ():
        scheme, user, password = found.groups()
        is_token = len(user) > _LONGEST_USER or (
            password in (None, "", "x-oauth-basic") and scheme.startswith(_TOKEN_AS_USER)
        )
        yield from [found.span(2)] if user and is_token and scheme not in _NAMES_A_PLACE else ()
        yield from [found.span(3)] if password else ()


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Gives the values of keys that are named like secrets, and the secrets within other text."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, is_secret or is_secret_name(str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, is_secret)
    elif is_secret and type(value) in (str, int):
        yield str(value)
    elif isinstance(value, str):
        within = [value[start:stop] for start, stop in _spans(value)]
        yield from (*within, *map(urllib.parse.unquote, within))
        pairs = [*_IN_TEXT.findall(value), *_OPTION.findall(value)]
        yield from (text for name, text in pairs if is_secret_name(name) and text not in ("Bearer", "Basic"))


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def learn(self, secrets: Iterable[str]) -> None:
        """Output comes a line at a time, so each line of a secret is one too."""
        parts = (part for secret in secrets for part in (secret, *map(str.strip, secret.splitlines())))
        self._secrets = sorted({*self._secrets, *(s for s in parts if len(s) >= _SHORTEST)}, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        parts, end = [], 0
        for start, stop in sorted(_spans(text)):
            parts += [text[end:start], MASK] if start >= end else []
            end = max(end, stop)
        return "".join([*parts, text[end:]])

    def data(self, value: Any, is_secret: bool = False) -> Any:
        if isinstance(value, Mapping):
            return {key: self.data(item, is_secret or is_secret_name(str(key))) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item, is_secret) for item in value]
        if isinstance(value, str):
            return MASK if is_secret else self.text(value)
        return MASK if is_secret and str(value) in self._secrets else value


redactor = Redactor()  # one for the process, since whatever prints must use it
