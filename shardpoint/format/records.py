"""The records of a run's log, and the family of checkpoints that each one lists."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from shardpoint.format.manifest import Metrics, Mode
from shardpoint.format.sealed import Stored, as_damage

MAX_BYTES = 16 << 20
_FOLDER = r"step-([0-9]{9,19})-a([0-9]{1,12})-r([0-9]{1,12})"


class Folder(NamedTuple):
    step: int
    claim: int
    record: int  # the one that commits it

    @classmethod
    def parse(cls, name: str) -> "Folder | None":
        match = re.fullmatch(_FOLDER, name)
        return cls(*map(int, match.groups())) if match else None

    def __str__(self) -> str:
        return f"step-{self.step:09d}-a{self.claim}-r{self.record}"


class CheckpointEntry(Stored):
    folder: Annotated[str, Field(pattern=f"^{_FOLDER}$")]
    parent: PositiveInt | None = None  # the record of its nearest ancestor that is still listed
    time: Annotated[int, Field(ge=0, lt=1 << 37)]
    size: NonNegativeInt
    reused: NonNegativeInt = 0  # of those bytes, what its save did not send, as the store had them
    workers: PositiveInt
    metrics: Metrics = {}
    finite: bool = True
    damaged: bool = False
    batches: NonNegativeInt = 0  # as in Progress

    @property
    def step(self) -> int:
        return int(self.folder.split("-")[1])

    @property
    def place(self) -> tuple[int, int]:
        return self.step, self.batches

    @property
    def record(self) -> int:
        return int(self.folder.rpartition("r")[2])


class Best(Stored):
    metric: str
    mode: Mode = "min"
    count: PositiveInt = 1

    def cost(self, metrics: Metrics) -> float:
        """A lower cost is better. It is infinite where there is no finite value."""
        value = metrics.get(self.metric)
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


class Keep(Stored):
    last: PositiveInt
    every: PositiveInt | None = None
    until: NonNegativeInt = 0  # a record. All that was committed up to it stays, as its rules are not known


class _Fields(Stored):
    number: PositiveInt
    kind: Literal["claim", "commit", "finish"]
    token: str
    head: PositiveInt | None = None  # the record that committed the checkpoint to resume from
    checkpoints: list[CheckpointEntry] = []
    spared: list[PositiveInt] = []  # damaged records, whose folders are never collected
    best: Best | None = None
    keep: Keep | None = None
    finished: NonNegativeInt | None = None  # the `steps` of a run that has ended


class Page(Stored):
    """Refers to a file that lists some of a record's checkpoints."""

    name: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]  # how the SHA-256 of the file begins
    size: Annotated[int, Field(gt=0, le=MAX_BYTES)]


class PageContent(Stored):
    FORMAT = 2

    checkpoints: list[CheckpointEntry]


class PagedRecord(_Fields):
    """Holds a record as it is stored. Its own `checkpoints` follow those of its pages."""

    FORMAT = 2

    pages: list[Page] = []

    def whole(self, paged: list[CheckpointEntry]) -> "Record":
        fields = {name: getattr(self, name) for name in Record.model_fields}
        with as_damage():
            return Record(**{**fields, "checkpoints": [*paged, *self.checkpoints]})


class Record(_Fields):
    @model_validator(mode="after")
    def _is_a_family(self) -> Self:
        seen: set[int | None] = {None}
        for entry in self.checkpoints:
            if entry.record in seen or entry.parent not in seen or entry.record > self.number:
                raise ValueError(f"{entry.folder} is out of place")
            seen.add(entry.record)
        if self.head not in seen or (self.head is None and self.checkpoints):
            raise ValueError("the head is not listed")
        return self

    def stored(self, paged: Mapping[Page, list[CheckpointEntry]]) -> Stored:
        """Gives what to store, if these pages have its first checkpoints. Without pages that is of format 1."""
        rest = self.checkpoints[sum(map(len, paged.values())) :]
        return PagedRecord(**{**dict(self), "checkpoints": rest}, pages=list(paged)) if paged else self

    def lineage(self) -> list[CheckpointEntry]:
        """Gives the head and its undamaged ancestors, oldest first."""
        line, wanted = [], self.head
        for entry in reversed(self.checkpoints):
            if entry.record == wanted:
                wanted = entry.parent
                if not entry.damaged:
                    line.append(entry)
        return line[::-1]

    def abandoned(self) -> list[CheckpointEntry]:
        live = {entry.record for entry in self.lineage()}
        return [entry for entry in self.checkpoints if entry.record not in live]


def without(checkpoints: list[CheckpointEntry], records: Collection[int]) -> list[CheckpointEntry]:
    """Leaves some out, and hands their children to the nearest ancestor that stays."""
    heirs: dict[int | None, int | None] = {}
    rest = []
    for entry in checkpoints:
        parent = heirs.get(entry.parent, entry.parent)
        if entry.record in records:
            heirs[entry.record] = parent
        else:
            rest.append(entry if parent == entry.parent else entry.model_copy(update={"parent": parent}))
    return rest


def as_numbers(metrics: Metrics) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def storable(metrics: Mapping[str, float]) -> Metrics:
    return {name: float(value) if math.isfinite(value) else None for name, value in metrics.items()}
