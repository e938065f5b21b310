"""Version policies, labels and the rules of `models.config`, tested in process."""

import asyncio
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from configs.errors import UserError
from serving.saved_model.servable import RequestError, Servable
from serving.server.models import version_manager
from serving.server.models.config_files import read_metrics_path, read_model_config, validate_model_config
from serving.server.models.model_manager import ModelManager, VersionSelector
from tests.serving.server.helpers import ALL_VERSIONS, INVALID, build_label, build_model_config, build_model_entry


class ManagerDriver:
    """Drives `ModelManager` synchronously for the model `store`, whose base path contains versions 1, 2 and 3."""

    def __init__(self, base_path: Path, runner: asyncio.Runner) -> None:
        self.base_path = base_path
        self.run = runner.run
        self.models = ModelManager()

    def apply_config(self, extra_fields: str = "", base_path: Path | None = None) -> None:
        self.run(
            self.models.apply_config(
                build_model_config(build_model_entry("store", base_path or self.base_path, extra_fields))
            )
        )

    def get_states(self) -> dict[int, str]:
        self.run(self.models.refresh_versions())
        rows = self.models.get_status(VersionSelector("store")).model_version_status
        return {row.version: row.State.Name(row.state) for row in rows}

    def resolve_version(self, label: str | None = None) -> int:
        with self.models.use_version(VersionSelector("store", label=label)) as version:
            return version.number


@pytest.fixture
def manager(fake_export: Path, tmp_path: Path) -> Iterator[ManagerDriver]:
    with asyncio.Runner() as runner:
        yield ManagerDriver(shutil.copytree(fake_export, tmp_path / "store"), runner)


def build_specific_policy(*numbers: int) -> str:
    return f"model_version_policy {{ specific {{ versions: {list(numbers)} }} }}"


