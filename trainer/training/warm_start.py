"""Starts from an earlier job's selected settings and weights, without leaking rows that this job holds out."""

import dataclasses
import logging
import posixpath

import numpy as np
import tensorflow as tf

from configs.models import ModelSettings
from preprocessing.columns import (
    Columns,
    DataSplit,
    concatenate_rows,
    encode_pairs,
    list_splits_through,
    select_rows,
)
from preprocessing.dataset.reader import Dataset
from preprocessing.dataset.training_data import TrainingData
from preprocessing.storage.array_files import read_arrays, to_npz
from preprocessing.storage.atomic_files import write_file
from trainer.checkpointing.selection_record import SelectionRecord
from trainer.checkpointing.weight_transfer import PARAMETERS_FILE, load_parameters
from trainer.models.base.model import Model
from trainer.runtime.id_hashing import find_indices, hash_pairs, hash_pairs_by_split

logger = logging.getLogger(__name__)

PAIRS_FILE = "pairs.npz"
WARM_START_PATIENCE = 1
WARM_START_LEARNING_RATE_SCALE = 0.2
"""At the full learning rate, the first steps of a new optimizer degrade the loaded weights."""
MIN_LOADED_FRACTION = 0.8
"""If a smaller fraction of its parameters is loaded, a model trains with its usual patience and learning rate."""
MAX_LEAKED_FRACTION = 0.5
"""If the earlier job trained on more of the validation or test split, this job trains from scratch."""
HELD_OUT_SPLITS = tuple(split for split in DataSplit if split != DataSplit.TRAIN)
REFIT_STAGES = {DataSplit.VALIDATION: "with-validation", DataSplit.UNMEASURED: "refit"}
"""The names of the stages that refit a selected model, by the last split on which they train."""


def write_pair_hashes(pair_hashes: dict[str, np.ndarray], checkpoint_directory: str) -> None:
    """Store the result of `hash_pairs_by_split`, from which a later job determines what this one trained on."""
    write_file(posixpath.join(checkpoint_directory, PAIRS_FILE), to_npz(pair_hashes))


class ResplitDataset(Dataset):
    """A view of `dataset` in which `moved_pairs`, from `encode_pairs`, belong to the training split."""

    def __init__(self, dataset: Dataset, moved_pairs: np.ndarray) -> None:
        super().__init__(dataset.directory, dataset.beam_options)
        self._moved_pairs = moved_pairs

    def read_interactions(self, split: DataSplit) -> Columns:
        if split != DataSplit.TRAIN:
            return self._read_held_out_rows(split, is_moved=False)
        moved_rows = [self._read_held_out_rows(held_out, is_moved=True) for held_out in HELD_OUT_SPLITS]
        return concatenate_rows([super().read_interactions(split), *moved_rows])

    def _read_held_out_rows(self, split: DataSplit, is_moved: bool) -> Columns:
        rows = super().read_interactions(split)
        return select_rows(rows, np.isin(encode_pairs(rows["user"], rows["item"]), self._moved_pairs) == is_moved)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """An earlier job from which this one takes its settings and initial weights."""

    checkpoint_directory: str
    """The earlier job's checkpoint directory."""
    dataset: Dataset
    """This job's dataset, in which no pair of the earlier job's training split is held out."""

    @classmethod
    def from_checkpoints(cls, checkpoint_directory: str, dataset: Dataset) -> WarmStart | None:
        """Move the held-out rows that the earlier job trained on to the training split.

        Even a split by time has a few such rows, where timestamps are equal.

        Returns:
            None if more than `MAX_LEAKED_FRACTION` of the validation or test split would have to move.
        """
        data = dataset.load_training_data(DataSplit.TRAIN)
        earlier_training = _read_pair_hashes(checkpoint_directory)[DataSplit.TRAIN.label]
        leaked_hashes = earlier_training[~_is_in(earlier_training, hash_pairs(data, data.interactions))]
        leaked_pairs = []
        for split in HELD_OUT_SPLITS:
            rows = dataset.read_interactions(split)
            is_leaked = _is_in(hash_pairs(data, rows), leaked_hashes)
            if split != DataSplit.UNMEASURED and is_leaked.sum() > MAX_LEAKED_FRACTION * len(is_leaked):
                logger.info(
                    "Training from scratch: the earlier job trained on %.0f%% of this job's %s split. "
                    "A split by time avoids that.",
                    100 * is_leaked.mean(),
                    split.label,
                )
                return None
            leaked_pairs.append(encode_pairs(rows["user"], rows["item"])[is_leaked])
        moved_pairs = np.concatenate(leaked_pairs)
        message = f"Warm-starting from {checkpoint_directory}."
        if len(moved_pairs):
            dataset = ResplitDataset(dataset, moved_pairs)
            message += (
                f" Moved {len(moved_pairs):,} rows that the earlier job trained on to the training split, so that "
                "evaluation stays free of leakage."
            )
        logger.info(message)
        return cls(checkpoint_directory, dataset)

    def find_settings(self, given: ModelSettings) -> ModelSettings | None:
        """Return the settings that the earlier job selected, if its search also started from `given`."""
        record = SelectionRecord.read(self.checkpoint_directory, given)
        return record.settings if record else None

    def load_weights(self, model: Model) -> bool:
        """Load the earlier fit that trained on the most splits, among those that saw no pair held out from `model`.

        Returns:
            Whether at least `MIN_LOADED_FRACTION` of the parameters were loaded.
        """
        records = SelectionRecord.read_all(self.checkpoint_directory)
        record = next((record for record in records if record.settings == model.settings), None)
        if record is None:
            return False
        stages = {split: record.prefix + stage for split, stage in REFIT_STAGES.items()}
        stages[DataSplit.TRAIN] = record.stage
        for split in reversed(self._list_leak_free_splits(model.data)):
            if split not in stages:
                continue
            directory = posixpath.join(self.checkpoint_directory, stages[split])
            if tf.io.gfile.exists(posixpath.join(directory, PARAMETERS_FILE)):
                return load_parameters(model, directory) >= MIN_LOADED_FRACTION
        return False

    def _list_leak_free_splits(self, data: TrainingData) -> list[DataSplit]:
        """List the earlier job's splits before the first that has a pair which is in `dataset` but not in `data`."""
        all_hashes = np.concatenate(list(hash_pairs_by_split(self.dataset).values()))
        held_out_hashes = all_hashes[~_is_in(all_hashes, hash_pairs(data, data.interactions))]
        earlier_hashes = _read_pair_hashes(self.checkpoint_directory)
        splits = []
        for split in list_splits_through(data.last_split):
            if _is_in(earlier_hashes[split.label], held_out_hashes).any():
                break
            splits.append(split)
        return splits


def _read_pair_hashes(checkpoint_directory: str) -> dict[str, np.ndarray]:
    return read_arrays(posixpath.join(checkpoint_directory, PAIRS_FILE))


def _is_in(hashes: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Like `np.isin`, but with a hash table instead of a sort."""
    return find_indices(hashes, reference) >= 0
