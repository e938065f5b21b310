"""Write an export's top-k recommendations for every user to Parquet or JSON Lines, with Beam."""

import argparse
import logging
from collections.abc import Sequence

from configs.command_line import silence_imports
from configs.errors import exit_on_user_error
from configs.loading import resolve_path

FILE_FORMATS = ("parquet", "jsonl")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m serving.batch", description=__doc__, epilog="Other options go to Beam.", allow_abbrev=False
    )
    parser.add_argument(
        "--model", required=True, help="a version directory, or a base path for its highest complete version"
    )
    parser.add_argument(
        "--output", required=True, help="the output file prefix, optionally ending in .jsonl or .parquet"
    )
    parser.add_argument("--users", help="a file with one user ID per line (default: every user in the export)")
    parser.add_argument("--format", choices=FILE_FORMATS, help="default: the extension of --output, or parquet")
    arguments, beam_options = parser.parse_known_args(argv)
    prefix, default_format = _split_output_path(arguments.output)
    logging.basicConfig(format="%(levelname)s: %(message)s")  # Before importing Beam, which adds a default handler.
    with exit_on_user_error():
        with silence_imports():
            from serving.saved_model.batch_pipeline import write_recommendations
        users_path = resolve_path(arguments.users) if arguments.users else None
        file_format = arguments.format or default_format
        paths, user_count = write_recommendations(
            resolve_path(arguments.model), resolve_path(prefix), file_format, users_path, beam_options
        )
        print(f"Wrote recommendations for {user_count:,} users:", *paths, sep="\n")


def _split_output_path(output: str) -> tuple[str, str]:
    """Return the file prefix and the file format that `output` implies."""
    prefix, dot, extension = output.rpartition(".")
    if dot and extension in FILE_FORMATS:
        return prefix, extension
    return output, "parquet"


if __name__ == "__main__":
    main()
