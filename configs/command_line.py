"""Argument parsing and process setup for the job commands."""

import argparse
import dataclasses
import gc
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from configs import set_environment_defaults
from configs.errors import UserError, exit_on_user_error
from configs.job import JobConfig
from configs.loading import list_presets, load_config, resolve_path

OVERRIDE_PATTERN = re.compile(r"\w+\.[\w.]+=|(task|data|model|train|tuning|evaluation|export)=")


@dataclasses.dataclass(frozen=True)
class JobArguments:
    """The parsed command line of a job command.

    Attributes:
        config: The settings, with overrides applied.
        job_dir: The absolute path or URL of the job directory.
        beam_options: The arguments that are passed on to Beam.
        flags: The raw value of each of the command's own flags, keyed by its `argparse` destination.
    """

    config: JobConfig
    job_dir: str
    beam_options: list[str]
    flags: dict[str, str]


def parse_job_arguments(
    module: str, description: str | None, argv: Sequence[str] | None = None, **required_flags: str
) -> JobArguments:
    """Parse the command line of a job command, and load its config.

    Args:
        module: The module name in the usage message.
        description: The description in the help message.
        argv: The arguments. Defaults to `sys.argv[1:]`.
        **required_flags: The help text of each additional required flag, keyed by the flag's name.
    """
    flags, remaining = _build_parser(module, description, required_flags).parse_known_args(argv)
    overrides, beam_options = _split_overrides_and_beam_options(remaining)
    return JobArguments(load_config(flags.config, overrides), resolve_path(flags.job_dir), beam_options, vars(flags))


def _build_parser(module: str, description: str | None, required_flags: dict[str, str]) -> argparse.ArgumentParser:
    flag_usage = "".join(f" --{name} {name.upper()}" for name in required_flags)
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        usage=f"%(prog)s --config CONFIG --job-dir JOB_DIR{flag_usage} [key=value ...] [Beam pipeline options]",
        description=description,
        epilog="A key=value pair overrides the config, as in model.name=kgcl or train.epochs=10.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help=f"a YAML file, or a preset: {', '.join(list_presets())}")
    default_job_dir = os.environ.get("AIP_MODEL_DIR") or None
    parser.add_argument(
        "--job-dir",
        default=default_job_dir,
        required=not default_job_dir,
        help="the directory for all of the job's output (default: $AIP_MODEL_DIR)",
    )
    for name, help_text in required_flags.items():
        parser.add_argument(f"--{name}", required=True, help=help_text)
    return parser


def _split_overrides_and_beam_options(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate `key=value` overrides from Beam's `--option`, `--option=value` and `--option value`."""
    overrides: list[str] = []
    beam_options: list[str] = []
    for previous, argument in itertools.pairwise(["", *arguments]):
        follows_option = previous.startswith("--") and "=" not in previous
        if argument.startswith("--") or (follows_option and not OVERRIDE_PATTERN.match(argument)):
            beam_options.append(argument)
        else:
            overrides.append(argument)
    return overrides, beam_options


@contextmanager
def silence_imports() -> Iterator[None]:
    """Configure a command's process, and hide the banners that TensorFlow and Beam print when the block imports them.

    Every command enters it before it prints. From then on, stdout escapes characters that it cannot encode.
    """
    set_environment_defaults()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with _exit_on_keras_conflict():
        saved_stderr = os.dup(2)  # No setting of TensorFlow or Beam disables the banners.
        with open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_stderr, 2)
            os.close(saved_stderr)
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).setLevel(logging.ERROR)
    gc.freeze()  # Every fit ends with a full collection, which would otherwise traverse all imported modules.


@contextmanager
def _exit_on_keras_conflict() -> Iterator[None]:
    """Report as a `UserError` the `ImportError` that TF-GNN and Recommenders raise under Keras 3."""
    try:
        yield
    except ImportError as error:
        if "TF_USE_LEGACY_KERAS" not in str(error):
            raise
        with exit_on_user_error():
            raise UserError(
                f"TF_USE_LEGACY_KERAS is {os.environ['TF_USE_LEGACY_KERAS']!r}, which selects Keras 3, but TF-GNN and "
                "TensorFlow Recommenders require Keras 2. Unset it, or set it to 1."
            ) from None
