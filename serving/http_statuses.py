"""TensorFlow Serving's mapping of gRPC status codes to HTTP. The client imports it, so it must not load TensorFlow."""

from grpc import StatusCode

# If several codes map to one HTTP status, `to_status_code` returns the first.
_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


def to_http_status(code: StatusCode) -> int:
    return _HTTP_STATUSES.get(code, 500)


def to_status_code(http_status: int) -> StatusCode:
    return next((code for code, status in _HTTP_STATUSES.items() if status == http_status), StatusCode.UNKNOWN)
