import unicodedata

import pytest
from image_sources import assert_pixels, bad_rows, labels_of, noise, said, save

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.source import ReadOptions
from patchmill.ingest.sources.tables import listing

PIXELS = noise(3, 8, 10)
CLEAN = "path,label\nimg/a/0.png,é\nimg/b/0.png,é\nimg/café 2.png,b\n"


@pytest.fixture
def listed(tmp_path):
    for name, pixels in zip(("img/a/0.png", "img/b/0.png", "img/café 2.png"), PIXELS, strict=True):
        save(tmp_path / name, pixels)

    def read(text, **options):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_source(tmp_path / "list.csv", ReadOptions(**options))

    return read


def table(header, *rows):
    return f"path,{header}\n" + "".join(f"img/a/0.png,{row}\n" for row in rows)


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "sep line": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "title": "Patches, March\nImages\n\n" + CLEAN,
    "padded title": "Label export;\n;\n" + CLEAN.replace(",", ";"),
    "comments": "# made from board.png\n" + CLEAN + "# end\n",
    "blank rows": CLEAN.replace("\n", "\n\n,\n"),
    "padded cells": CLEAN.replace(",", " ,\xa0 "),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "no header": CLEAN.partition("\n")[2],
    "title and no header": "My patches\n" + CLEAN.partition("\n")[2],
    "header case": CLEAN.replace("path,label", "File Name,LABEL"),
    "foreign header": CLEAN.replace("path,label", "Datei,Klasse"),
    "repeated header": CLEAN.replace("img/b", "path,label\nimg/b"),
    "index column": ",path,Klasse\n" + "".join(f"{n},{line}\n" for n, line in enumerate(CLEAN.splitlines()[1:])),
    "backslashes": CLEAN.replace("img", ".\\img").replace("/", "\\"),
    "drive letter": CLEAN.replace("img", "C:/Users/me/img").replace("/", "\\"),
    "network share": CLEAN.replace("img", "//server/share/img").replace("/", "\\"),
    "another computer": CLEAN.replace("img", "/Users/nobody/img"),
    "other case": CLEAN.replace("img", "IMG").replace("png", "PNG"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("form", SAVED)
def test_however_it_was_saved(listed, form):
    (part,) = listed(SAVED[form]).parts
    assert labels_of(part) == ["é", "é", "b"]
    assert_pixels(part, PIXELS)


def test_absolute_paths_spaces_and_bare_lists(listed, tmp_path):
    assert_pixels(listed(CLEAN.replace("img", f"{tmp_path}/img")).parts[0], PIXELS)
    assert labels_of(listed("img/a/0.png 4\nimg/b/0.png 5\n").parts[0]) == [4, 5]
    for header in ("", "path\n"):
        (part,) = listed(f"{header}img/a/0.png\nimg/b/0.png\nimg/café 2.png\n").parts
        assert part.labels is None
        assert_pixels(part, PIXELS)


def test_a_table_about_something_else_is_no_list(tmp_path):
    (tmp_path / "boards.csv").write_text("name,size\nimg,2\n")
    assert not listing.recognises(tmp_path / "boards.csv")


def test_delimiters_inside_cells_and_rows_of_several_lengths(listed):
    assert labels_of(listed(table("label,tags", "7,a;b", "8,a;c")).parts[0]) == [7, 8]
    assert labels_of(listed('path;label;note\nimg/a/0.png;7;"a ""b"" c"\nimg/b/0.png;8;\n').parts[0]) == [7, 8]
    assert labels_of(listed("angle;label;path\n0,5;7;img/a/0.png\n1,5;8;img/b/0.png\n").parts[0]) == [7, 8]
    assert labels_of(listed("path,label,note\nimg/a/0.png,7,a;b\nimg/b/0.png,8\n").parts[0]) == [7, 8]
    assert labels_of(listed("img/a/0.png     7\nimg/b/0.png  1234\n").parts[0]) == [7, 1234]


def test_a_suffix_inside_a_path_and_empty_cells_beside_tabs(listed, tmp_path):
    save(tmp_path / "photo.jpg/0.png", PIXELS[0])
    assert labels_of(listed("photo.jpg/0.png;7\n").parts[0]) == [7]
    assert labels_of(listed("img/a/0.png\t7\nimg/b/0.png\t\n").parts[0]) == [7, None]
    assert labels_of(listed("7\timg/a/0.png\n\timg/b/0.png\n").parts[0]) == [7, None]


def test_a_foreign_path_that_fits_two_files_is_refused(listed, tmp_path):
    save(tmp_path / "0.png", PIXELS[0])
    with pytest.raises(PatchmillError, match=r"could be C:/ or C:/img/a/"):
        listed("path,label\nC:\\img\\a\\0.png,1\n")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["7", "8", "-1"], [7, 8, None]),
        (["7", "007", "-1"], ["7", "007", None]),
        (["7.0", "8.0", "-1.0"], [7, 8, None]),
        (["7", "7.0", "1e5"], ["7", "7.0", "1e5"]),
        (["7", "confuser", "18446744073709551615"], [7, None, 2**64 - 1]),
        (["../x", '"a,b"', "A"], ["../x", "a,b", "A"]),
    ],
)
def test_labels_never_merge(listed, cells, labels):
    assert labels_of(listed(table("label", *cells)).parts[0]) == labels


