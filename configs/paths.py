"""Distinguishes local paths from those of object stores."""


def is_remote_path(path: str) -> bool:
    """Return whether `path` has a URL scheme, such as `gs://`."""
    return "://" in path
