"""Tar shards, Parquet, safetensors and token files, against the libraries that write them."""

import decimal
import gzip
import io
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from pictures import encoded, photograph, put, write_hub_parquet, write_shard
from PIL import Image
from safetensors.torch import save_file
from support import assert_same, run, script
from torch.utils import data
from torchvision.transforms.functional import pil_to_tensor

import ringfeed
from ringfeed.transforms import RandomCrop

PICTURES = [photograph(number, 24, 20) for number in range(30)]
FILES = [encoded(picture, "PNG") for picture in PICTURES]


def whole(dataset):
    """All of it as one batch, which is the same in place, in this process and sample by sample."""
    expected = data.default_collate(list(dataset))
    for workers in (0, 1):
        assert_same(list(ringfeed.DataLoader(dataset, len(dataset), num_workers=workers)), [expected])
    return expected


def webdataset_shards():
    Path("shards").mkdir()
    with webdataset.ShardWriter("shards/train-%03d.tar", maxcount=12, verbose=0) as writer:
        for number, picture in enumerate(PICTURES):
            members = {"png": picture, "cls": number, "txt": f"№ {number}", "json": {"n": number}}
            writer.write({"__key__": f"a.b/{number}", "pose.npy": np.full((2, 3), number, "f4"), **members})
    return "shards/train-{000..002}.tar"


def test_shards_hold_what_webdataset_reads_from_them():
    pattern = webdataset_shards()
    theirs = list(webdataset.WebDataset(pattern, shardshuffle=False))
    for paths in (pattern, "shards", "shards/*.tar", sorted(Path("shards").iterdir())):
        batch = whole(ringfeed.TarShards(paths))
        assert batch["__key__"] == [sample["__key__"] for sample in theirs]
    assert batch["label"].tolist() == list(range(30))
    assert all(batch[name] == [sample[name].decode() for sample in theirs] for name in ("txt", "json"))
    assert torch.equal(batch["image"], torch.stack(list(map(pil_to_tensor, PICTURES))))
    assert_same(batch["pose.npy"].numpy(), np.stack([np.load(io.BytesIO(s["pose.npy"])) for s in theirs]))
    assert list(ringfeed.TarShards(pattern, columns=["cls", "png"])[3]) == ["cls", "png"]


def test_one_shard_shuffles_globally_splits_evenly_and_resumes():
    dataset = ringfeed.TarShards(write_shard("one.tar", [(f"{n}.cls", b"%d" % n) for n in range(1001)]))

    def loader(rank):
        return ringfeed.DataLoader(
            dataset, 10, sampler=data.DistributedSampler(dataset, 4, rank), num_workers=2
        )

    shares = [torch.cat([batch["label"] for batch in loader(rank)]) for rank in range(4)]
    assert {len(share) for share in shares} == {251} and set(torch.cat(shares).tolist()) == set(range(1001))
    assert shares[0][:10].float().std() > 150
    first, second = loader(1), loader(1)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat([batch["label"] for batch in second]), shares[1][10:])


