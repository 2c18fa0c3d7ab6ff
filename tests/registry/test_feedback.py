import pytest

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.common.files import hash_bytes
from polyvote.registry import Answer, Registry, Sharing, Submission
from tests.support.models import colour_bundle
from tests.support.server import stored_files

SENT = Submission(filename="a.png", answer=Answer(version=1, label="red", confidence=0.5))
ROOM = {"max_bytes": 1000}


@pytest.fixture
def store(registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    return registry.feedback


def kept(home):
    return {path.read_bytes() for path in home.glob("**/probes/*")}


def test_the_latest_label_of_a_file_holds_and_takes_it_out_of_the_queue(store):
    store.enqueue("colours", {b"one": SENT, b"two": SENT}, max_images=9, **ROOM)
    for label in ("green", "blue"):
        store.add("colours", b"one", label, SENT, **ROOM)
    store.enqueue("colours", {b"one": SENT}, max_images=9, **ROOM)
    [entry], [waiting] = store.entries("colours"), store.entries("colours", queued=True)
    assert (entry.label, store.file(entry).read_bytes()) == ("blue", b"one")
    assert (waiting.label, waiting.id) == (None, hash_bytes(b"two"))
    assert store.labels("colours") == {"blue"}


def test_full_feedback_refuses_more_but_a_full_queue_drops_its_oldest(store, home):
    store.add("colours", b"12345", "red", SENT, max_bytes=8)
    with pytest.raises(ConflictError, match="--max-feedback-mb"):
        store.add("colours", b"6789", "red", SENT, max_bytes=8)
    store.add("colours", b"12345", "blue", SENT, max_bytes=8)
    for image in (b"a", b"b", b"c", b"far too large"):
        store.enqueue("colours", {image: SENT}, max_images=2, max_bytes=8)
    assert kept(home) == {b"12345", b"b", b"c"}


def test_deleting_removes_a_file_once_no_ensemble_has_it(store, registry, home, tmp_path):
    registry.add_version(colour_bundle(tmp_path, "other"))
    both = [store.add(name, b"both", "red", SENT, **ROOM) for name in ("colours", "other")]
    store.enqueue("other", {b"queued": SENT}, max_images=9, **ROOM)
    for wrong in ("0" * 12, both[0].id[:4], "%" * 9):
        with pytest.raises(NotFoundError):
            store.delete("colours", [both[0].id, wrong])
    assert store.delete("colours", [both[0].id[:12], both[0].id]) == 1
    assert kept(home) == {b"both", b"queued"}
    registry.delete("other", force=True)
    assert kept(home) == set()


def test_feedback_outlasts_the_last_version(store, registry):
    entry = store.add("colours", b"one", "red", SENT, **ROOM)
    registry.delete("colours", 1, force=True)
    assert store.entries("colours") == [entry]
    assert store.file(entry).read_bytes() == b"one"
    registry.delete("colours")
    assert (store.entries("colours"), store.file(entry)) == ([], None)


def test_clearing_the_queue_spares_what_is_labelled(store, home):
    store.enqueue("colours", {b"one": SENT, b"two": SENT}, max_images=9, **ROOM)
    store.add("colours", b"one", "red", SENT, **ROOM)
    assert (store.clear("colours", queued=True), kept(home)) == (1, {b"one"})


@pytest.mark.parametrize("place", ["shared"], indirect=True)
def test_it_reaches_the_shared_store_only_when_asked(store, sharing, home, tmp_path):
    private = store.add("colours", b"private", "red", SENT, **ROOM)
    assert private.id not in stored_files(home)
    willing = Sharing(sharing.database_url, sharing.store_url, share_probes=True)
    shared = Registry(home, willing).feedback.add("colours", b"shared", "red", SENT, **ROOM)
    other = Registry(tmp_path / "other", willing).feedback
    assert (other.file(private), other.file(shared).read_bytes()) == (None, b"shared")
    other.delete("colours", [private.id, shared.id])
    Registry(home, sharing)
    assert (kept(home), shared.id in stored_files(home)) == (set(), False)
