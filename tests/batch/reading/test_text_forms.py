"""Files as people save them give the same prompts as clean ones, or a message with the cause."""

import codecs

import pytest

from podllm.batch.reading.data_set import DataSet
from podllm.errors import InvalidRequest

PROMPTS = ["Un café, s’il vous plaît", "007", "NA"]  # noqa: RUF001
FILES = {
    "rows.txt": "\n".join(PROMPTS) + "\n",
    "rows.csv": f'id,prompt\n1,"{PROMPTS[0]}"\n2,007\n3,NA\n',
    "rows.TSV": f"id\tprompt\n1\t{PROMPTS[0]}\n2\t007\n3\tNA\n",
    "rows.jsonl": "".join(f'{{"prompt": "{prompt}"}}\n' for prompt in PROMPTS),
    "rows.json": "[\n" + ",\n".join(f'"{prompt}"' for prompt in PROMPTS) + "\n]\n",
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "empty-lines": lambda text: text.replace("\n", "\n\n  \n").encode(),
    "no-last-line-end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, save):
    (tmp_path / name).write_bytes(SAVES[save](FILES[name]))
    assert [row.input for row in DataSet(tmp_path / name).rows()] == PROMPTS


def prompts(path, encoding=None):
    return [row.input for row in DataSet(path, encoding=encoding).rows()]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", FILES)
def test_an_encoding_without_a_mark_is_read_only_once_it_is_named(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].encode(encoding))
    with pytest.raises(InvalidRequest, match=rf"{name}, line \d: .*as UTF-8, or .*--encoding"):
        prompts(tmp_path / name)
    assert prompts(tmp_path / name, encoding) == PROMPTS


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    "second_line",
    [
        "Привет, как дела?".encode("cp1251"),
        "こんにちは".encode("shift_jis"),
        "un élève très sérieux".encode("mac_roman"),
        "Zażółć gęślą jaźń".encode("cp1250"),
        "café".encode() + b" and a stray \xe9",
    ],
)
def test_text_in_another_encoding_is_refused_and_not_garbled(tmp_path, second_line, line_end):
    (tmp_path / "rows.txt").write_bytes(b"Fine" + line_end + second_line)
    with pytest.raises(InvalidRequest, match=r"rows.txt, line 2: .*Save the file as UTF-8"):
        DataSet(tmp_path / "rows.txt").survey()


@pytest.mark.parametrize(
    ("saved", "named"), [("utf-16-le", None), ("utf-16-le", "utf-16"), ("utf-32", None)]
)
def test_wide_text_that_could_pass_for_narrow_is_refused(tmp_path, saved, named):
    (tmp_path / "rows.txt").write_bytes("only ASCII\n".encode(saved))
    with pytest.raises(InvalidRequest, match=r"rows.txt, line 1: .*Save the file as UTF-8"):
        prompts(tmp_path / "rows.txt", named)


def test_a_space_that_may_be_unmeant_is_pointed_out(tmp_path):
    (tmp_path / "rows.txt").write_bytes("  café\nspace \n".encode())
    assert prompts(tmp_path / "rows.txt") == ["  café", "space "]
    (space,) = DataSet(tmp_path / "rows.txt").survey().notes
    assert space.startswith("rows.txt, line 2: the prompt ends with a space")


@pytest.mark.parametrize(
    "prompt",
    ["café", "x0≤y0", "¿Qué? ¡Olé!!", "gęślą jaźń", "Şişli'ye", "\x1b[0m\0ok", "aBcD+/" * 99],
    ids=range(7),
)
def test_utf8_is_read_as_it_is_however_odd_it_looks(tmp_path, prompt):
    (tmp_path / "rows.txt").write_bytes(prompt.encode())
    assert prompts(tmp_path / "rows.txt") == [prompt]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_file_is_read_across_its_blocks_and_checked_to_its_end(tmp_path, encoding):
    texts = ["plain words only"] * 20_000 + ["très chaud 😀"] * 40_000
    content = "".join(f"{text}\r\n" for text in texts).encode(encoding)
    (tmp_path / "rows.txt").write_bytes(content)
    assert prompts(tmp_path / "rows.txt") == texts
    (tmp_path / "rows.txt").write_bytes(content + b"\xe9")
    with pytest.raises(InvalidRequest, match="line 60001: the text is damaged"):
        prompts(tmp_path / "rows.txt")


@pytest.mark.parametrize("saved", ["cp1250", "utf-8-sig", "utf-16"])
def test_a_named_encoding_is_used_unless_the_file_has_a_mark(tmp_path, saved):
    (tmp_path / "rows.txt").write_bytes("Dobrý večer, děkuji".encode(saved))
    assert prompts(tmp_path / "rows.txt", "cp1250") == ["Dobrý večer, děkuji"]
