"""The result of one model's hyperparameter search, which a resumed run and a warm start reuse."""

import hashlib
import posixpath
import re
from typing import Annotated, Any

import pydantic
import tensorflow as tf

from configs.models import ModelSettings, get_settings_class
from preprocessing.storage.atomic_files import read_text, write_file

_FILE_PATTERN = re.compile(r"chosen-.*\.json")


def _parse_settings(value: Any) -> Any:
    return get_settings_class(value["name"])(**value) if isinstance(value, dict) else value


AnySettings = Annotated[pydantic.SerializeAsAny[ModelSettings], pydantic.BeforeValidator(_parse_settings)]


class SelectionRecord(pydantic.BaseModel):
    """A completed search, stored as JSON under these field names in the job's checkpoint directory."""

    format_version: int = 1
    given: AnySettings
    """The configured settings, from which the search started."""
    settings: AnySettings
    """The selected settings."""
    stage: str
    """The stage name of the selected fit."""
    prefix: str
    """The prefix of the names of the stages that refit the selected settings."""
    seconds: float
    """The duration of the selected fit."""
    search_seconds: float
    is_timed_out: bool = False
    """Whether the deadline ended the search or one of its fits."""

    @classmethod
    def read(cls, directory: str, given: ModelSettings) -> SelectionRecord | None:
        """Return the record of the search that started from `given`, if there is one."""
        return next((record for record in cls.read_all(directory) if record.given == given), None)

    @classmethod
    def read_all(cls, directory: str) -> list[SelectionRecord]:
        names = tf.io.gfile.listdir(directory) if tf.io.gfile.isdir(directory) else []
        paths = [posixpath.join(directory, name) for name in sorted(names) if _FILE_PATTERN.fullmatch(name)]
        return [cls.model_validate_json(read_text(path)) for path in paths]

    def write(self, directory: str) -> None:
        # An ensemble may include one model under several settings, so the name alone is not unique.
        digest = hashlib.sha256(self.given.model_dump_json().encode()).hexdigest()[:8]
        write_file(posixpath.join(directory, f"chosen-{self.given.name}-{digest}.json"), self.model_dump_json())
