import pytest

from patchmill.ingest.base.text import read_text

WESTERN = ["é", "año", "Größe", "naïve", "€5", "µm", "“a”", "\xa0x"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def texts(word):
    yield f"# {word}\r\nwidth = 8\r\n"
    yield "path;label\r\n" + "".join(f"img/{n}.png;{word}{n // 4}\r\n" for n in range(40))
    yield "path,label\n" + "img/0.png,0\n" * 30_000 + f"last.png,{word}\n"
    yield from (f"{start}/0.png,{word}" for start in ("BMW", "MZ", "ID3", f"./{word}"))


def read(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    return read_text(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_is_read_without_a_word(tmp_path, caplog, encoding):
    for text in (text for word in ["a", "é", "ёж", "“a”", "€5", "基板"] for text in texts(word)):
        assert read(tmp_path, text.encode(encoding)) == text
    assert not caplog.text


@pytest.mark.parametrize("word", WESTERN)
def test_windows_1252_is_never_taken_for_another_code_page(tmp_path, word):
    for text in texts(word):
        assert read(tmp_path, text.encode("cp1252")) == text


@pytest.mark.parametrize(("word", "encoding"), [("доска", "cp1251"), ("Łódź", "cp1250"), ("基板", "cp932")])
def test_other_code_pages_get_a_warning(tmp_path, caplog, word, encoding):
    for text in texts(word):
        caplog.clear()
        read(tmp_path, text.encode(encoding))
        assert "a.csv is not Unicode, and was read as" in caplog.text


@pytest.mark.parametrize("text", ["", "BMW/é.png,1\n", "a.png,1\r\n\x1a"])
def test_text_that_looks_like_something_else(tmp_path, caplog, text):
    assert read(tmp_path, text.encode()) == text
    assert not caplog.text


def test_bytes_that_windows_1252_lacks_stay_distinct(tmp_path, caplog):
    assert read(tmp_path, b"a.png,\x81\nb.png,\x8d\n") == "a.png,\\x81\nb.png,\\x8d\n"
    assert "is not Unicode" in caplog.text
