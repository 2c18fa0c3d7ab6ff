import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyvote.common.errors import ConflictError, DamagedFileError, InvalidInputError, NotFoundError
from polyvote.common.records import Reference
from polyvote.models.gate import save_probes, synthetic_probes
from polyvote.registry import Registry
from tests.support.models import colour_bundle, colour_model, member_of
from tests.support.server import stored_files


def version_of(registry, text):
    return registry.resolve(Reference.parse(text)).bundle.manifest.version


def test_only_the_first_version_goes_live_by_itself(registry, tmp_path):
    bundle = colour_bundle(tmp_path)
    assert [registry.add_version(bundle).version for _ in range(2)] == [1, 2]
    assert version_of(registry, "colours") == 1
    registry.add_version(bundle, promote=True)
    assert [version_of(registry, f"colours{at}") for at in ("", "@live", "@2")] == [3, 3, 2]


def test_versions_share_files_and_deleting_spares_those_in_use(registry, home, tmp_path):
    first, second = (colour_bundle(tmp_path, "a", [1, 2]), colour_bundle(tmp_path, "b", [2, 3]))
    registry.add_version(first)
    registry.add_version(second)
    assert len(stored_files(home)) == len(registry.members()) == 3
    registry.delete("a", force=True)
    assert stored_files(home) == sorted(second.files)
    assert (registry.names(), len(registry.members())) == (["b"], 2)


@pytest.mark.parametrize("number", [None, 1, 2])
def test_what_an_alias_points_at_is_deleted_only_by_force(registry, tmp_path, number):
    for _ in range(2):
        registry.add_version(colour_bundle(tmp_path))
    registry.move_alias("colours", "staging", 2)
    with pytest.raises(ConflictError, match="in use"):
        registry.delete("colours", number)
    assert len(registry.describe("colours").versions) == 2
    registry.delete("colours", number, force=True)
    with pytest.raises(NotFoundError):
        version_of(registry, "colours@staging" if number == 2 else "colours")


def test_a_deleted_versions_number_is_not_used_again(registry, tmp_path):
    bundle = colour_bundle(tmp_path)
    registry.add_version(bundle)
    registry.delete("colours", 1, force=True)
    assert registry.names() == []
    assert registry.add_version(bundle).version == version_of(registry, "colours") == 2


@given(st.lists(st.sampled_from([1, 2, 3, "back"]), max_size=8))
def test_rollback_undoes_promotions_one_at_a_time(tmp_path_factory, moves):
    folder = tmp_path_factory.mktemp("rollback")
    registry, bundle, undo = Registry(folder / "home"), colour_bundle(folder), [1]
    for _ in range(3):
        registry.add_version(bundle)
    for move in moves:
        if move != "back":
            registry.move_alias("colours", "live", move)
            undo += [move] * (move != undo[-1])
        elif len(undo) > 1:
            registry.move_alias(
                "colours", "live", registry.rollback_target("colours"), rollback=True
            )
            undo.pop()
        else:
            with pytest.raises(ConflictError, match="no earlier version"):
                registry.rollback_target("colours")
        assert version_of(registry, "colours") == undo[-1]


def test_rollback_passes_over_a_deleted_version(registry, tmp_path):
    for _ in range(3):
        registry.add_version(colour_bundle(tmp_path), promote=True)
    registry.delete("colours", 2)
    assert registry.rollback_target("colours") == 1


def test_probes_are_private_and_go_with_their_version(registry, home, tmp_path):
    save_probes(synthetic_probes(2, 16), tmp_path / "probes")
    registry.add_version(dataclasses.replace(colour_bundle(tmp_path), probes=tmp_path / "probes"))
    kept = registry.resolve(Reference("colours")).bundle.probes
    assert kept.stat().st_mode & 0o077 == 0
    assert kept.name not in stored_files(home)
    registry.delete("colours", force=True)
    assert not kept.exists()


def test_an_uploaded_member_stays_until_it_is_deleted_itself(registry, home, tmp_path):
    path = colour_model(tmp_path / "a.onnx")
    member = member_of(path)
    registry.add_member(member, path)
    registry.add_version(registry.combine("one", [member.id], "mean"))
    with pytest.raises(ConflictError, match="belongs to a version"):
        registry.delete_member(member.id)
    registry.delete("one", force=True)
    assert stored_files(home) == [member.sha256]
    registry.delete_member(member.id)
    assert stored_files(home) == []


def test_a_damaged_file_is_named_and_a_good_copy_mends_it(registry, tmp_path):
    bundle = colour_bundle(tmp_path)
    registry.add_version(bundle)
    stored = registry.resolve(Reference("colours")).bundle
    stored.files[bundle.manifest.members[1].sha256].write_bytes(b"rot")
    with pytest.raises(DamagedFileError, match=r"member g2\.0"):
        stored.verify()
    registry.add_version(bundle)
    stored.verify()


def test_a_file_that_changed_since_it_was_checked_is_not_stored(registry, tmp_path):
    bundle = colour_bundle(tmp_path, gains=[1])
    next(iter(bundle.files.values())).write_bytes(b"something else")
    with pytest.raises(DamagedFileError):
        registry.add_version(bundle)
    assert registry.names() == []


@pytest.mark.parametrize("text", ["", "../x", "a b", "a@", "a@b@c", "a\n", "é", "x" * 65])
def test_names_that_could_mislead_a_path_or_url_are_refused(text):
    with pytest.raises(InvalidInputError):
        Reference.parse(text)


def test_an_images_split_is_remembered_and_follows_the_latest_training(registry, tmp_path):
    bundle = colour_bundle(tmp_path)
    registry.add_version(bundle, placements={"a": "train", "b": "check"})
    registry.add_version(bundle, placements={"b": "tuning", "c": "train"})
    assert registry.placements("colours") == {"a": "train", "b": "tuning", "c": "train"}


def test_names_are_listed_in_one_order_and_told_apart_by_case(registry, tmp_path):
    for name in ("b", "a_z", "B", "ab"):
        registry.add_version(colour_bundle(tmp_path, name, [1]))
    assert registry.names() == ["B", "a_z", "ab", "b"]


def test_a_move_that_another_has_overtaken_is_refused(registry, tmp_path):
    for gain in (1, 2, 3):
        registry.add_version(colour_bundle(tmp_path, gains=[gain]), promote=gain < 3)
    target = registry.rollback_target("colours")
    registry.move_alias("colours", "live", 3, expected=2)
    with pytest.raises(ConflictError, match="would go back to"):
        registry.move_alias("colours", "live", target, rollback=True)
    with pytest.raises(ConflictError, match="is version 3, not version 2"):
        registry.move_alias("colours", "live", 1, expected=2)
    assert registry.describe("colours").aliases == {"live": 3}
