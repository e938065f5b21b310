"""The log of published versions, which outlives the versions themselves."""

import json
import posixpath

from preprocessing.storage.atomic_files import read_text, write_file

VERSION_LOG_FILE = ".hearsay-versions.json"


class VersionLog:
    """Maps each published version number to the digest of its input and settings."""

    def __init__(self, directory: str) -> None:
        self._path = posixpath.join(directory, VERSION_LOG_FILE)

    def add_version(self, version_directory: str, digest: str) -> None:
        """Record a version. The caller must hold the export directory's lock."""
        digests = self._read_digests() | {parse_version_number(version_directory): digest}
        write_file(self._path, json.dumps({"format_version": 1, "versions": digests}))

    def find_last_version(self, digest: str | None = None) -> int:
        """Return the highest published version number, among those with `digest` if it is given, or else 0."""
        numbers = (number for number, logged in self._read_digests().items() if digest is None or digest == logged)
        return max(numbers, default=0)

    def _read_digests(self) -> dict[int, str]:
        versions = json.loads(read_text(self._path) or "{}").get("versions", {})
        return {int(number): digest for number, digest in versions.items()}


def parse_version_number(version_directory: str) -> int:
    return int(posixpath.basename(version_directory))
