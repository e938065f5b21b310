"""Preprocess the input tables, train and evaluate a model, and export a SavedModel for TF Serving."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from configs.command_line import parse_job_arguments, silence_imports
from configs.errors import exit_on_user_error
from trainer.runtime.console import configure_console
from trainer.runtime.sigterm import exit_on_sigterm, handle_sigterm

if TYPE_CHECKING:
    from trainer.training.multi_worker import Cluster


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error(), handle_sigterm(exit_on_sigterm):
        arguments = parse_job_arguments("trainer.task", __doc__, argv)
        configure_console()
        with silence_imports():  # After parsing, so that --help and config errors do not wait for TensorFlow.
            from trainer.job.runner import GateRejectionError, run_job
            from trainer.training.multi_worker import run_on_cluster

        def run_chief(cluster: Cluster | None) -> None:
            result = run_job(arguments.config, arguments.job_dir, arguments.beam_options, cluster)
            print(f"\n{result.summary}")

        try:
            run_on_cluster(arguments.config.train.strategy, run_chief)
        except GateRejectionError as error:
            print(f"\n{error.summary}")
            raise


if __name__ == "__main__":
    main()
