"""The keys of a run's YAML file."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from shardpoint.format.manifest import Mode
from shardpoint.format.records import Best
from shardpoint.plan.modes import known_mode
from shardpoint.runs.retention import Retention

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|sec|s|min|m|h|d)\s*"


def _number(value: object) -> object:
    """Text such as "1e4" is a number, wherever it came from; true is not."""
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    if isinstance(value, str) and re.fullmatch(r"\s*[\d_.]+[eE][-+]?\d+\s*", value):
        return float(value)
    return value


Whole = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=1 << 62)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1, lt=1 << 62)]
Amount = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
_COUNT: TypeAdapter[int] = TypeAdapter(Count)


def _duration(value: object) -> timedelta:
    if not isinstance(value, str) or not re.fullmatch(f"(?:{_PART})+", value.strip()):
        raise ValueError("should be a duration with its unit, such as 30s, 10m or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, value))
    if not 0 < seconds < 1e10:
        raise ValueError("should be longer than zero, and shorter than centuries")
    return timedelta(seconds=seconds)


def _duration_or_zero(value: object) -> timedelta:
    return timedelta() if re.fullmatch(r"0+\s*(ms|sec|s|min|m|h|d)?|never", str(value).strip()) else _duration(value)


def _steps_or_duration(value: object) -> int | timedelta | Literal["auto"]:
    if value == "auto":
        return "auto"
    try:
        return _duration(value) if re.search(r"[smhd]", str(value)) else _COUNT.validate_python(value)
    except ValueError:
        raise ValueError("should be auto, a number of steps, or a duration such as 30s, 10m or 1h30m") from None


def _snapshot_period(value: object) -> int | str:
    try:
        return value if value in ("auto", "never") else _COUNT.validate_python(value)
    except ValueError:
        raise ValueError("should be auto, never or a number of steps") from None


def _shown(value: object) -> object:
    return f"{value.total_seconds():.10g}s" if isinstance(value, timedelta) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "integer"]})
Duration = Annotated[timedelta, PlainValidator(_duration), PlainSerializer(_shown), WithJsonSchema({"type": "string"})]
Period = Annotated[
    int | timedelta | Literal["auto"], PlainValidator(_steps_or_duration), PlainSerializer(_shown), _TEXT_OR_NUMBER
]
Switch = Annotated[bool, WithJsonSchema({"enum": [True, False, "on", "off", "yes", "no"]})]
Names = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
_Off = Literal[False, "off", "no", "never"]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True)


class Range(Section):
    min: Count
    max: Count

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min should be at most max")
        return self


def _range(value: object) -> object:
    if isinstance(value, dict | Range):
        return value
    try:
        return dict.fromkeys(("min", "max"), _COUNT.validate_python(value))
    except ValueError:
        raise ValueError("should be a whole number of at least 1, or {min: ..., max: ...}") from None


def _chips(count: int) -> int:
    if count not in (0, 1, 2, 4, 8):
        raise ValueError("should be 1, 2, 4 or 8, since Ray divides a host's chips in no other way")
    return count


class Workers(Section):
    count: Annotated[
        Range,
        BeforeValidator(_range, json_schema_input_type=int | Range),
        PlainSerializer(lambda count: count.min if count.min == count.max else dict(count)),
    ] = Range(min=1, max=1)
    """How many workers; with min and max, the run shrinks and grows with the cluster."""
    cpus: Amount = 1.0
    gpus: Whole = 0
    """For each worker. Each is one replica."""
    tpus: Annotated[Whole, AfterValidator(_chips)] = 0
    """Chips of one host, which one worker drives: 1, 2, 4 or 8."""
    resources: dict[str, Amount] = {}
    """Other Ray resources that each worker needs."""
    cpu_devices: Count = 1
    """Replicas in each worker, with no accelerator."""
    start_timeout: Duration = timedelta(minutes=15)
    """How long a start waits for a cluster that is busy or can grow."""
    return_timeout: Duration = timedelta(days=7)
    """How long a run that has lost nodes waits to have the least workers again."""

    @model_validator(mode="after")
    def _has_one_kind_of_device(self) -> Self:
        if sum((self.gpus > 0, self.tpus > 0, self.cpu_devices > 1)) > 1:
            raise ValueError("should have only one of gpus, tpus and cpu_devices")
        if self.tpus and self.count.max > 1:
            raise ValueError("should have a count of 1 with tpus: one worker drives the chips of one host")
        if self.resources.keys() & {"CPU", "GPU", "TPU"} or not self.bundle:
            raise ValueError("should ask for at least one resource, and for CPU, GPU and TPU by cpus, gpus and tpus")
        return self

    @property
    def may_resize(self) -> bool:
        return self.count.max > self.count.min

    @property
    def bundle(self) -> dict[str, float]:
        asked = {"CPU": self.cpus, "GPU": self.gpus, "TPU": self.tpus, **self.resources}
        return {name: amount for name, amount in asked.items() if amount}


class KeepBest(Section):
    metric: Text
    mode: Mode | None = None
    """It may be left out for a loss, and for a metric of Keras's."""
    count: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _with_known_mode(cls, given: object) -> object:
        return {"mode": known_mode(given.get("metric")), **given} if isinstance(given, dict) else given


def _off(value: object, check: ValidatorFunctionWrapHandler) -> object:
    return None if value is False or value in ("off", "no", "never") else check(value)


