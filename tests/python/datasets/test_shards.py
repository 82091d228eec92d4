"""Tar shards, against the libraries that write and read them."""

import io
import lzma
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from torch.utils import data
from torchvision.transforms.functional import pil_to_tensor

import ringfeed
from helpers.loaders import assert_same, whole
from helpers.pictures import encoded, photograph, put, write_shard
from ringfeed.transforms import RandomCrop

PICTURES = [photograph(number, 24, 20) for number in range(30)]
FILES = [encoded(picture, "PNG") for picture in PICTURES]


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
        put("packed.tar.xz", lzma.compress(content)): "only gzip and zstd",
        put("text.tar", b"text" * 999): "not a tar file",
        write_shard("apart.tar", sorted(members, key=lambda member: member[0][2:])): "--sort=name",
        write_shard("shuffled.tar", [members[place] for place in (0, 1, 2, 4, 3, 5)]): "1 in .*apart",
        "links.tar": "--dereference",
        "good{,-2}.tar": "good-2.tar: No such file",
        "s{0..99999999}.tar": "over 1000000 files",
        "ftp://127.0.0.1/a.tar": "can be read start with s3://",
    }
    for path, message in cases.items():
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            ringfeed.TarShards(path)
    with pytest.raises(OSError, match=r"3 in .*short.tar: it has no member for `label`"):
        ringfeed.TarShards(write_shard("short.tar", members[:-1]))[3]


def labelled(numbers, size=1):
    return [(f"{number}.cls", (b"%d" % number).ljust(size)) for number in numbers]


def labels(path, **options):
    return [sample["label"] for sample in ringfeed.TarShards(path, **options)]


def packed(numbers, blocks):
    """The archive that GNU tar writes with records of so many blocks."""
    names = [str(put(name, content)) for name, content in labelled(numbers)]
    return subprocess.run(["tar", "-c", f"-b{blocks}", *names], check=True, capture_output=True).stdout


