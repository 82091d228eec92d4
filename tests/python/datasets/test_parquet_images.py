"""Images in Parquet, against Hugging Face's `datasets`."""

import os
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

import ringfeed
from helpers.loaders import assert_same, whole
from helpers.pictures import encoded, photograph, put, write_hub_parquet

PICTURES = [photograph(number, 24, 20) for number in range(3)]
FILES = [encoded(picture, "PNG") for picture in PICTURES]
WRITERS = [
    {},
    {"use_dictionary": False, "data_page_size": 100_000, "write_batch_size": 2},
    {"dictionary_pagesize_limit": 100_000, "write_batch_size": 2},
    {"data_page_version": "2.0", "use_dictionary": False, "write_page_index": True},
    {"compression": "none"},
    {"compression": "none", "use_dictionary": False, "data_page_version": "2.0"},
    {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}},
    {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
    *({"compression": name} for name in ("zstd", "gzip", "lz4", "brotli")),
]


@pytest.fixture(scope="module")
def pictures():
    pictures = [photograph(number, 40 + 9 * number, 100).quantize(4).convert("RGB") for number in range(30)]
    pictures[20] = pictures[21]
    return pictures


@pytest.mark.parametrize("options", WRITERS)
def test_images_in_parquet_are_read_in_any_order_however_they_were_written(pictures, options):
    # Bitmaps compress, so that values lie across Snappy's pieces in every way.
    files = [encoded(picture, "BMP") for picture in pictures]
    files[7] = None
    dataset = ringfeed.Parquet(
        write_hub_parquet("a.parquet", files, list(range(30)), ["x", "y"], 13, **options)
    )
    assert dataset.classes == ["x", "y"]
    for index in np.random.default_rng(0).permutation(30):
        if index != 7:
            assert_same(dataset[index], {"image": pil_to_tensor(pictures[index]), "label": int(index)})
    with pytest.raises(OSError, match=r"row 7 of .*a.parquet: its `image` is missing"):
        dataset[7]


def test_an_image_is_read_without_the_rest_of_its_page():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    noise = np.random.default_rng(0).integers(0, 256, (100, 150, 150, 3), np.uint8)
    files = [encoded(Image.fromarray(pixels), "PNG") for pixels in noise]
    path = write_hub_parquet("a.parquet", files, [0] * 100, ["x"])
    dataset, before = ringfeed.Parquet(path, columns=["image"]), bytes_read()
    assert (dataset[50]["image"].permute(1, 2, 0).numpy() == noise[50]).all()
    assert len(files[50]) < bytes_read() - before < 4 * len(files[50])


def write(path, cells, feature):
    """Stores the cells as they are, with the metadata that `datasets` gives this feature."""
    schema = datasets.Features({"image": feature}).arrow_schema
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": cells}, schema), path)
    return path


def linked(*paths):
    return [{"bytes": None, "path": path} for path in paths]


def test_images_that_datasets_wrote_are_turned_upright_as_it_turns_them():
    exif = Image.Exif()
    exif[274] = 6
    PICTURES[0].save("turned.png", exif=exif)
    cells = [{"bytes": Path("turned.png").read_bytes(), "path": None}]
    rows = datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())
    rows.to_parquet("hub.parquet")
    pq.write_table(pa.table({"image": cells}), "plain.parquet")
    assert_same(ringfeed.Parquet("plain.parquet")[0]["image"], pil_to_tensor(PICTURES[0]))
    assert_same(ringfeed.Parquet("hub.parquet")[0]["image"], pil_to_tensor(rows[0]["image"]))


def test_an_image_that_is_stored_as_a_path_is_read_from_its_file():
    put("here.png", FILES[0]), put("data/here.png", FILES[1]), put("data/beside.png", FILES[2])
    cells = linked("here.png", os.path.abspath("data/here.png"), "beside.png")
    expected = [{"image": pil_to_tensor(picture)} for picture in PICTURES]
    write("data/hub.parquet", [*cells, {"bytes": FILES[0], "path": "beside.png"}], datasets.Image())
    assert_same(list(ringfeed.Parquet("data/hub.parquet")), [*expected, expected[0]])
    pq.write_table(pa.table({"image": cells}), "data/plain.parquet")
    assert_same(list(ringfeed.Parquet("data/plain.parquet")), expected)


def test_a_path_is_followed_only_to_an_image_in_a_regular_file():
    put("notes.png", b"some private text")
    os.mkfifo("pipe.png")
    problems = {
        "notes.png": "that is no image",
        "pipe.png": "that is no regular file",
        "lost.png": "No such file",
        "https://example.invalid/a.png": "a table's URLs are not followed",
    }
    dataset = ringfeed.Parquet(write("a.parquet", linked(*problems), datasets.Image()))
    for row, (path, problem) in enumerate(problems.items()):
        with pytest.raises(OSError, match=f"row {row} of .*`image` is stored as {path}: {problem}"):
            dataset[row]


def test_a_file_that_is_no_image_is_never_read_from_its_path():
    put("a.wav", b"RIFF")
    pq.write_table(pa.table({"audio": [{"bytes": b"sound", "path": None}, *linked("a.wav")]}), "a.parquet")
    dataset = ringfeed.Parquet("a.parquet")
    assert dataset[0] == {"audio": b"sound"}
    with pytest.raises(OSError, match=r"only as a path, which is the column `audio\.path`"):
        dataset[1]
    assert ringfeed.Parquet("a.parquet", columns=["audio.path"])[1] == {"audio.path": "a.wav"}


def test_a_list_of_images_is_decoded():
    put("linked.png", FILES[1])
    cells = [[{"bytes": FILES[0], "path": None}, *linked("linked.png")], []]
    dataset = ringfeed.Parquet(write("a.parquet", cells, datasets.List(datasets.Image())))
    assert_same(whole(dataset), {"image": [list(map(pil_to_tensor, PICTURES[:2])), []]})


def test_an_image_that_most_rows_lack_is_none_in_them():
    rows = {"image_1": PICTURES, "image_2": [None, PICTURES[0], None]}
    datasets.Dataset.from_dict(rows).to_parquet("a.parquet")
    batch = whole(ringfeed.Parquet("a.parquet"))
    assert_same(list(batch["image_1"]), list(map(pil_to_tensor, PICTURES)))
    assert_same(batch["image_2"], [None, pil_to_tensor(PICTURES[0]), None])
