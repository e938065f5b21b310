"""The entry point of preprocessing: builds a dataset atomically, unless it is up to date."""

import posixpath
from collections.abc import Sequence

from configs.data import DataConfig
from preprocessing.dataset.manifest import read_manifest
from preprocessing.dataset.reader import Dataset
from preprocessing.pipeline.fingerprint import compute_fingerprint, inherit_fingerprint
from preprocessing.pipeline.output_directory import OutputDirectory
from preprocessing.pipeline.partitioning import PipelineContext
from preprocessing.pipeline.transforms import run_pipeline
from preprocessing.readers.sources import choose_split_kind, find_sources, list_fields
from preprocessing.runners.options import build_pipeline_options
from preprocessing.splitting.plan import SplitPlan


def ensure_dataset(data: DataConfig, job_dir: str, beam_options: Sequence[str] = ()) -> Dataset:
    """Open the dataset for `data`, building it first if it is missing or its inputs or settings have changed.

    Args:
        data: The input tables and the split settings. Without `interactions`, an existing dataset is opened.
        job_dir: The parent of the dataset's directory, unless `data.dataset` is set.
        beam_options: Command-line options for Beam.
    """
    directory = (data.dataset or posixpath.join(job_dir, "dataset")).rstrip("/")
    build_pipeline_options(beam_options, [directory])  # Reject invalid options before reading any file.
    if data.interactions is None:
        return Dataset(directory, beam_options)
    sources = find_sources(data)
    build_pipeline_options(beam_options, [source.path for source in sources])
    plan = SplitPlan(choose_split_kind(data, sources), data.split, data.repeats)
    fingerprint = compute_fingerprint(data, sources)
    output = OutputDirectory(directory)
    if _is_up_to_date(directory, fingerprint) and not output.has_build_files():
        return Dataset(directory, beam_options)
    with output.acquire_lock():
        output.remove_workspaces()
        if not _is_up_to_date(directory, fingerprint):
            with output.replace_dataset() as workspace:
                context = PipelineContext(
                    workspace=workspace,
                    fields={name: list_fields(sources, name) for name in data.get_tables()},
                    has_mutual_follows=bool(data.follows and data.follows.mutual),
                    min_rating=None if data.min_rating == "auto" else data.min_rating,
                    infers_min_rating=data.min_rating == "auto",
                )
                run_pipeline(sources, context, plan, fingerprint, beam_options)
                inherit_fingerprint(workspace, directory)
        return Dataset(directory, beam_options)


def _is_up_to_date(directory: str, fingerprint: str) -> bool:
    manifest = read_manifest(directory)
    return manifest is not None and manifest.input_fingerprint == fingerprint and manifest.is_complete(directory)
