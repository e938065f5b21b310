"""Finds the flags that Beam does not recognize.

Beam silently ignores unknown flags and has no public API that lists its options. This module is the only user of its
private parser, and `test_beam_private_parser_is_compatible` fails if an upgrade changes that parser.
"""

import argparse
from collections.abc import Sequence

from apache_beam.options import pipeline_options


def find_unknown_flags(flags: Sequence[str]) -> list[str]:
    """Return the arguments that no imported `PipelineOptions` subclass declares."""
    return _build_parser().parse_known_args(flags)[1]


def list_option_names() -> list[str]:
    """Return the options of all imported `PipelineOptions` subclasses, such as `--runner`."""
    return list(_build_parser()._option_string_actions)


def _build_parser() -> argparse.ArgumentParser:
    parser = pipeline_options._BeamArgumentParser(allow_abbrev=False, conflict_handler="resolve")
    for options_class in pipeline_options.PipelineOptions.__subclasses__():
        options_class._add_argparse_args(parser)
    return parser
