"""`ringfeed.ImageFolder`, alone and in a loader."""

import contextlib
import copy
import os
import pickle
import shutil
import signal
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import torch
import torchvision
from torch.utils import data

import ringfeed
from helpers.loaders import assert_same
from helpers.pictures import encoded, photo_folder, photograph, put
from helpers.processes import ENVIRONMENT, process_named, run, script
from helpers.waiting import eventually
from ringfeed.transforms import CenterCrop, Normalize, RandomHorizontalFlip, RandomResizedCrop, Resize

AUGMENT = [RandomResizedCrop(80), RandomHorizontalFlip(), Normalize(0.5, 0.25)]
FILE = encoded(photograph(0, 8, 8))


def epoch(dataset, **options):
    torch.manual_seed(0)
    return list(ringfeed.DataLoader(dataset, 5, shuffle=True, **options))


def test_samples_and_classes_are_numbered_as_in_torchvision():
    classes = ["cat", "Dog", "10", "9", "cat-big", "cat big", "émeu", "_other"]
    files = ["b.jpg", "A.JPG", "a/z.png", "a-b/c.JPEG", "a/b/c.webp", "10.bmp", "9.jpeg", "notes.txt"]
    for path in (f"root/{name}/{file}" for name in classes for file in files):
        put(path, b"text" if path.endswith(".txt") else FILE)
    Path("root/linked").symlink_to(put("elsewhere/one.jpg", FILE).parent.resolve())
    ours, theirs = (module.ImageFolder(Path("root").resolve()) for module in (ringfeed, torchvision.datasets))
    assert (ours.classes, ours.class_to_idx, ours.targets) == (
        theirs.classes,
        theirs.class_to_idx,
        theirs.targets,
    )
    assert list(ours.samples) == theirs.samples and [label for _, label in ours] == theirs.targets
    assert ours[-1][1] == theirs[-1][1] and type(ours[0][1]) is int


def test_what_tools_leave_is_no_sample_and_no_class():
    clean = ringfeed.ImageFolder(photo_folder()).samples
    for path in [
        ".DS_Store",
        ".git/a.png",
        "__MACOSX/class-0/._0.jpg",
        "class-0/._000.jpg",
        "class-1/Thumbs.db",
    ]:
        put(f"photos/{path}", FILE)
    for path in ["class-2/.ipynb_checkpoints/0.jpg", "class-2/@eaDir/0.jpg/small.jpg", "$RECYCLE.BIN/0.jpg"]:
        put(f"photos/{path}", FILE)
    put("photos/labels.csv", b"BMW,1\nAudi,2\nFiat,3\n")
    put("photos/class-0/cars", b"BMW,1\nAudi,2\nFiat,3\n")
    os.mkfifo("photos/class-0/pipe"), os.mkfifo("photos/class-0/pipe.png")
    Path("photos/class-0/loop").symlink_to("..")
    assert ringfeed.ImageFolder("photos").samples == clean


def test_an_image_needs_no_extension_and_what_is_left_out_is_mentioned():
    put("root/a/download", FILE), put("root/a/moving.gif", b"GIF89a"), put("root/loose.jpg", FILE)
    Path("root/b").mkdir()
    with pytest.warns(RuntimeWarning) as caught:
        dataset = ringfeed.ImageFolder("root")
    assert len(dataset) == 1 and dataset[0][0].shape == (3, 8, 8) and dataset.classes == ["a", "b"]
    assert "b holds no images" in str(caught[0].message) and "2 image(s)" in str(caught[1].message)


def test_splits_that_are_taken_for_classes_are_mentioned_and_the_samples_cannot_be_replaced():
    put("root/train/a/1.jpg", FILE), put("root/val/a/1.jpg", FILE)
    with pytest.warns(RuntimeWarning, match="the classes are train, val"):
        dataset = ringfeed.ImageFolder("root")
    with pytest.raises(AttributeError):
        dataset.samples = dataset.imgs[:1]


def test_a_folder_that_is_missing_or_has_no_classes_is_an_error():
    put("flat/one.jpg", FILE), put("empty/a/notes.txt", b"")
    for root, error in (("absent", FileNotFoundError), ("flat", FileNotFoundError), ("empty", ValueError)):
        with pytest.raises(error, match=root):
            ringfeed.ImageFolder(root)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_a_batch_that_is_read_in_place_equals_one_of_single_samples(workers, layout):
    dataset = data.Subset(ringfeed.ImageFolder(photo_folder(), AUGMENT, layout=layout), range(1, 24))
    one_by_one = epoch(dataset, num_workers=workers, collate_fn=lambda samples: data.default_collate(samples))
    assert_same(epoch(dataset, num_workers=workers), one_by_one)
    assert len({image.sum().item() for images, _ in one_by_one for image in images}) == 23