@pytest.mark.parametrize("style", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_shards_as_people_pack_them(style):
    long = "./" + "folder/" * 30
    members = [("./.DS_Store", b"x"), ("README", b"x"), (f"{long}1.JPG", FILES[1]), (f"{long}._1.JPG", b"x")]
    members += [(f"{long}1.CLS", b" 7\r\n"), ("2.cls", b"8"), ("2.webp", FILES[2]), ("__MACOSX/2.cls", b"x")]
    batch = whole(ringfeed.TarShards(write_shard("mixed.tar", members, format=style)))
    assert batch["label"].tolist() == [7, 8] and torch.equal(batch["image"][1], pil_to_tensor(PICTURES[2]))


def test_a_pattern_is_literal_in_its_folder_and_passes_over_hidden_ones(monkeypatch):
    for name in ("0", "1", ".ipynb_checkpoints/0"):
        write_shard(f"a,b[1]/{name}.tar", [("0.cls", b"1")])
    assert len(ringfeed.TarShards("a,b[1]/{0..1}.tar")) == 2
    monkeypatch.chdir("a,b[1]")
    assert len(ringfeed.TarShards("**/*.tar")) == 2


def test_a_damaged_first_member_is_one_bad_sample():
    np.save(file := io.BytesIO(), np.ones(2))
    members = [("0.cls", b""), ("0.npy", b""), ("1.cls", b"4"), ("1.npy", file.getvalue())]
    dataset = ringfeed.TarShards(write_shard("a.tar", members))
    assert (dataset[1]["label"], dataset[1]["npy"].tolist()) == (4, [1, 1])
    with pytest.raises(OSError, match="not a whole number"):
        dataset[0]


def test_a_samples_images_get_the_same_random_crop():
    members = [(f"{n}.{name}.png", FILES[n]) for n in range(9) for name in ("left", "right")]
    (batch,) = ringfeed.DataLoader(ringfeed.TarShards(write_shard("pairs.tar", members), RandomCrop(8)), 9)
    assert torch.equal(batch["left"], batch["right"])


def test_a_shard_that_cannot_be_read_says_why():
    members = [
        (f"{number}.{end}", FILES[0] if end == "png" else b"1")
        for number in range(4)
        for end in ("png", "cls")
    ]
    content = write_shard("good.tar", members).read_bytes()
    ends = [member.offset for member in tarfile.open("good.tar")]  # noqa: SIM115
    put("folder/a.png", FILES[0]), Path("folder/b.png").symlink_to("a.png")
    subprocess.run(["tar", "-cf", "links.tar", "folder"], check=True)
    cases = {
        put("inside.tar", content[: ends[4] + 700]): "2.png: the shard is cut short",
        put("between.tar", content[: ends[4]]): "cut short",
        put("header.tar", content[: ends[4] + 9] + b"x" + content[ends[4] + 10 :]): "damaged",
        put("packed.tar.gz", gzip.compress(content)): "decompress it",
        put("text.tar", b"text" * 999): "not a tar file",
        write_shard("apart.tar", sorted(members, key=lambda member: member[0][2:])): "--sort=name",
        write_shard("shuffled.tar", [members[place] for place in (0, 1, 2, 4, 3, 5)]): "1 in .*apart",
        "links.tar": "--dereference",
        "good{,-2}.tar": "good-2.tar: No such file",
        "s{0..99999999}.tar": "over 1000000 files",
        "https://host.invalid/a.tar": "only files on this machine",
    }
    for path, message in cases.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            ringfeed.TarShards(path)
    with pytest.raises(OSError, match=r"3 in .*short.tar: it has no member for `label`"):
        ringfeed.TarShards(write_shard("short.tar", members[:-1]))[3]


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


def test_safetensors_rows_are_samples():
    tensors = {"x": torch.rand(10, 2, 3), "y": torch.arange(10), "mask": torch.rand(10, 4) < 0.5}
    tensors |= {"half": torch.rand(10).half(), "brain": torch.rand(10, 3).bfloat16()}
    for name, part in (("a", slice(7)), ("b", slice(7, 10))):
        save_file({key: value[part].clone() for key, value in tensors.items()}, f"{name}.safetensors")
    expected = dict(sorted((tensors | {"brain": tensors["brain"].float()}).items()))
    assert_same(whole(ringfeed.Safetensors("*.safetensors")), expected)
    save_file({"x": torch.rand(3), "other": torch.rand(4)}, "uneven")
    assert len(ringfeed.Safetensors("uneven", columns=["x"])) == 3
    with pytest.raises(ValueError, match="`other` has 4 rows and `x` has 3"):
        ringfeed.Safetensors("uneven")
    with pytest.raises(ValueError, match="not a whole safetensors"):
        ringfeed.Safetensors(put("cut", Path("uneven").read_bytes()[:-1]))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", np.uint32, np.int64])
@pytest.mark.parametrize("stride", [None, 1, 40])
def test_token_files_are_cut_into_windows_that_stay_within_a_file(dtype, stride):
    parts = [np.random.default_rng(n).integers(0, np.iinfo(dtype).max, n, dtype) for n in (203, 5, 64)]
    parts[0].tofile("a.bin"), parts[1].tofile("b.bin"), np.save("c.npy", parts[2])
    windows = [np.lib.stride_tricks.sliding_window_view(parts[n], 16)[:: stride or 16] for n in (0, 2)]
    dataset = ringfeed.TokenFile(".", 16, stride=stride, dtype=dtype)
    assert_same(whole(dataset).numpy(), np.concatenate(windows).astype(np.int64))


def test_a_token_files_header_is_no_tokens_and_a_wrong_length_is_an_error():
    header = np.array([20240520, 1, 6, *[0] * 253], np.int32).tobytes()
    assert whole(ringfeed.TokenFile(put("a.bin", header + np.arange(6, dtype="u2").tobytes()), 6)).sum() == 15
    cases = {header + bytes(8): "declares 12 bytes", bytes(33): "not a whole number", bytes(4): "too few"}
    for content, message in cases.items():
        with pytest.raises(ValueError, match=f"a.bin: .*{message}"):
            ringfeed.TokenFile(put("a.bin", content), 3)