@pytest.mark.parametrize("blocks", [(20, 20, 20), (1, 1, 1), (20, 1, 20), (128, 128, 128)])
def test_shards_that_were_joined_give_what_tar_finds_in_them(blocks):
    put("all.tar", b"".join(map(packed, [range(9), range(8, 18), range(18, 21)], blocks)))
    with tarfile.open("all.tar", ignore_zeros=True) as shard:
        assert labels("all.tar") == [int(shard.extractfile(member).read()) for member in shard]
    assert len(labels("all.tar")) == 22 and labels(put("one.tar", packed([5], blocks[0]))) == [5]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        (0, 4096),
        (8192, 8704),
        (8192, 10752),
        (8192, 12288),
        (8192, 32768),
        (6144, 8192),
        (4096, 20480),
        (40960, None),
    ],
)
def test_a_hole_is_an_error_wherever_it_meets_a_header(start, end):
    content = bytearray(write_shard("a.tar", labelled(range(50), 1500)).read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    with pytest.raises(ValueError, match=f"a.tar: the shard has a hole: bytes {start} to"):
        ringfeed.TarShards(put("a.tar", content))


def test_a_hole_as_long_as_an_end_marker_is_told_by_the_padding_after_it():
    content = write_shard("a.tar", labelled(range(30))).read_bytes()
    with pytest.raises(ValueError, match="hole: bytes 2048 to 3072"):
        ringfeed.TarShards(put("a.tar", content[:2048] + bytes(1024) + content[3072:]))


def test_a_hole_within_a_text_is_a_bad_sample():
    content = write_shard("a.tar", [("0.txt", b"word" * 999), ("1.txt", b"b")]).read_bytes()
    dataset = ringfeed.TarShards(put("a.tar", content[:1024] + bytes(512) + content[1536:]))
    assert dataset[1]["txt"] == "b"
    with pytest.raises(OSError, match="`txt` has a hole"):
        dataset[0]


def test_a_sample_may_have_a_photo_and_a_png():
    members = [(f"{n}.{end}", FILES[n + step]) for n in range(3) for end, step in [("png", 9), ("jpg", 0)]]
    members[-1] = ("2.jpeg", FILES[2])
    batch = whole(ringfeed.TarShards(write_shard("a.tar", members)))
    assert list(batch) == ["__key__", "png", "image"]
    assert torch.equal(batch["image"], torch.stack(list(map(pil_to_tensor, PICTURES[:3]))))
    assert torch.equal(batch["png"], torch.stack(list(map(pil_to_tensor, PICTURES[9:12]))))
    assert torch.equal(ringfeed.TarShards("a.tar", columns=["jpg"])[1]["jpg"], batch["image"][1])


def test_notes_on_the_data_are_no_samples_but_a_sample_may_be_named_like_one():
    notes = ["README.md", "__meta__/stats.json", "./__index__", "LICENSE", "docs/LICENSE.txt", "readme.txt"]
    members = [(name, b"words") for name in notes] + [("NOTICE.txt", b"a"), ("NOTICE.cls", b"1")]
    members += [("license.cls", b"2"), ("CITATION.cff", b""), ("license.txt", b"b"), ("LICENSE-MIT", b"")]
    assert list(ringfeed.TarShards(write_shard("a.tar", members))) == [
        {"__key__": "NOTICE", "txt": "a", "label": 1},
        {"__key__": "license", "txt": "b", "label": 2},
    ]
    assert len(ringfeed.TarShards(write_shard("b.tar", [("notice.txt", b"a"), ("VERSION-2.txt", b"")]))) == 2


def test_a_member_that_only_some_samples_have_is_none_in_the_others():
    members = [("0.txt", b"a"), *labelled([0, 1]), ("1.txt", b"b"), ("1.id", b"7"), *labelled([2])]
    dataset = ringfeed.TarShards(write_shard("a.tar", members))
    assert [(sample["txt"], sample["id"]) for sample in dataset] == [("a", None), ("b", 7), (None, None)]


def test_texts_that_were_packed_after_all_the_samples_are_not_taken_for_extras():
    members = [(f"{n}.{end}", b"1") for n in range(3) for end in ("cls", "json")] + [("1.txt", b"a")]
    with pytest.raises(ValueError, match=r"1 in .*apart"):
        ringfeed.TarShards(write_shard("a.tar", members))


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("member", "message"),
    [(("0_mask", b"x"), r"no extension.*0_mask in"), (("0.z.npy", saved(np.ones(2, complex))), "z.npy.*c16")],
    ids=["no extension", "complex"],
)
def test_a_member_that_is_not_read_is_an_error_unless_it_is_left_out(member, message):
    write_shard("a.tar", [*labelled([0]), member])
    assert labels("a.tar", columns=["label"]) == [0]
    with pytest.raises(ValueError, match=message):
        ringfeed.TarShards("a.tar")


@pytest.mark.parametrize("style", ["gnu", "pax"])
def test_a_sparse_member_is_an_error_unless_it_is_left_out(style):
    with put("0.raw", b"x").open("r+b") as file:
        file.truncate(1 << 20)
    put("0.cls", b"3"), put("1.cls", b"4")
    subprocess.run(["tar", "-cSf", "a.tar", f"--format={style}", "0.cls", "0.raw", "1.cls"], check=True)
    assert labels("a.tar", columns=["label"]) == [3, 4]
    for columns in (None, ["raw"]):
        with pytest.raises(ValueError, match="a sparse file"):
            ringfeed.TarShards("a.tar", columns=columns)


@pytest.mark.parametrize("dtype", ["u1", "<f4", ">i2", ">f8"])
def test_arrays_are_numpys_in_any_order(dtype):
    shapes = [(2, 3), (4, 1, 3, 2), (0, 2)]
    arrays = [np.arange(np.prod(shape)).reshape(shape).astype(dtype) for shape in shapes]
    arrays += [array.T for array in arrays]
    dataset = ringfeed.TarShards(write_shard("a.tar", [(f"{n}.npy", saved(a)) for n, a in enumerate(arrays)]))
    for sample, array in zip(dataset, arrays, strict=True):
        assert sample["npy"].shape == array.shape and sample["npy"].tolist() == array.tolist()


def test_the_fingerprint_that_pickles_and_checkpoints_hold_stays_the_same():
    members = [("README", b""), ("0.png", b"a"), ("0.txt", b"b"), ("0_notes", b""), ("1.JPG", b"c")]
    dataset = ringfeed.TarShards(write_shard("a.tar", members + labelled([1])), columns=["__key__"])
    assert dataset._native.fingerprint() == 12932312946353208572
