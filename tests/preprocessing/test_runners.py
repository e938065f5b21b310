"""Beam's options and the staged package. No remote pipeline is created, so no service is contacted."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from apache_beam.options import pipeline_options
from apache_beam.runners.portability.stager import Stager

from configs.errors import UserError
from configs.loading import load_config
from preprocessing.pipeline.build import ensure_dataset
from preprocessing.runners.option_parser import find_unknown_flags, list_option_names
from preprocessing.runners.options import build_pipeline_options, stage_package

DATAFLOW = ["--runner=DataflowRunner", "--project=shop", "--region=europe-west1", "--temp_location=gs://shop/tmp"]
FLINK = ["--runner=FlinkRunner", "--flink_master=flink.invalid:8081"]
SPARK = ["--runner=spark", "--spark_master_url=spark://spark.invalid:7077"]


def build_staged_options(flags, staging_directory, paths=("gs://shop/job",)):
    options = build_pipeline_options(flags, paths)
    stage_package(options, paths, str(staging_directory))
    return options


@pytest.mark.parametrize("flags", [DATAFLOW, FLINK, SPARK])
def test_options_pass_through_and_the_package_is_staged(flags, tmp_path):
    options = build_staged_options([*flags, "--known_to_the_service=1"], tmp_path)
    passed = options.get_all_options(drop_default=True, retain_unknown_options=True)
    assert passed.items() >= {tuple(flag[2:].split("=")) for flag in [*flags[1:], "--known_to_the_service=1"]}
    options.view_as(pipeline_options.SetupOptions).requirements_cache = "skip"
    resources = Stager.create_job_resources(options, str(tmp_path), log_submission_env_dependencies=False)
    (wheel,) = tmp_path.glob("*.whl")
    assert [name for _, name, _ in Stager.extract_staging_tuple_iter(resources)] == [wheel.name, "extra_packages.txt"]


@pytest.mark.parametrize(
    "flags",
    [
        [*DATAFLOW, "--setup_file=setup.py"],
        [*DATAFLOW, "--extra_package=own.whl"],
        [*DATAFLOW, "--sdk_container_image=own"],
        [*FLINK, "--environment_type=EXTERNAL", "--environment_config=pool.invalid:50000"],
        [*FLINK, "--environment_type=LOOPBACK"],
        ["--runner=FlinkRunner"],
        ["--runner=SparkRunner"],
        [],
    ],
)
def test_nothing_is_staged_for_custom_environments_or_local_workers(flags, tmp_path):
    assert build_staged_options(flags, tmp_path).view_as(pipeline_options.SetupOptions).extra_packages in (
        None,
        ["own.whl"],
    )
    assert os.listdir(tmp_path) == []


def test_the_wheel_installs_pins_its_requirements_and_can_stage_itself(tmp_path):
    (wheel,) = build_staged_options(DATAFLOW, tmp_path).view_as(pipeline_options.SetupOptions).extra_packages
    install = ["-m", "uv", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel]
    subprocess.run([sys.executable, *install], cwd=tmp_path, check=True, capture_output=True)
    (installed,) = metadata.distributions(path=[str(tmp_path / "site")])
    assert {f"apache-beam[gcp]=={metadata.version('apache-beam')}", f"numpy=={metadata.version('numpy')}"} <= {
        *installed.requires
    }
    assert not [line for line in installed.requires if "pytest" in line or "cuda" in line]
    for name in ("preprocessing/pipeline/transforms.py", "configs/presets/gowalla.yaml", "trainer/report/page.html"):
        assert (tmp_path / "site" / name).read_bytes() == (Path(__file__).parents[2] / name).read_bytes()

    script = "from preprocessing.runners import staging; print(staging.__file__, staging.build_wheel('site', 'gcp'))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    source, rebuilt = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment).split()
    assert Path(source.decode()).is_relative_to(tmp_path / "site")
    assert zipfile.ZipFile(tmp_path / rebuilt.decode()).namelist() == zipfile.ZipFile(wheel).namelist()


@pytest.mark.parametrize("flags", [DATAFLOW, FLINK, SPARK, ["--runner=PortableRunner"]])
def test_local_paths_are_rejected_for_remote_workers(flags):
    with pytest.raises(UserError, match=r"/data/a.csv is on this machine.*gs://.*--shared_file_system"):
        build_pipeline_options(flags, ["gs://shop/job", "/data/a.csv"])
    build_pipeline_options([*flags, "--shared_file_system"], ["/data/a.csv"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--direct_num_worker=2"], "--direct_num_worker is not an option.*Did you mean '--direct_num_workers'"),
        (["--runner=DaskRunner", "--dask_client_adress", "x"], "Did you mean '--dask_client_address'"),
        (["--zzz=3"], "without dashes"),
        (["--runner=DataflwRunner"], "Did you mean 'DataflowRunner'"),
    ],
)
def test_invalid_option_is_rejected_before_any_output(tiny_config, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        ensure_dataset(load_config(str(tiny_config)).data, str(tmp_path / "job"), flags)
    assert os.listdir(tmp_path) == []


def test_beam_private_parser_is_compatible():
    """Fails if a Beam upgrade changes the private API that `option_parser` uses."""

    class TemplateOptions(pipeline_options.PipelineOptions):
        @classmethod
        def _add_argparse_args(cls, parser):
            parser.add_value_provider_argument("--hearsay_template_value")  # Only Beam's parser has this method.

    known_flags = ["--runner=FnApiRunner", "--direct_num_workers", "2", "--hearsay_template_value=1"]
    assert find_unknown_flags([*known_flags, "--shared_file_system"]) == []
    assert find_unknown_flags([*known_flags, "--direct_num_w=2", "--zzz"]) == ["--direct_num_w=2", "--zzz"]
    assert {"--runner", "--shared_file_system", "--hearsay_template_value"} <= set(list_option_names())


def test_missing_dask_extra_is_reported(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '\.\[dask\]'"):
        build_pipeline_options(["--runner=DaskRunner"])
