"""The directories and selections that every benchmark receives."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from benchmarks.datasets.public import PublicDataset, prepare_dataset
from benchmarks.peers.environments import run_peer

type Result = dict[str, Any]
"""One JSON line of output."""


@dataclasses.dataclass(frozen=True)
class BenchmarkContext:
    """The command-line arguments, and a temporary `work_directory`."""

    data_directory: Path
    splits_directory: Path
    peers_directory: Path
    work_directory: Path
    dataset_names: list[str]
    model_names: list[str]
    seeds: range

    def prepare_dataset(self, name: str) -> tuple[PublicDataset, Path]:
        """Return a public dataset and the path of a config that reads it."""
        public = prepare_dataset(name, self.data_directory, self.splits_directory, self.work_directory)
        config_path = self.work_directory / f"{name}.yaml"
        config_path.write_text(yaml.safe_dump({"data": public.data}))
        return public, config_path

    def run_peer(self, peer_name: str, public: PublicDataset, **request: Any) -> Result:
        """Run a peer on the files of `public`. The peer's script documents the keys of `request`."""
        paths = {"train": public.train, "validation": public.validation, "test": public.test}
        return run_peer(peer_name, paths | request, self.peers_directory)
