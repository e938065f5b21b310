"""Packages the running code as a wheel for remote workers, without a checkout, build tool or network."""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from configs.errors import UserError

DISTRIBUTION = "hearsay-recommender"
PACKAGES = ("configs", "preprocessing", "serving", "trainer")


def build_wheel(output_directory: str, extra: str) -> str:
    """Write the wheel and return its path.

    Args:
        output_directory: An existing local directory.
        extra: The name of an extra, such as `gcp`, whose requirements are added to the wheel's, or "".
    """
    try:
        version = metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        raise UserError(
            "Hearsay is not installed, so the workers' requirements are unknown. Run `pip install .` in its directory."
        ) from None
    name = f"{DISTRIBUTION.replace('-', '_')}-{version}"
    dist_info = f"{name}.dist-info"
    files = _read_package_files()
    files[f"{dist_info}/METADATA"] = _encode_lines(
        "Metadata-Version: 2.1",
        f"Name: {DISTRIBUTION}",
        f"Version: {version}",
        *(f"Requires-Dist: {requirement}" for requirement in _pin_requirements(extra)),
    )
    files[f"{dist_info}/WHEEL"] = _encode_lines("Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any")
    records = [f"{path},sha256={_compute_digest(content)},{len(content)}" for path, content in files.items()]
    files[f"{dist_info}/RECORD"] = _encode_lines(*records, f"{dist_info}/RECORD,,")
    wheel_path = Path(output_directory, f"{name}-py3-none-any.whl")
    with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return str(wheel_path)


def _read_package_files() -> dict[str, bytes]:
    """Return the source files, templates and presets. A user's configs and data in a checkout are excluded."""
    root = Path(__file__).parents[2]
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for package in PACKAGES
        for path in sorted((root / package).rglob("*"))
        if path.suffix in (".py", ".html") or path.match("presets/*.yaml")
    }


def _pin_requirements(extra: str) -> Iterator[Requirement]:
    """Yield the requirements pinned to the installed versions, because workers unpickle this process's objects."""
    for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        requirement.marker = None
        with suppress(metadata.PackageNotFoundError):
            requirement.specifier = SpecifierSet(f"=={Version(metadata.version(requirement.name)).public}")
        yield requirement


def _encode_lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _compute_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
