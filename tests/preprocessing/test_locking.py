"""Directory locks, as local file locks and as leases on an object store."""

import threading

import pytest

from configs.errors import UserError
from preprocessing.storage import locking
from preprocessing.storage.locking import acquire_lock


@pytest.fixture(params=["", "file://"])
def lock_path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.0)
    return f"{request.param}{tmp_path}/job/.lock"


def test_second_holder_is_rejected_and_lock_file_is_removed(lock_path, tmp_path):
    with (
        acquire_lock(lock_path, wait=False),
        pytest.raises(UserError, match="Another run"),
        acquire_lock(lock_path, wait=False),
    ):
        pass
    assert list((tmp_path / "job").iterdir()) == []


def test_stale_lock_file_does_not_block(lock_path, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/.lock").write_text("killed")
    with acquire_lock(lock_path, wait=False):
        pass
    assert list((tmp_path / "job").iterdir()) == []


def test_waiter_acquires_the_lock_after_release(lock_path):
    events = []

    def wait_for_lock():
        with acquire_lock(lock_path, wait=True):
            events.append("second")

    with acquire_lock(lock_path, wait=False):
        thread = threading.Thread(target=wait_for_lock)
        thread.start()
        thread.join(0.3)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]
