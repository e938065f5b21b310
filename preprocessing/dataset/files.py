"""Reads the files of a dataset in the current format."""

import dataclasses
import posixpath
from collections.abc import Iterable, Sequence

import tensorflow as tf
import tensorflow_gnn as tfgnn

from configs.errors import RunError
from preprocessing.columns import Columns, DataSplit
from preprocessing.dataset import tfrecords
from preprocessing.dataset.manifest import SCHEMA_FILE, Manifest, read_manifest
from preprocessing.schema import TABLES


@dataclasses.dataclass(frozen=True)
class DatasetFiles:
    """The files that `manifest` lists. Subclasses in `migration.py` read earlier formats."""

    directory: str
    manifest: Manifest

    def get_vocabulary_path(self, kind: str) -> str:
        return self._resolve_paths([f"vocabularies/{kind}.txt"])[0]

    def read_ids(self, kind: str) -> list[str]:
        with tf.io.gfile.GFile(self.get_vocabulary_path(kind), "rb") as file:
            return file.read().decode().split("\n")[:-1]

    def read_rows(self, table: str, split: DataSplit, extra_fields: Sequence[str]) -> Columns:
        input_fields = self.manifest.tables[table].columns if table in self.manifest.tables else ()
        scalar_fields = [field for field in input_fields if field in tfrecords.SCALAR_FIELDS]
        fields = [*TABLES[table].kinds, *scalar_fields, *extra_fields]
        return tfrecords.read_rows(self._list_shards(table, [split]), fields)

    def read_graph(self, splits: Sequence[DataSplit], edge_sets: Iterable[str] | None) -> tfgnn.GraphTensor:
        schema = tfgnn.read_schema(posixpath.join(self.directory, SCHEMA_FILE))
        names = schema.edge_sets if edge_sets is None else edge_sets
        paths = [path for name in sorted(names) for path in self._list_shards(f"graph/{name}", splits)]
        return tfrecords.read_graph(paths, schema, self.manifest.counts)

    def _list_shards(self, subdirectory: str, splits: Sequence[DataSplit]) -> list[str]:
        prefixes = [f"{subdirectory}/{split.label}-" for split in splits]
        names = [name for prefix in prefixes for name in self.manifest.files if name.startswith(prefix)]
        return self._resolve_paths(names)

    def _resolve_paths(self, names: list[str]) -> list[str]:
        # Files are read lazily, and another job may have rebuilt the dataset since it was opened.
        current = read_manifest(self.directory)
        if current is None or current.fingerprint != self.manifest.fingerprint:
            raise RunError(
                f"{self.directory} was rebuilt or removed while this job ran. "
                "Run again, or give each job its own `data.dataset`."
            )
        return [posixpath.join(self.directory, name) for name in names]
