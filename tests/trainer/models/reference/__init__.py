"""Each model's equations in dense NumPy, written from the papers and sharing no code with the models.

A new model joins the shared suite with one function here, `compute_<model name>_reference`. For a closed-form model it
returns the scores. For a solver it returns the weights after one exact update, or the objective. For a gradient model
it also takes a phase name and a batch, and returns the loss of each example.
"""

from tests.trainer.models.reference import graph, knowledge, network, reviews, social, trust

MODULES = (graph, knowledge, network, reviews, social, trust)


def get_reference(model_name):
    function_name = f"compute_{model_name}_reference"
    for module in MODULES:
        if hasattr(module, function_name):
            return getattr(module, function_name)
    raise LookupError(f"No module of {__name__} defines {function_name}.")