class Keep(Section):
    """A key that is left out keeps the value that the run last had."""

    last: Count = 3
    every: Annotated[Count | None, WrapValidator(_off, json_schema_input_type=Count | _Off | None)] = None
    """Also keep the first checkpoint at or after each multiple of this many steps."""
    best: Annotated[KeepBest | None, WrapValidator(_off, json_schema_input_type=KeepBest | _Off | None)] = None

    @property
    def best_metric(self) -> str | None:
        return self.best.metric if self.best else None

    def retention(self) -> Retention:
        best = Best(**self.best.model_dump(exclude_none=True)) if self.best else None
        return Retention(self.last, self.every, best, left_out=frozenset(Keep.model_fields) - self.model_fields_set)


class Checkpoint(Section):
    url: Text
    """Any fsspec URL. A relative path is relative to the config."""
    storage_options: dict[str, Any] = {}
    every: Period = timedelta(minutes=10)
    """A duration, a number of steps, or auto."""
    keep: Keep = Keep()
    replica_check: Annotated[Literal["error", "warn", "off"], BeforeValidator(lambda v: "off" if v is False else v)] = (
        "error"
    )
    fencing: Switch = True
    changed_rows: Switch = False
    """Store a large table as a base and the rows that differ from it. Stock TensorFlow cannot read such a table."""

    def options_for(self, url: str) -> dict[str, Any]:
        """Gives another URL these storage options, if it has the same scheme."""
        return self.storage_options if url.partition("://")[0] == self.url.partition("://")[0] else {}


class InitFrom(Section):
    url: Text
    """A run, RUN@STEP, RUN@best, a TensorFlow checkpoint, a SavedModel or safetensors."""
    include: Names = []
    rename: dict[str, str] = {}
    """From the stored path to the program's."""
    grow: Switch = False
    """Whether tables and vocabularies may have grown. Rows then follow their tokens."""
    storage_options: dict[str, Any] | None = None
    """By default the checkpoint's, where both URLs have one scheme."""


def _class_names(names: list[str]) -> list[str]:
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"should be a list of exceptions, such as [OSError, mine.Flaky], and {name!r} is not one")
    return names


class Recovery(Section):
    snapshot_every: Annotated[int | Literal["auto", "never"], PlainValidator(_snapshot_period), _TEXT_OR_NUMBER] = (
        "auto"
    )
    standby: Switch = True
    max_restarts: Whole = 5
    """In a row, with no progress between them."""
    on_nan: Literal["stop", "rollback", "continue"] = "stop"
    """What follows when a trainable weight turns NaN or infinite."""
    on_untracked: Literal["error", "afresh"] = "error"
    """What follows when a step changes a variable that is not tracked, and so would start afresh after a failure."""
    retry_on: Annotated[Names, AfterValidator(_class_names)] = ["ConnectionError", "TimeoutError"]
    """Exceptions, with their subclasses, after which the run recovers as from a dead worker."""
    peer_timeout: Duration = timedelta(seconds=10)
    """How long a worker may be silent to its peers before it counts as dead."""
    hang_timeout: Duration = timedelta(minutes=30)
    outage_timeout: Duration = timedelta(hours=1)
    """How long to train on while saves fail."""
    keep_snapshots: Annotated[
        timedelta, PlainValidator(_duration_or_zero), PlainSerializer(_shown), _TEXT_OR_NUMBER
    ] = timedelta(minutes=10)
    """How long a shared cluster holds the snapshots after the coordinator has died. 0 turns that off."""
    afresh_on_resize: Names = []
    """Tracked paths, such as a stream's, that start afresh on another number of workers."""

    @property
    def takes_snapshots(self) -> bool:
        return self.snapshot_every != "never"


def resize_warning(cause: str, path: str) -> str:
    return (
        f"{cause}, so the run will fail when its number of workers changes. To start it afresh then, set "
        f"recovery.afresh_on_resize: [{path}]. Or give workers.count one number"
    )


class Job(Section):
    pip: Names = []
    env_vars: dict[str, str] = {}
    excludes: Names = []
    """What beside the config not to upload, as in .gitignore."""
    includes: Names = []
    """What to upload although it would be left out, as a hidden file, a key file or a link out of the folder is."""


def _reference(value: object) -> object:
    if not isinstance(value, str) or not re.fullmatch(r"\w+(\.\w+)*:\w+", value) or ".py:" in value:
        raise ValueError("should be module:function, such as train_lm:train for the function train in train_lm.py")
    return value


class Config(Section):
    """A Shardpoint run."""

    train: Annotated[str, BeforeValidator(_reference)]
    """module:function. The config's folder is on the import path."""
    params: dict[str, Any] = {}
    """Keyword arguments of the function."""
    steps: Count | None = None
    """The run ends when this many are done, over all restarts. Leave it out where the function's own loop ends."""
    seed: Annotated[Whole, Field(lt=1 << 32)] = 0
    workers: Workers = Workers()
    checkpoint: Checkpoint
    resume: Literal["auto", "never"] = "auto"
    init_from: Annotated[
        InitFrom | None,
        BeforeValidator(
            lambda v: {"url": v} if isinstance(v, str) else v, json_schema_input_type=InitFrom | str | None
        ),
    ] = None
    """A warm start at step 0, for an empty run alone."""
    recovery: Recovery = Recovery()
    job: Job = Job()

    @property
    def init_from_options(self) -> dict[str, Any]:
        assert self.init_from is not None
        own = self.init_from.storage_options
        return self.checkpoint.options_for(self.init_from.url) if own is None else own


def json_schema() -> dict[str, Any]:
    """Any single value may also be a ${NAME}, and keys that begin with x- hold anchors."""
    schema = Config.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for name, field in section["properties"].items():
            about = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
            about.pop("title", None)
            section["properties"][name] = {**about, "anyOf": [field, {"type": "string", "pattern": r"\$\{.+\}"}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "patternProperties": {"^x-": {}}}
