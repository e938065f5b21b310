"""No shared module names an individual model or `auto`."""

import ast
from pathlib import Path

import pytest

import trainer
from configs.models import MODEL_SETTINGS
from trainer.models import MODELS, get_model_class

PACKAGES = ("configs", "preprocessing", "serving", "trainer")
MODEL_SPECIFIC_PATHS = ("configs/models/", "trainer/models/", "trainer/selection/auto/", "trainer/analysis/models/")
SHARED_PATHS = ("configs/models/base.py", "trainer/models/base/")
"""Shared modules under `MODEL_SPECIFIC_PATHS`."""
HOMONYMS = {"auto", "biases", "bpr", "offset", "popularity"}
"""Model names that are also setting values or metric keys. They count only when compared with a model's name."""


def find_model_references(source):
    """Return the line numbers of string literals that are model names, and of imports of model-specific code."""
    class_names = {settings_class.__name__ for settings_class in MODEL_SETTINGS.values()}
    class_names |= {get_model_class(name).__name__ for name in MODELS}
    line_numbers = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(value=str(value)) if value in MODEL_SETTINGS.keys() - HOMONYMS:
                line_numbers.append(node.lineno)
            case ast.Compare(left=ast.Attribute(attr="name" | "model_name") | ast.Name(id="model_name")):
                if any(isinstance(child, ast.Constant) and child.value in HOMONYMS for child in ast.walk(node)):
                    line_numbers.append(node.lineno)
            case ast.ImportFrom(module=str(module), names=aliases):
                names = {alias.name for alias in aliases}
                if "auto" in {*module.split("."), *names} or names & class_names:
                    line_numbers.append(node.lineno)
    return line_numbers


def list_shared_modules(root):
    """Return the relative paths of all modules except those of individual models and of their declared samplers."""
    samplers = [settings_class.sampler for settings_class in MODEL_SETTINGS.values() if settings_class.sampler]
    sampler_paths = tuple(sampler.partition(":")[0].replace(".", "/") + ".py" for sampler in samplers)
    paths = [file.relative_to(root).as_posix() for package in PACKAGES for file in (root / package).rglob("*.py")]
    return [
        path
        for path in paths
        if path.startswith(SHARED_PATHS) or not path.startswith(MODEL_SPECIFIC_PATHS + sampler_paths)
    ]


def test_shared_modules_name_no_model():
    root = Path(trainer.__file__).parent.parent
    paths = list_shared_modules(root)
    assert "trainer/job/runner.py" in paths
    references = [f"{path}:{line}" for path in paths for line in find_model_references((root / path).read_text())]
    assert not references, "\n".join(references)


@pytest.mark.parametrize(
    ("source", "is_reference"),
    [
        ("COSTS = {'kgcl': 1}", True),
        ("config.model.name == 'auto'", True),
        ("settings.name in ('bpr', 'popularity')", True),
        ("from trainer.selection import auto", True),
        ("from trainer.selection.auto.candidates import get_label", True),
        ("from configs.models.social import GoRecSettings", True),
        ("from trainer.models.knowledge.kgcl import Kgcl", True),
        ("train.strategy == 'auto'", False),
        ("metrics['popularity']", False),
    ],
)
def test_model_references_are_detected(source, is_reference):
    assert bool(find_model_references(source)) == is_reference
