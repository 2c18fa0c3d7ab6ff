import unicodedata
from pathlib import Path

import pytest

from polyvote.common.errors import DataError
from polyvote.training.datasets import Sample, list_samples
from tests.datasets.builders import write_image

PLAIN = "path,label,split,fold,group\nx/1.png,007,train,1,p1\nx/2.png,é,val,2,\n"


def samples_in(folder: Path, content: str | bytes) -> tuple[Sample, ...]:
    table = folder / "data.csv"
    table.write_bytes(content.encode() if isinstance(content, str) else content)
    return list_samples(table).samples


SAVED_FORMS = {
    "plain": PLAIN,
    "byte order mark": "\ufeff" + PLAIN,
    "Windows line ends": PLAIN.replace("\n", "\r\n"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "semicolons": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "separator line": "sep=;\n" + PLAIN.replace(",", ";"),
    "spaces": PLAIN.replace(",", " , "),
    "quotes": '"' + PLAIN.replace(",", '", "').replace("\n", '"\n"') + '"',
    "capitals": PLAIN.replace("path,label", "Path,LABEL").replace("val", "Validation"),
    "title": 'Study 4, "final\n\n' + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n,,,,\n  \n"),
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "short row": PLAIN.replace("2,\n", "2\n"),
    "other columns": '"size, mm",' + PLAIN.replace("\nx", '\n"two\nlines",x'),
    "backslashes": PLAIN.replace("/", "\\"),
    "separate accents": unicodedata.normalize("NFD", PLAIN),
    "folds with a point": PLAIN.replace(",1,", ",1.0,"),
    "system files": PLAIN + "x/._1.png,007\n__MACOSX/x/1.png,007\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path: Path, form: str) -> None:
    assert samples_in(tmp_path, SAVED_FORMS[form]) == (
        Sample(tmp_path / "x/1.png", "007", "train", "1", "p1"),
        Sample(tmp_path / "x/2.png", "é", "val", "2", None),
    )


def test_an_absolute_path_is_kept(tmp_path: Path) -> None:
    path = tmp_path.parent / ".cache/1.png"
    assert samples_in(tmp_path, f"label,path\na,{path}") == (Sample(path, "a"),)


def test_a_file_named_on_a_mac_is_found(tmp_path: Path) -> None:
    path = write_image(tmp_path / unicodedata.normalize("NFD", "é.png"), 1)
    (sample,) = samples_in(tmp_path, "path,label\né.png,a")
    assert sample.path.samefile(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("path,label\n", "lists no images"),
        ("photo,kind\n1.png,a\n", "hold the path. Call one of 'photo', 'kind'"),
        ("file,class,target\n1.png,a,b\n", "'class' or 'target'; choose with --label-column"),
        ("file,a,b\n1.png,1e0,\n2.png,N/A,1\n", "1 row .*\n  line 3: 'N/A' under 'a' is neither"),
        ("file,a,b\n1.png,1,0\n2.png,1,1\n", "line 3: '2.png' has the labels a and b"),
        ("path,label,Label\n1.png,a,b\n", "line 1: two columns are named label"),
        ("path,label\n1.png,a\n2.png,é\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ('path,label\n1.png,"a\n2.png,b\n', "line 2: check the quotation marks"),
        ("path,label\n1.png,mild, early\n", "line 2: more cells than the header"),
        ("path,label\n1.png,a\0\n", "line 2: the label .* holds a control character"),
        ("path,label,split\n1.png,a,tets\n", "line 2: the split 'tets' is not"),
        ("path,label\n1.png,Cat\n2.png,cat\n", "differ only in letter case"),
        ("Title\npath,label\n\n1.png,\n,a\n", "line 4: the label is empty\n  line 5: the path is"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(
    tmp_path: Path, content: str | bytes, message: str
) -> None:
    with pytest.raises(DataError, match=message):
        samples_in(tmp_path, content)
