"""Converts your tables to a dataset of TFRecords, with Beam."""

import pkgutil
from collections.abc import Sequence

from configs.command_line import parse_job_arguments, silence_imports
from configs.errors import exit_on_user_error


def main(argv: Sequence[str] | None = None) -> None:
    """Build the dataset and the configured model's cached features, and print a summary."""
    with exit_on_user_error():
        arguments = parse_job_arguments("preprocessing.task", __doc__, argv)
        with silence_imports():  # After parsing, so that help and config errors need not wait for TensorFlow.
            from preprocessing.columns import DataSplit
            from preprocessing.dataset.manifest import describe_manifest
            from preprocessing.features.cache import FeatureCache
            from preprocessing.pipeline.build import ensure_dataset
        config = arguments.config
        dataset = ensure_dataset(config.data, arguments.job_dir, arguments.beam_options)
        if config.model.sampler:
            sample_features = pkgutil.resolve_name(config.model.sampler)
            data = dataset.load_training_data(DataSplit.TRAIN, new_items=True)
            sample_features(data, config.model, config.train.seed, FeatureCache.from_dataset(dataset))
        print(*describe_manifest(dataset.manifest), f"dataset: {dataset.directory}", sep="\n")


if __name__ == "__main__":
    main()
