"""`Text` reads each format as Python's own libraries do, and names what it cannot read."""

import gzip
import json
import lzma
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.texts import documents, ids_of, letters, pieces, samples, trained, write, write_lines

TEXTS = documents(30)
LINES = [json.dumps({"meta": {"text": [1]}, "text": text}, ensure_ascii=False) for text in TEXTS]


def padded_lines(count):
    """Lines that fill several pieces, some longer than a piece, and have little to tokenise."""
    texts = documents(count, longest=5)
    sizes = [4_500_000 if number == 40 else number * 7919 % 30_000 for number in range(count)]
    rest = random_letters(max(sizes))
    return texts, [
        json.dumps({"rest": rest[:size], "text": text}) for text, size in zip(texts, sizes, strict=True)
    ]


def random_letters(count):
    return np.random.default_rng(0).integers(97, 123, count, np.uint8).tobytes().decode()


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        ("\n \n" + "\n\n\t\r\n".join(LINES) + "\n\n").encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\r\n".join(LINES).encode("utf-16"),
    ],
    ids=["no last newline", "windows", "blank lines", "joined files", "utf-16"],
)
def test_the_way_that_json_lines_were_saved_changes_nothing(content, suffix):
    write(path := f"web.jsonl{suffix}", content)
    assert samples(ringfeed.Text(path, trained())) == ids_of(TEXTS)


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_compressed_files_that_were_joined_are_read_whole(suffix):
    parts = [Path(write_lines(f"part{suffix}", part)).read_bytes() for part in (TEXTS[:9], TEXTS[9:])]
    Path(path := f"web.jsonl{suffix}").write_bytes(b"".join(parts))
    assert samples(ringfeed.Text(path, trained())) == ids_of(TEXTS)


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_a_file_of_many_pieces_gives_each_line_once_and_knows_their_numbers(suffix):
    texts, lines = padded_lines(400)
    lines[390:390] = ["", "{"]
    write(path := f"web.jsonl{suffix}", "\n".join(lines).encode())
    with pytest.raises(ValueError, match=r"^line 392 of .*web\.jsonl"):
        ringfeed.Text(path, trained())
    with pytest.warns(RuntimeWarning, match="1 in all; the first is line 392 of"):
        text = ringfeed.Text(path, trained(), on_error="skip")
    assert samples(text) == ids_of(texts) and len(pieces()) > 4
    assert [text.describe(index).split()[1] for index in (0, 41, 389, 390)] == ["1", "42", "390", "393"]


@pytest.mark.parametrize("before", [-1, 0, 1])
def test_a_line_that_starts_at_the_edge_of_a_piece_is_read_once(before):
    first = '{"text": "a"}'.ljust((2 << 20) + before - 1)
    write("edge.jsonl", f'{first}\n{{"text": "b"}}\n{{"text": "c"}}'.encode())
    assert samples(ringfeed.Text("edge.jsonl", letters())) == [[1], [2], [3]]


def test_parquet_of_many_pieces_gives_its_column():
    texts, rest = documents(300, longest=5), random_letters(3_600_000)
    table = pa.table({"rest": [rest[n * 12_000 :][:12_000] for n in range(300)], "content": texts})
    pq.write_table(table, "code.parquet", row_group_size=41, compression="none")
    text = ringfeed.Text("code.parquet", trained(), column="content")
    assert samples(text) == ids_of(texts) and len(pieces()) > 1
    assert text.describe(299).startswith("row 299 of")
    with pytest.raises(ValueError, match=r"code\.parquet: there is no column `text`; the columns are rest"):
        ringfeed.Text("code.parquet", trained())


def test_a_null_in_parquet_is_a_bad_row():
    pq.write_table(pa.table({"text": ["a", None, "b"], "n": [1, 2, 3]}), "some.parquet")
    with pytest.raises(ValueError, match=r"row 1 of .*some\.parquet: its `text` is null"):
        ringfeed.Text("some.parquet", letters())
    with pytest.warns(RuntimeWarning):
        assert samples(ringfeed.Text("some.parquet", letters(), on_error="skip")) == [[1], [2]]
    with pytest.raises(ValueError, match="its `n` is a number, not text"):
        ringfeed.Text("some.parquet", letters(), column="n")


