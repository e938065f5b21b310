"""Input readers, the Beam pipeline, the dataset format and derived features."""

from configs import set_environment_defaults

set_environment_defaults()  # Before any submodule imports TF-GNN, also in a Beam worker.
