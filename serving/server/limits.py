"""Request size limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpc import StatusCode

from serving.saved_model.servable import RequestError


@dataclass(frozen=True)
class RequestLimits:
    """The values of `--max_batch_rows`, `--max_list_width` and `--max_request_bytes`."""

    batch_rows: int
    list_width: int
    request_bytes: int

    def check_shape(self, name: str, shape: Sequence[int]) -> None:
        """Raise `RequestError` if input `name` has too many rows, or too many values in a later dimension."""
        if shape and shape[0] > self.batch_rows:
            raise RequestError(
                f"The request has {shape[0]} rows and the limit is {self.batch_rows}. "
                "Split it, or raise --max_batch_rows."
            )
        if len(shape) > 1 and max(shape[1:]) > self.list_width:
            raise RequestError(
                f"Input '{name}' has lists of {max(shape[1:])} values and the limit is {self.list_width}. "
                "Shorten them, or raise --max_list_width."
            )

    def create_size_error(self) -> RequestError:
        return RequestError(
            f"The expanded request exceeds {self.request_bytes} bytes. Split it, or raise --max_request_bytes.",
            StatusCode.RESOURCE_EXHAUSTED,
        )
