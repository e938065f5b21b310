"""Train several models on one dataset, and compare them on a leaderboard."""

import posixpath
from collections.abc import Sequence

from configs.command_line import parse_job_arguments, silence_imports
from configs.errors import UserError, exit_on_user_error
from configs.models import get_settings_class
from trainer.runtime.console import configure_console


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        arguments = parse_job_arguments("trainer.compare", __doc__, argv, models="model names, separated by commas")
        model_names = _parse_model_names(arguments.flags["models"])
        configure_console()
        with silence_imports():  # After parsing, so that --help and config errors do not wait for TensorFlow.
            from trainer.job.leaderboard import HTML_FILE, compare_models

        leaderboard = compare_models(arguments.config, model_names, arguments.job_dir, arguments.beam_options)
        print(f"\n{leaderboard.format_summary()}")
        print(f"\nleaderboard: {posixpath.join(arguments.job_dir, HTML_FILE)}")
        if not leaderboard.entries:
            raise UserError("Every model failed. The table above has the errors.")


def _parse_model_names(flag_value: str) -> list[str]:
    """Return the distinct names in `--models`, and raise `UserError` for an unknown one."""
    names = list(dict.fromkeys(name.strip() for name in flag_value.split(",")))
    for name in names:
        try:
            get_settings_class(name)
        except ValueError as error:
            raise UserError(f"--models: {error}") from None
    return names


if __name__ == "__main__":
    main()