@pytest.mark.parametrize("workers", [0, 1])
def test_no_python_runs_for_a_sample(workers, monkeypatch):
    dataset = data.random_split(ringfeed.ImageFolder(photo_folder(), AUGMENT), [20, 4])[0]
    monkeypatch.setattr(ringfeed.ImageFolder, "_row", None)
    assert len(epoch(dataset, num_workers=workers)) == 4


def test_a_subclass_and_a_target_transform_are_obeyed():
    class Indexed(ringfeed.ImageFolder):
        def __getitem__(self, index):
            return index, super().__getitem__(index)[1]

    dataset = Indexed(photo_folder(), target_transform=str)
    ((indices, labels),) = ringfeed.DataLoader(dataset, 24, num_workers=1)
    assert indices.tolist() == list(range(24)) and list(labels) == list(map(str, dataset.targets))
    ((_, labels),) = ringfeed.DataLoader(ringfeed.ImageFolder("photos", None, lambda label: -label), 24)
    assert (-labels).tolist() == dataset.targets


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_batches_do_not_depend_on_workers_kills_or_a_resume_and_epochs_differ():
    dataset = ringfeed.ImageFolder(photo_folder(count=90), AUGMENT)
    expected = epoch(dataset, num_workers=1)
    torch.manual_seed(0)
    loader, seen = ringfeed.DataLoader(dataset, 5, shuffle=True, num_workers=3), []
    for batch in loader:
        seen.append(batch)
        if len(seen) == 3:
            eventually(lambda: process_named("rf:prefetch-0")).send_signal(signal.SIGKILL)
            state = loader.state_dict()
    assert_same(seen, expected)
    (resumed := ringfeed.DataLoader(dataset, 5, shuffle=True, num_workers=2)).load_state_dict(state)
    assert_same(list(resumed), expected[3:])
    in_order = ringfeed.DataLoader(dataset, 90, num_workers=1, persistent_workers=True)
    assert not torch.equal(*(images for _ in range(2) for images, _ in in_order))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_or_missing_file_is_named_or_skipped_with_batches_kept_full(workers):
    dataset = ringfeed.ImageFolder(photo_folder(count=25), CenterCrop(64))
    good = {dataset[index][0].numpy().tobytes() for index in range(25) if index not in (3, 17)}
    cut, gone = (Path(dataset.describe(index)) for index in (3, 17))
    cut.write_bytes(cut.read_bytes()[:-900]), gone.unlink()
    with pytest.raises(OSError, match=f"sample 3: {cut}: the JPEG image is damaged"):
        list(ringfeed.DataLoader(dataset, 5, num_workers=workers))
    with pytest.warns(RuntimeWarning) as caught:
        batches = epoch(dataset, num_workers=workers, on_error="skip")
    assert all(any(str(path) in str(warning.message) for warning in caught) for path in (cut, gone))
    assert [len(images) for images, _ in batches] == [5] * 5
    assert {image.numpy().tobytes() for images, _ in batches for image in images} == good


def test_images_of_different_sizes_come_alone_but_not_in_one_batch():
    put("root/a/1.jpg", FILE), put("root/a/2.jpg", encoded(photograph(0, 9, 7)))
    dataset = ringfeed.ImageFolder("root")
    shapes = [images.shape for images, _ in ringfeed.DataLoader(dataset, num_workers=1)]
    assert shapes == [(1, 3, 8, 8), (1, 3, 7, 9)]
    with pytest.raises(RuntimeError, match=r"equal size.*entry 1"):
        list(ringfeed.DataLoader(dataset, 2, num_workers=1))


@pytest.mark.parametrize("steps", [AUGMENT, [Resize(100), *AUGMENT]])
def test_the_cache_changes_no_batch_and_outlives_the_workers(steps):
    expected = epoch(ringfeed.ImageFolder(photo_folder(), steps), num_workers=2)
    dataset = ringfeed.ImageFolder("photos", steps, cache_bytes=10e6)
    assert_same(epoch(dataset, num_workers=2), expected)
    shutil.rmtree("photos")
    assert_same(epoch(dataset, num_workers=2), expected)


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_damage_below_a_crop_counts_the_same_with_and_without_the_cache():
    for path in photo_folder().glob("class-0/*"):
        path.write_bytes(path.read_bytes()[:-700] + b"\xff\xd9")
    datasets = [ringfeed.ImageFolder("photos", AUGMENT, cache_bytes=budget) for budget in (0, 10e6)]
    assert_same(*(epoch(dataset, num_workers=1, on_error="skip") for dataset in datasets))


