"""Parquet, against pyarrow and Hugging Face's `datasets`."""

import decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import encoded, photograph, put, write_hub_parquet
from PIL import Image
from support import assert_same, run, script, whole
from torch.utils import data
from torchvision.transforms.functional import pil_to_tensor

import ringfeed

PICTURES = [photograph(number, 24, 20) for number in range(30)]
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
    *({"compression": name} for name in ("zstd", "gzip", "lz4")),
]


@pytest.mark.parametrize("options", WRITERS)
def test_images_in_parquet_are_read_in_any_order_however_they_were_written(options):
    # Bitmaps compress, so that values lie across Snappy's pieces in every way.
    pictures = [photograph(number, 40 + 9 * number, 100).quantize(4).convert("RGB") for number in range(30)]
    pictures[20] = pictures[21]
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


@pytest.mark.parametrize("options", [{}, {"data_page_version": "2.0", "compression": "zstd"}])
def test_numbers_and_lists_in_parquet_keep_their_values_and_types(options):
    random = np.random.default_rng(0)
    types = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
    arrays = {kind: random.integers(-99, 99, 3000).astype(kind) for kind in types}
    arrays |= {"list": random.random((3000, 5), "f4"), "nested": random.integers(0, 9, (3000, 2, 3, 4))}
    columns = {name: pa.array(array if array.ndim == 1 else array.tolist()) for name, array in arrays.items()}
    columns["list"] = columns["list"].cast(pa.list_(pa.float32(), 5))
    columns |= {"outer": [{"inner": 1.5}] * 3000, "text": ["é"] * 3000, "__index_level_0__": range(3000)}
    table = pa.table(columns | {"words": [["a"]] * 3000, "money": [decimal.Decimal(1)] * 3000})
    pq.write_table(table[:1700], "a.parquet", 700, **options)
    pq.write_table(table[1700:].select(table.column_names[::-1]), "b.parquet", **options)
    batch = whole(ringfeed.Parquet(["a.parquet", "b.parquet"]))
    assert list(batch) == [*arrays, "outer.inner", "text"] and batch["text"] == ["é"] * 3000
    assert_same([batch[name].numpy() for name in arrays], list(arrays.values()))
    with pytest.raises(ValueError, match=r"`money` cannot be read.*decimal"):
        ringfeed.Parquet("a.parquet", columns=["money"])
    with pytest.raises(ValueError, match="no column `lost`; the columns are"):
        ringfeed.Parquet("a.parquet", columns=["lost"])


def test_nulls_and_lists_of_different_lengths():
    columns = {
        "ids": [[1, 2], [], [3, 4, 5], None, [6, None]],
        "x": [1, None, 2.0, 3, 4],
        "n": [1, 2, None, 4, 5],
    }
    pq.write_table(
        pa.table(columns | {"boxes": [[[1, 2], [3, 4]], [[1], [2, 3, 4]], [[5]], [], None]}), "a.pq"
    )
    ids, x, n, boxes = (ringfeed.Parquet("a.pq", columns=[name]) for name in [*columns, "boxes"])
    assert [ids[row]["ids"].tolist() for row in range(3)] == columns["ids"][:3]
    assert np.isnan(x[1]["x"]) and (x[2]["x"], n[3]["n"]) == (2, 4) and boxes[2]["boxes"].tolist() == [[5]]
    for dataset, row, message in (
        (ids, 3, "is missing"),
        (ids, 4, "a missing"),
        (n, 2, "is missing"),
        (boxes, 1, "lengths"),
        (boxes, 4, "is missing"),
    ):
        with pytest.raises(OSError, match=f"row {row} of .*{message}"):
            dataset[row]
    assert boxes[3]["boxes"].shape == (0, 0)
    padded = data.Subset(ringfeed.Parquet("a.pq", columns=["ids"], list_length=2), range(3))
    assert whole(padded)["ids"].tolist() == [[1, 2], [0, 0], [3, 4]]


def test_a_folders_splits_are_never_mixed_and_bad_files_are_named():
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        path = write_hub_parquet(f"hub/data/{name}.parquet", FILES, [0] * 30, ["x"])
    for paths in ("hub", "hub/data/*.parquet", list(Path("hub/data").iterdir())):
        assert [len(ringfeed.Parquet(paths, split=split)) for split in ("train", "TEST")] == [60, 30]
    pq.write_table(pa.table({"label": [1]}), "other.parquet")
    pq.write_table(pa.table({"label": [1]}), "brotli.parquet", compression="brotli")
    cases = {
        "holds the splits train, test": "hub",
        "cut.parquet: it is not a whole Parquet": put("cut.parquet", path.read_bytes()[:-99]),
        "other.parquet: column `image` is missing": [path, "other.parquet"],
        "Brotli": "brotli.parquet",
        "choose one with `split`": "hub/*/*.parquet",
        "other classes": [path, write_hub_parquet("y.parquet", FILES, [0] * 30, ["y"])],
    }
    for message, paths in cases.items():
        with pytest.raises(ValueError, match=message):
            ringfeed.Parquet(paths)


def test_changed_bytes_in_parquet_give_samples_or_errors():
    content = write_hub_parquet("a.parquet", FILES[:4], [0, 1, 2, 3], ["x"], 2).read_bytes()
    random, errors = np.random.default_rng(0), 0
    for _ in range(400):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[random.integers(-2500, 150, 2)] = random.integers(256)
        try:
            dataset = ringfeed.Parquet(put("a.parquet", changed.tobytes()))
            dataset[0], dataset[-1]
        except (OSError, ValueError):
            errors += 1
    assert 50 < errors < 400


def test_parquet_beyond_what_is_kept_is_shuffled_in_blocks_within_bounded_memory():
    rows = np.arange(100_000).repeat(1024)
    with pq.ParquetWriter("large.parquet", pa.schema([("ids", pa.list_(pa.int64(), 1024))])) as writer:
        for part in np.split(rows, 25):
            writer.write_table(pa.table({"ids": pa.FixedSizeListArray.from_arrays(part, 1024)}))
    source = """
        import psutil
        def loader():
            torch.manual_seed(0)
            return ringfeed.DataLoader(ringfeed.Parquet("large.parquet"), 1000, shuffle=True)

        first, seen, peak, before = loader(), [], 0, psutil.Process().memory_info().rss
        for batch in first:
            assert (batch["ids"] == batch["ids"][:, :1]).all()
            seen.append(batch["ids"][:, 0].tolist())
            peak = max(peak, psutil.Process().memory_info().rss - before)
            state = first.state_dict() if len(seen) == 98 else locals().get("state")
        (second := loader()).load_state_dict(state)
        assert [batch["ids"][:, 0].tolist() for batch in second] == seen[98:]
        assert sorted(sum(seen, [])) == list(range(100_000)) and np.std(seen[0]) > 10_000
        assert peak < rows_bytes / 2, peak
    """
    assert "slow" not in run(script(source.replace("rows_bytes", str(rows.nbytes)))).stderr
