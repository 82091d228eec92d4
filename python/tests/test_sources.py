"""Tar shards, safetensors and token files, against the libraries that write them."""

import gzip
import io
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from pictures import encoded, photograph, put, write_shard
from safetensors.torch import save_file
from support import assert_same, whole
from torch.utils import data
from torchvision.transforms.functional import pil_to_tensor

import ringfeed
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