def test_ranks_share_a_cache_only_of_the_same_images_read_in_the_same_way():
    shutil.copytree(photo_folder(), "copy")
    rank = script(
        """
        sys.modules["torch"] = None
        folder, side = sys.argv[1:]
        dataset = ringfeed.ImageFolder(folder, ringfeed.transforms.Resize(int(side)), cache_bytes=1e7)
        print(flush=True)
        input()
        try:
            print(sum(int(dataset[index][0].sum()) for index in range(len(dataset))), flush=True)
        except OSError:
            print("not cached", flush=True)
        """,
        with_torch=False,
    )
    options = {"env": ENVIRONMENT | {"LOCAL_WORLD_SIZE": "4"}, "stdin": PIPE, "stdout": PIPE, "text": True}
    arguments = [("photos", "20"), ("photos", "20"), ("photos", "21"), ("copy", "20")]
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Popen([*rank, *each], **options)) for each in arguments]
        assert [each.stdout.readline() for each in ranks] == ["\n"] * 4
        total = ranks[0].communicate("\n")[0]
        shutil.rmtree("photos")
        shutil.rmtree("copy")
        assert int(total) > 0
        assert [each.communicate("\n")[0] for each in ranks[1:]] == [total, "not cached\n", "not cached\n"]


def test_another_worker_takes_the_batches_that_wait_for_a_slow_one():
    class Unguessed(data.SequentialSampler):
        """A worker that is suspended in the middle of a guessed batch would keep that batch."""

    dataset = ringfeed.ImageFolder(photo_folder(), CenterCrop(16))
    expected = list(ringfeed.DataLoader(dataset, 2))
    sampler = Unguessed(dataset)
    loader = ringfeed.DataLoader(dataset, 2, sampler=sampler, num_workers=2, persistent_workers=True)
    assert_same(list(loader), expected)
    idle = process_named("rf:prefetch-1")
    idle.suspend()
    assert_same(list(loader), expected)
    assert idle.status() == "stopped"


def test_the_cache_keeps_to_its_budget():
    dataset = ringfeed.ImageFolder(photo_folder(), Resize((50, 50)), cache_bytes=10.5 * 3 * 50 * 50)
    list(ringfeed.DataLoader(dataset, 24, num_workers=1))
    shutil.rmtree("photos")
    assert dataset[9][0].shape == (3, 50, 50)
    with pytest.raises(OSError, match="No such file"):
        dataset[10]
    with pytest.raises(MemoryError, match="smaller budget"):
        ringfeed.ImageFolder(photo_folder(), cache_bytes=1e15)


def test_it_can_be_copied_pickled_and_given_to_torchs_loader():
    dataset = ringfeed.ImageFolder(photo_folder(), CenterCrop(16))
    expected = list(ringfeed.DataLoader(dataset, 12))
    for twin in (copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))):
        assert_same(list(data.DataLoader(twin, 12, num_workers=1)), expected)
        twin.transform = CenterCrop(4)
        assert (twin[0][0].shape, dataset[0][0].shape) == ((3, 4, 4), (3, 16, 16))
    assert_same(
        list(ringfeed.DataLoader(dataset, 12, num_workers=1, multiprocessing_context="spawn")), expected
    )
    pickled = pickle.dumps(dataset)
    put("photos/class-0/new.jpg", FILE)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)


def test_a_million_files_take_a_few_bytes_each_and_their_listing_shows_progress_and_can_be_interrupted():
    for number in range(2000):
        put(f"files/{number:08}.jpg", FILE)
    Path("root").mkdir()
    for number in range(500):
        Path(f"root/class-{number}").symlink_to("../files")
    source = """
        import psutil
        ringfeed.ImageFolder
        # Lines are due by the clock, so the first look at it is made late.
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(1.1))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        before = psutil.Process().memory_info().rss
        dataset = ringfeed.ImageFolder("root")
        print(len(dataset), (psutil.Process().memory_info().rss - before) // len(dataset))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            dataset = None
            dataset = ringfeed.ImageFolder("root")
        except KeyboardInterrupt:
            print(dataset)
    """
    done = run(script(source))
    count, each, interrupted = done.stdout.split()
    assert (count, interrupted) == ("1000000", "None") and int(each) < 60 and "samples so far" in done.stderr
