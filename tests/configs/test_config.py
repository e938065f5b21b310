"""Loading, validating and documenting settings."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar
from unittest import mock

import pytest

from configs.command_line import parse_job_arguments
from configs.errors import UserError
from configs.loading import dump_config, list_presets, load_config
from configs.models import MODEL_SETTINGS, ModelSettings
from configs.reference import render_reference
from configs.tasks import Task
from trainer.models import MODELS


@pytest.fixture
def config(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {root: tables, interactions: clicks.csv}")
    return str(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=3", "train: unknown key 'epocs'. Did you mean 'epochs'"),
        ("trian.epochs=3", "Did you mean 'train'"),
        ("data.interactions.usr=u", "data.interactions: unknown key 'usr'. Did you mean 'user'"),
        ("model.name=kgc", "unknown model 'kgc'. Did you mean 'kgcl'"),
        ("model={name: ials, embeding_dim: 8}", "Did you mean 'embedding_dim'"),
        ("model.embedding_dim=8", "not a setting of 'auto', the default model"),
        ("model={name: ials, search: {regularisation: [1]}}", "Did you mean 'regularization'"),
        ("model={name: ials, search: {alpha: [-1]}}", "alpha=-1"),
        ("train.epochs=0", "train.epochs: .* greater than 0, but got 0"),
        ("data.split.kind=given", "needs the path of its `test` file"),
        ("data.interactions.encoding=klingon", "unknown encoding"),
        ("epochs", "key=value"),
        ("task=rank", "task: Input should be 'ranking', 'rating' or 'click', but got 'rank'"),
        ("task=click", "'auto' supports only ranking and rating. Choose one of ripplenet, dkn"),
    ],
)
def test_invalid_override_is_reported(config, override, message):
    with pytest.raises(UserError, match=message):
        load_config(config, [override])


def test_root_is_relative_to_the_file_and_an_override_to_the_working_directory(config, tmp_path):
    assert load_config(config).data.root == str(tmp_path / "tables")
    assert load_config(config, ["data.root=here"]).data.root == str(Path.cwd() / "here")
    assert load_config(config, ["data.root=gs://bucket/x"]).data.root == "gs://bucket/x"


def test_default_model_is_auto_and_only_unset_keys_are_searched(config):
    assert load_config(config).model.name == "auto"
    assert list(load_config(config, ["model.name=ials"]).model.search) == ["regularization", "alpha"]
    assert load_config(config, ["model.name=ials", "model.regularization=5"]).model.search.keys() == {"alpha"}


def test_explicit_keys_override_the_paper_preset(config):
    model = load_config(config, ["model.name=kgcl", "model.preset=paper", "model.learning_rate=5e-4"]).model
    assert (model.loss, model.batch_size, model.num_layers, model.learning_rate) == ("bpr", 2048, 3, 5e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_resolved_config_round_trips(config, tmp_path, name, preset):
    loaded = load_config(config, [f"model.name={name}", f"model.preset={preset}"])
    (tmp_path / "resolved.yaml").write_text(dump_config(loaded))
    assert load_config(str(tmp_path / "resolved.yaml")).model_dump() == loaded.model_dump()


def test_every_model_has_settings():
    assert MODELS.keys() | {"auto"} == MODEL_SETTINGS.keys()


def test_task_is_parsed_to_an_enum_and_dumped_as_text(config):
    loaded = load_config(config, ["task=rating"])
    assert loaded.task is Task.RATING
    assert json.loads(loaded.model_dump_json())["task"] == "rating"
    assert dump_config(loaded).startswith("task: rating\n")


def test_declared_selectors_and_samplers_are_importable():
    paths = {path for settings in MODEL_SETTINGS.values() for path in (settings.selector, settings.sampler) if path}
    assert len(paths) == 3
    assert all(callable(pkgutil.resolve_name(path)) for path in paths)


def test_external_settings_class_registers_itself(config):
    with mock.patch.dict(MODEL_SETTINGS):

        class ExternalSettings(ModelSettings):
            supports_subgraphs: ClassVar = True

            name: str = "external"
            depth: int = 1

        class DerivedSettings(ExternalSettings):
            """Inherits `name`, and so must not replace its base class."""

        model = load_config(config, ["model={name: external, depth: 3}", "train.graph=sampled"]).model
        assert type(model) is ExternalSettings
        assert model.depth == 3


@pytest.mark.parametrize("name", list_presets())
def test_presets_load_and_cite_their_data_source(name):
    assert load_config(name).data.interactions.path
    assert "https://" in Path(f"configs/presets/{name}.yaml").read_text()


def test_overrides_are_separated_from_beam_options(config):
    argv = ["--config", config, "train.seed=4", "--job-dir", "j", "--runner", "X", "--streaming", "train.epochs=2"]
    arguments = parse_job_arguments("trainer.task", "", argv)
    assert (arguments.config.train.seed, arguments.config.train.epochs) == (4, 2)
    assert arguments.beam_options == ["--runner", "X", "--streaming"]


def test_a_config_error_exits_2_before_tensorflow_loads(config):
    command = [sys.executable, "-X", "importtime", "-m", "trainer.task", "--config", config, "--job-dir", "j", "a.b=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "unknown key 'a'" in result.stderr
    assert "Traceback" not in result.stderr
    assert "tensorflow" not in result.stderr


def test_settings_page_is_current():
    assert Path("docs/settings.md").read_text() == render_reference()