class TestVersions:
    def test_switching_version_policies(self, manager: ManagerDriver) -> None:
        manager.apply_config()
        assert manager.get_states() == {3: "AVAILABLE"}
        manager.apply_config(build_specific_policy(1, 2, 8))
        assert (manager.get_states(), manager.resolve_version()) == ({3: "END", 2: "AVAILABLE", 1: "AVAILABLE"}, 2)
        manager.apply_config(ALL_VERSIONS)
        assert manager.get_states() == dict.fromkeys((1, 2, 3), "AVAILABLE")
        shutil.rmtree(manager.base_path / "2")
        assert manager.get_states() == {3: "AVAILABLE", 2: "END", 1: "AVAILABLE"}

    def test_an_unloadable_version_does_not_replace_the_served_one(self, manager: ManagerDriver) -> None:
        (manager.base_path / "4").mkdir()
        manager.apply_config()
        assert manager.get_states() == {4: "END", 3: "AVAILABLE"}
        manager.apply_config(build_specific_policy(4))
        assert manager.get_states() == {4: "END", 3: "AVAILABLE"}

    def test_a_newer_format_version_does_not_replace_the_served_one(self, manager: ManagerDriver) -> None:
        manager.apply_config()
        newer_version = shutil.copytree(manager.base_path / "3", manager.base_path / "4")
        (newer_version / "assets.extra").mkdir()
        (newer_version / "assets.extra/hearsay.json").write_text('{"format_version": 99}')
        assert (manager.get_states(), manager.resolve_version()) == ({4: "END", 3: "AVAILABLE"}, 3)
        (rejected_status,) = manager.models.get_status(VersionSelector("store", 4)).model_version_status
        assert "has format_version 99" in rejected_status.status.error_message

    def test_a_version_stays_loaded_after_its_files_are_deleted(self, manager: ManagerDriver) -> None:
        manager.apply_config()
        (manager.base_path / "3/saved_model.pb").write_text("rewritten")
        assert manager.get_states() == {3: "AVAILABLE"}
        shutil.rmtree(manager.base_path)
        assert manager.get_states() == {3: "AVAILABLE"}

    def test_a_version_that_changes_while_it_loads_is_loaded_again(
        self, manager: ManagerDriver, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        def load_during_a_copy(directory: str, warm_up: bool) -> Servable:
            Path(directory, "late").touch()
            monkeypatch.undo()
            return Servable(directory, warm_up)

        monkeypatch.setattr(version_manager, "Servable", load_during_a_copy)
        model = version_manager.ServedModel(
            build_model_config(build_model_entry("a", manager.base_path)).model_config_list.config[0], True
        )
        manager.run(model.refresh_versions())
        assert list(model.available) == [2]
        assert "changed while it loaded" in model.statuses[3].status.error_message
        manager.run(model.refresh_versions())
        assert list(model.available) == [3]

    @pytest.mark.parametrize(
        ("directory", "extra_fields", "message"),
        [
            ("1", "", "is a SavedModel itself"),
            ("..", "", "contains no version"),
            ("absent", "", "not an existing directory"),
            (".", build_specific_policy(8), r"Choose from \[1, 2, 3\]"),
        ],
    )
    def test_an_invalid_base_path_reports_its_cause(
        self, manager: ManagerDriver, directory: str, extra_fields: str, message: str
    ) -> None:
        with pytest.raises(RequestError, match=message):
            manager.apply_config(extra_fields, manager.base_path / directory)

    def test_a_new_base_path_is_applied_only_if_it_loads(self, manager: ManagerDriver, tmp_path: Path) -> None:
        manager.apply_config()
        (tmp_path / "moved/7").mkdir(parents=True)
        with pytest.raises(RequestError, match="contains no loadable version"):
            manager.apply_config(base_path=tmp_path / "moved")
        assert manager.resolve_version() == 3
        shutil.copytree(manager.base_path / "1", tmp_path / "moved/1")
        manager.apply_config(base_path=tmp_path / "moved")
        assert manager.resolve_version() == 1


class TestLabels:
    def test_a_label_requires_an_available_version_by_default(self, manager: ManagerDriver) -> None:
        with pytest.raises(RequestError, match="--allow_version_labels_for_unavailable_models") as error_info:
            manager.apply_config(build_label("stable", 3))
        assert error_info.value.code == StatusCode.FAILED_PRECONDITION
        manager.apply_config()
        manager.apply_config(build_label("stable", 3))
        assert manager.resolve_version("stable") == 3

    def test_reassigning_a_label_always_requires_an_available_version(self, manager: ManagerDriver) -> None:
        manager.models = ModelManager(allow_unavailable_labels=True)
        manager.apply_config(build_specific_policy(1) + build_label("stable", 1))
        with pytest.raises(RequestError, match="move the label") as error_info:
            manager.apply_config(build_specific_policy(1, 2) + build_label("stable", 2))
        assert error_info.value.code == StatusCode.FAILED_PRECONDITION
        assert manager.get_states() == {1: "AVAILABLE"}
        manager.apply_config(build_specific_policy(1, 2) + build_label("stable", 1))
        manager.apply_config(build_specific_policy(2) + build_label("stable", 2))
        assert manager.resolve_version("stable") == 2

    def test_a_label_does_not_keep_its_version_loaded(self, manager: ManagerDriver) -> None:
        manager.apply_config()
        manager.apply_config(build_specific_policy(1) + build_label("stable", 3))
        with pytest.raises(RequestError, match=r"Specific\(store, 3\)"):
            manager.resolve_version("stable")


class TestConfigFiles:
    @pytest.mark.parametrize(
        ("config", "message"),
        [
            (ModelServerConfig(), "no model_config_list"),
            (build_model_config(build_model_entry("a", "/a"), build_model_entry("a", "/b")), "listed twice"),
            (build_model_config(build_model_entry("a", "a")), "absolute path or a URI"),
            (build_model_config(build_model_entry("a:b", "/a")), "without '/' or ':'"),
            (build_model_config(build_model_entry("a", "/a", build_label("x/y", 1))), "without '/' or ':'"),
            (build_model_config('config { name: "a" base_path: "/a" }'), "needs model_platform"),
            (build_model_config(build_model_entry("a", "/a", build_specific_policy())), "List its versions"),
            (build_model_config(build_model_entry("a", "/a", "logging_config {}")), "does not log requests"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_an_invalid_config_raises_invalid_argument(self, config: ModelServerConfig, message: str) -> None:
        with pytest.raises(RequestError, match=message) as error_info:
            validate_model_config(config)
        assert error_info.value.code == INVALID

    def test_a_base_path_may_be_a_uri(self) -> None:
        assert list(validate_model_config(build_model_config(build_model_entry("a", "file:///models/a")))) == ["a"]

    @pytest.mark.parametrize(
        ("content", "message"), [(None, "Cannot read"), (b"a {", "1:1"), (b"\xff", "Cannot parse")]
    )
    def test_an_unreadable_file_raises_user_error(self, tmp_path: Path, content: bytes | None, message: str) -> None:
        if content:
            (tmp_path / "config").write_bytes(content)
        with pytest.raises(UserError, match=message):
            read_model_config(SimpleNamespace(model_config_file=str(tmp_path / "config")))

    def test_metrics_need_enable_and_a_rest_port(self, tmp_path: Path) -> None:
        def get_metrics_path(settings: str, port: int = 8501) -> str | None:
            (tmp_path / "config").write_text(f"prometheus_config {{ {settings} }}")
            flags = SimpleNamespace(monitoring_config_file=str(tmp_path / "config"), rest_api_port=port)
            return read_metrics_path(flags)

        assert get_metrics_path('path: "/metrics"') is None
        assert get_metrics_path("enable: true") == "/monitoring/prometheus/metrics"
        with pytest.raises(UserError, match="Set --rest_api_port"):
            get_metrics_path("enable: true", port=0)