def test_a_text_file_gives_its_lines_or_is_one_document():
    write("books/a.txt", "\ufeff  One \r\n\r\nTwo".encode())
    write("books/b.txt.gz", b"Three\rFour\n")
    write("books/README.txt", b"About the books")
    assert samples(ringfeed.Text("books", trained())) == ids_of(["  One ", "Two", "Three", "Four"])
    whole = ringfeed.Text("books", trained(), whole_files=True)
    assert samples(whole) == ids_of(["  One \n\nTwo", "Three\nFour\n"]) and whole.describe(1).endswith(
        "b.txt.gz"
    )


def test_many_small_files_share_a_piece_and_keep_their_order_and_names():
    for number, text in enumerate(TEXTS):
        write_lines(f"web/train/{number:02}.jsonl", [text, ""])
    write_lines("web/test/0.jsonl", ["held out"])
    text = ringfeed.Text("web", trained(), split="train")
    assert samples(text)[::2] == ids_of(TEXTS) and len(pieces()) == 1
    assert text.lengths.tolist() == list(map(len, samples(text))) and not text.lengths[1::2].any()
    assert re.fullmatch(r"line 2 of .*/07\.jsonl", text.describe(15))
    with pytest.raises(ValueError, match="choose one with `split`"):
        ringfeed.Text("web", trained())


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "a"', "it is not JSON"),
        (b'{"text": "a"} {"text": "b"}', "it is not JSON"),
        (b'{"text": "\\ud800"}', "it is not JSON"),
        (b'{"text": "\xe9"}', "it is not UTF-8"),
        (b'[{"text": "a"}]', "it is a list; each line must be one whole JSON object"),
        (b'{"body": "a", "id": 1}', r"it has no `text`; choose one of its keys \(body, id\)"),
        (b'{"text": null}', "its `text` is null"),
        (b'{"text": [{"role": "user"}]}', "its `text` is a list of objects; read conversations with `chat`"),
        (b'{"text": "unknown"}', "it cannot be tokenised"),
    ],
)
def test_a_bad_line_is_named_or_skipped(line, problem):
    write("web.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n7\n')
    with pytest.warns(RuntimeWarning, match=f"2 in all; the first is line 3 of .*: {problem}"):
        text = ringfeed.Text("web.jsonl", letters(), on_error="skip")
    assert (samples(text), text.skipped) == ([[1], [2]], 2)
    # What the cache has from skipping does not hide the line.
    with pytest.raises(ValueError, match=rf"^line 3 of .*web\.jsonl: {problem}"):
        ringfeed.Text("web.jsonl", letters())


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a.jsonl": b"\n"}, "there are no documents"),
        ({"a.jsonl": b'{"body": "a"}'}, "every line is bad; the first is line 1"),
        ({"a.txt": "a b".encode("utf-16-le")}, "zero byte"),
        (
            {"a.jsonl.gz": gzip.compress(b'{"text": "a"}\n' * 99)[:-9]},
            r"a\.jsonl\.gz: it is damaged or cut short",
        ),
        ({"a.jsonl.zst": pa.compress(b'{"text": "a"}\n' * 99, "zstd", True)[:-3]}, "damaged or cut short"),
        ({"a.jsonl.xz": lzma.compress(b'{"text": "a"}')}, r"\.xz is not read"),
        ({"a.parquet": b"PAR1 and no more"}, r"a\.parquet"),
        ({"a.jsonl": b'{"text": "a"}', "urls.txt": b"a"}, r"urls\.txt: it lies among JSON or Parquet files"),
    ],
)
def test_a_file_that_cannot_be_read_is_never_skipped(files, problem):
    Path("web").mkdir()
    for name, content in files.items():
        Path("web", name).write_bytes(content)
    with pytest.raises(ValueError, match=problem):
        ringfeed.Text("web", letters(), on_error="skip")
