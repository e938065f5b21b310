"""Opens a stored dataset."""

from collections.abc import Iterable, Sequence

import scipy.sparse
import tensorflow_gnn as tfgnn

from configs.errors import UserError
from configs.tasks import Task
from preprocessing.columns import Columns, DataSplit, is_positive, list_splits_through, select_rows
from preprocessing.dataset.manifest import read_manifest
from preprocessing.dataset.migration import open_dataset_files
from preprocessing.dataset.training_data import TrainingData
from preprocessing.sparse import count_pairs


class Dataset:
    """All splits of a stored dataset. Models receive only the `TrainingData` that `load_training_data` returns.

    Args:
        directory: The directory that contains `manifest.json`.
        beam_options: Command-line options for the Beam pipelines that build this dataset's cached features.
    """

    def __init__(self, directory: str, beam_options: Sequence[str] = ()) -> None:
        manifest = read_manifest(directory)
        if manifest is None or not manifest.is_complete(directory):
            raise UserError(f"{directory} contains no complete dataset. Build one with `python -m preprocessing.task`.")
        self._files = open_dataset_files(directory, manifest)
        self.directory = directory
        self.manifest = self._files.manifest
        self.beam_options = tuple(beam_options)
        self.num_users = manifest.counts["user"]
        self.num_items = manifest.counts["item"]

    def load_training_data(
        self, last_split: DataSplit, task: Task | str = Task.RANKING, new_items: bool = False
    ) -> TrainingData:
        """Return a lazy view of the splits up to and including `last_split`.

        Args:
            last_split: The last split that the model may train on.
            task: What the model predicts.
            new_items: Whether to include the catalog items that have no interactions.
        """
        return TrainingData.from_dataset(self, last_split, Task(task), new_items)

    def get_vocabulary_path(self, kind: str) -> str:
        """Return the path of the text file that has one ID of `kind` per line."""
        return self._files.get_vocabulary_path(kind)

    def read_ids(self, kind: str) -> list[str]:
        """Read the external IDs of `kind` (`user`, `item`, `entity`, `relation`, `tag` or `word`), in index order."""
        return self._files.read_ids(kind)

    def read_interactions(self, split: DataSplit) -> Columns:
        """Read the interactions of one split. They are not cached, because `TrainingData` keeps a sorted copy."""
        return self.read_rows("interactions", split)

    def read_rows(self, table: str, split: DataSplit = DataSplit.TRAIN, extra_fields: Sequence[str] = ()) -> Columns:
        """Read the ID, list and scalar fields of a row table, and `extra_fields`. An absent table has no rows."""
        return self._files.read_rows(table, split, extra_fields)

    def read_targets(self, split: DataSplit) -> scipy.sparse.csr_array:
        """Read the positives of one split as a [num_users, num_items] matrix."""
        rows = self.read_interactions(split)
        positives = select_rows(rows, is_positive(rows, self.manifest.min_rating))
        return count_pairs(positives["user"], positives["item"], (self.num_users, self.num_items))

    def read_graph(self, last_split: DataSplit, edge_sets: Iterable[str] | None = None) -> tfgnn.GraphTensor:
        """Read the graph of the splits through `last_split`. If `edge_sets` is given, all other edge sets are empty."""
        return self._files.read_graph(list_splits_through(last_split), edge_sets)