def test_composite_labels_flags_and_splits(listed):
    text = table("Board UID,blob_id,is_confuser,Split", "07c,1,0,Training", "a1f,1,,val", ",,TRUE,test", "07c,-1,0,val")
    (part,) = listed(text).parts
    assert labels_of(part) == [("07c", 1), ("a1f", 1), None, None]
    assert list(part.split) == ["train", "val", "test", "val"]
    assert not bad_rows(part)


def test_columns_by_flag_or_by_number(listed, tmp_path):
    text = table("x,y,junk", "1,2,no", "1,3,yes")
    with pytest.raises(PatchmillError, match=r"x, y, junk could each.*--labels-key"):
        listed(text)
    assert outline(tmp_path / "list.csv")[2] == "x  ['1', '1']"
    assert labels_of(listed(text, labels_key=("Y", "x"), confusers_key="junk").parts[0]) == [(2, 1), None]
    (part,) = listed("img/a/0.png,1,2,val\n", labels_key=("2", "3")).parts
    assert (labels_of(part), list(part.split)) == ([(1, 2)], ["val"])


def test_two_columns_of_images(listed):
    text = "left,right,label\nimg/a/0.png,img/b/0.png,1\n"
    with pytest.raises(PatchmillError, match=r"left, right.*--patches-key"):
        listed(text)
    source = listed(text, patches_key="right")
    assert_pixels(source.parts[0], PIXELS[1:2])
    assert source.left_out == ["the images in column left"]


def test_an_empty_label_is_a_bad_row_unless_the_user_says_confuser(listed):
    text = table("label", "1", "", "NA", "2")
    source = listed(text)
    assert list(bad_rows(source.parts[0])) == [1, 2]
    assert bad_rows(source.parts[0])[1].startswith("its label is empty")
    assert "rows that cannot be taken: 2" in said(source)
    (part,) = listed(text, confusers_key="label").parts
    assert (labels_of(part), bad_rows(part)) == ([1, None, None, 2], {})


def test_missing_files_are_bad_rows(listed):
    reasons = bad_rows(listed(f"path,label\n,1\nimg/a/0.png,1\ngone.png,2\n{'x' * 300}.png,3\n").parts[0])
    assert list(reasons) == [0, 2, 3]
    assert "there is no file 'gone.png'" in reasons[2]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("path,label\n", {}, "lists no images"),
        ("img/a/0.png;1\nimg/b/0.png|2\n", {}, "cannot be told from the other cells"),
        ("path,label\ngone.png,1\n", {}, r"line 2 \(gone.png\): there is no file"),
        (table("label", "1", "a,b"), {}, "line 3: 3 cells where 2"),
        (table("label", "1", '"a', "2"), {}, "line 3: a quote"),
        (table("label", "1.23E+11"), {}, "line 2.*rounded by a spreadsheet"),
        (table("label", "x" * 5000), {}, "line 2.*4096"),
        (table("label,confuser", "1,0", "1,maybe"), {}, "line 3.*maybe"),
        (table("label,split", "1,../x"), {}, "line 2.*cannot name a split"),
        (table("label,class", "1,2"), {}, "label, class could each"),
        (table("label", "1"), {"labels_key": ("blob",)}, "--labels-key blob.*among label"),
    ],
)
def test_refusals_name_the_place(listed, text, options, message):
    with pytest.raises(PatchmillError, match=rf"list\.csv.*{message}"):
        listed(text, **options)


@pytest.mark.parametrize(
    "data",
    [
        b'{"n":1,"source":"a.jpg","m":2}\n',
        b"Notes\nSee the\nfile\na.png\nfor more\n",
        b"name,size\nboard,2\n",
        noise(999).tobytes(),
    ],
    ids=["json", "notes", "numbers", "binary"],
)
def test_other_files_are_not_lists(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    assert not listing.recognises(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "text", ["n class_id path\n1 7 img/a/0.png\n2 8 img/b/0.png\n", "7 img/a/0.png\n8 img/b/0.png"]
)
def test_the_path_may_come_last_after_spaces(listed, text):
    (part,) = listed(text).parts
    assert labels_of(part) == [7, 8]
    assert_pixels(part, PIXELS[:2])


def test_a_space_in_a_lone_path_is_no_delimiter(listed):
    assert_pixels(listed("img/café 2.png\n").parts[0], PIXELS[2:])
