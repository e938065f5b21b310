"""Models, training, evaluation, and the job that runs them."""

from configs import set_environment_defaults

set_environment_defaults()  # Must run before any submodule imports TF-GNN, also in a Beam worker.
