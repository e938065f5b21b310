"""A snapshot of a dataset's contents that can be compared with `==`."""

from pathlib import Path

import tensorflow as tf


def read_contents(dataset):
    """Read the manifest, and every file's text or columns. Record boundaries are ignored."""
    contents = {"manifest": dataset.manifest.model_dump(exclude={"files"})}
    for name in dataset.manifest.files:
        path = Path(dataset.directory.removeprefix("file://"), name)
        if path.suffix != ".tfrecord":
            contents[name] = path.read_text()
            continue
        for record in tf.compat.v1.io.tf_record_iterator(str(path)):
            for key, feature in tf.train.Example.FromString(record).features.feature.items():
                if not key.endswith("#size"):
                    values = getattr(feature, feature.WhichOneof("kind")).value
                    contents.setdefault((name, key), []).extend(map(repr, values))  # As a string, NaN equals itself.
    return contents
