from pathlib import Path

import pytest

from polyvote.common.errors import ImageError
from polyvote.images.inputs import read_file


def test_a_file_is_read_whole(tmp_path: Path) -> None:
    (tmp_path / "a").write_bytes(b"content")
    assert read_file(tmp_path / "a") == b"content"


@pytest.mark.parametrize(
    "name", ["missing.png", ".", "x" * 5000], ids=["missing", "folder", "long"]
)
def test_what_is_no_file_is_unreadable(tmp_path: Path, name: str) -> None:
    with pytest.raises(ImageError) as caught:
        read_file(tmp_path / name)
    assert caught.value.code == "unreadable"


def test_a_file_past_the_limit_is_refused(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("polyvote.images.inputs.MAX_IMAGE_BYTES", 4)
    (tmp_path / "a").write_bytes(b"12345")
    with pytest.raises(ImageError, match="the limit is 4") as caught:
        read_file(tmp_path / "a")
    assert caught.value.code == "too_large"
