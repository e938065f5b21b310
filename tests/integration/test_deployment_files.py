"""The training image and job files in `deploy/`, as far as they can be checked without Docker or a cluster."""

import json
import re
from importlib import metadata
from pathlib import Path

import yaml

from configs import command_line
from configs.loading import load_config
from preprocessing.runners.staging import DISTRIBUTION, PACKAGES

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/training.Dockerfile").read_text()
VERTEX, KUBEFLOW = (yaml.safe_load((ROOT / f"deploy/{name}.yaml").read_text()) for name in ("vertex", "kubeflow"))


def find_instructions(name):
    return re.findall(rf"^{name} (?!--from)(.*)", DOCKERFILE, re.MULTILINE)


def parse_arguments(arguments, monkeypatch):
    """Parse `arguments` with the trainer's parser, substituting a preset for the user's config."""
    monkeypatch.setattr(command_line, "load_config", lambda path, overrides: load_config("gowalla", overrides))
    job_arguments = command_line.parse_job_arguments("trainer.task", None, arguments)
    assert job_arguments.beam_options == []
    return job_arguments


def test_the_build_context_contains_only_the_installed_files():
    copied = {source for line in find_instructions("COPY") for source in line.split()[:-1]}
    assert copied == {*PACKAGES, "setup.py", "pyproject.toml", "constraints.txt", "README.md"}
    assert all((ROOT / name).exists() for name in copied)
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert rules[1] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied
    extras = {extra for value in re.findall(r"EXTRAS=([\w,]+)", DOCKERFILE) for extra in value.split(",")}
    assert {"gcp"} <= extras <= set(metadata.metadata(DISTRIBUTION).get_all("Provides-Extra"))
    assert [json.loads(line) for line in find_instructions("ENTRYPOINT")] == [["python", "-m", "trainer.task"]]


def test_vertex_replicas_share_the_command_and_job_directory(monkeypatch):
    chief, workers = VERTEX["workerPoolSpecs"]
    assert chief["replicaCount"] == 1
    assert chief["containerSpec"] == workers["containerSpec"]
    assert VERTEX["scheduling"]["restartJobOnWorkerRestart"]
    directory = f"{VERTEX['baseOutputDirectory']['outputUriPrefix']}/model/"
    monkeypatch.setenv("AIP_MODEL_DIR", directory)
    job_arguments = parse_arguments(chief["containerSpec"]["args"], monkeypatch)
    assert job_arguments.job_dir.rstrip("/") == directory.rstrip("/")
    assert all(
        path.startswith("gs://")
        for path in (job_arguments.job_dir, job_arguments.flags["config"], job_arguments.config.export.dir)
    )


def test_kubeflow_shares_the_job_directory_restarts_and_publishes_to_the_served_volume(monkeypatch):
    replicas = KUBEFLOW["spec"]["tfReplicaSpecs"]
    assert replicas["Chief"] == replicas["Worker"] | {"replicas": 1}
    assert replicas["Chief"]["restartPolicy"] == "OnFailure"
    pod = replicas["Chief"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["name"] == "tensorflow"
    assert find_instructions("USER") == [str(pod["securityContext"]["runAsUser"])]
    claims = {volume["name"]: volume["persistentVolumeClaim"]["claimName"] for volume in pod["volumes"]}
    mounted = {mount["mountPath"]: claims[mount["name"]] for mount in container["volumeMounts"]}
    job_arguments = parse_arguments(container["args"], monkeypatch)
    assert {str(Path(path).parent) for path in (job_arguments.job_dir, job_arguments.flags["config"])} <= mounted.keys()
    server = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    assert mounted[job_arguments.config.export.dir] == server["volumes"][0]["persistentVolumeClaim"]["claimName"]
