"""The one schema of some Parquet files, with the columns that their folders stand for. Importing this needs pyarrow."""

import json
import math
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from shardpoint.data.arrow import require_unique
from shardpoint.data.files import File
from shardpoint.errors import UsageError


class Schemas:
    """A file may lack a column, which is then null, and may have it in a narrower type than others."""

    def __init__(self, files: Sequence[File], footers: Sequence[pq.FileMetaData], wanted: Sequence[str] | None) -> None:
        self._files = files
        of_folders, self._partitions = _partitions([file.name for file in files])
        schemas = [footer.schema.to_arrow_schema() for footer in footers]
        first = next((one for one, footer in zip(schemas, footers, strict=True) if footer.num_rows), schemas[0])
        require_unique(first.names)
        usual = [name for name in first.names if not name.startswith("__index_level_")]
        self.common = pa.schema(
            self._field(name, schemas, of_folders) for name in wanted or dict.fromkeys([*usual, *of_folders.names])
        )

    def _field(self, name: str, schemas: Sequence[pa.Schema], of_folders: pa.Schema) -> pa.Field:
        having = [
            (file, schema.field(name))
            for file, schema in zip(self._files, schemas, strict=True)
            if name in schema.names
        ]
        if not having:
            if name in of_folders.names:
                return of_folders.field(name)
            raise UsageError(
                f"{self._files[0].url} has no column {name}. It has {', '.join(schemas[0].names + of_folders.names)}"
            )
        kinds = {str(field.type): (file, field) for file, field in reversed(having)}
        (first_file, first), *others = sorted(kinds.values(), key=having.index)
        common = pa.schema({name: _common_form(first)})
        for file, field in others:
            try:
                common = pa.unify_schemas(
                    [common, pa.schema({name: _common_form(field)})], promote_options="permissive"
                )
            except pa.ArrowException:
                raise UsageError(
                    f"the column {name} is {first.type} in {first_file.url}, and {field.type} in {file.url}. Mend the "
                    "files, or leave it out of columns="
                ) from None
        return common.field(name)

    def conformed(self, file: int, table: pa.Table, names: Sequence[str]) -> pa.Table:
        """Gives these columns of what was read from a file, in their common types."""

        def column(field: pa.Field) -> pa.Array:
            if field.name not in table.column_names:
                value = self._partitions[file].get(field.name)
                return (
                    pa.nulls(len(table), field.type) if value is None else pa.repeat(value, len(table)).cast(field.type)
                )
            chunks = table[field.name]
            array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            try:
                return array.cast(getattr(field.type, "storage_type", field.type)).cast(field.type)
            except pa.ArrowException as error:
                raise UsageError(
                    f"the column {field.name} of {self._files[file].url} is no {field.type}: {error}"
                ) from None

        return pa.table({name: column(self.common.field(name)) for name in names})


def _partitions(paths: list[str]) -> tuple[pa.Schema, list[dict[str, object]]]:
    """Gives the columns that folders such as day=3 stand for, and each file's values. It opens no file."""
    options = ds.FileSystemFactoryOptions(partitioning=ds.HivePartitioning.discover(), selector_ignore_prefixes=[])
    # A null is as if the folder were not there. pyarrow would raise for a column that has nothing else.
    parts = (
        [part for part in path.split("/")[:-1] if not part.endswith("=__HIVE_DEFAULT_PARTITION__")] for path in paths
    )
    folders = ["/".join([".", *some, "file"]) for some in parts]
    factory = ds.FileSystemDatasetFactory(pyarrow.fs.LocalFileSystem(), folders, ds.ParquetFileFormat(), options)
    schema = factory.inspect(fragments=0)
    return schema, [ds.get_partition_keys(one.partition_expression) for one in factory.finish(schema).get_fragments()]


def _common_form(field: pa.Field) -> pa.DataType:
    """Writers differ in how they lay out the same values."""
    kind, notes = field.type, field.metadata or {}
    if notes.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):  # where Ray Data is not imported
        shape = json.loads(notes[b"ARROW:extension:metadata"])
        return pa.fixed_shape_tensor(kind.value_type, shape) if math.prod(shape) else kind
    if pa.types.is_dictionary(kind):
        return _common_form(field.with_type(kind.value_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_common_form(kind.value_field))
    wide = {
        "string": pa.large_string(),
        "string_view": pa.large_string(),
        "binary": pa.large_binary(),
        "binary_view": pa.large_binary(),
    }
    return wide.get(str(kind), kind)
