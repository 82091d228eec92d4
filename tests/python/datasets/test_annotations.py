"""Annotations as detection and segmentation data sets store them: in lists, structs and JSON."""

import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import ringfeed
from helpers.loaders import whole
from helpers.pictures import encoded, photograph, write_shard
from ringfeed import transforms as ours

PHOTO = photograph(0, 54, 40)
FILE = encoded(PHOTO, "PNG")
MASKS = [Image.fromarray(plane) for plane in np.random.default_rng(0).choice(np.uint8([0, 9]), (2, 40, 54))]
BOXES = [[1.0, 2, 10, 12], [20.0, 15, 10, 10]]
POLYGONS = [[1.0, 2, 3, 4, 5, 6], [1.0, 2, 3, 4, 5, 6, 7, 8]]


def table(transform=None, options=None, **columns):
    rows = len(next(iter(columns.values())))
    pq.write_table(pa.table({"image": [FILE] * rows, **columns}), "a.parquet")
    return ringfeed.Parquet("a.parquet", transform, **options or {})


def test_lists_of_numbers_that_are_no_arrays_are_the_lists_that_pyarrow_gives():
    columns = {
        "outlines": [[], [POLYGONS[:1]], [POLYGONS, POLYGONS[1:]]],
        "word_ids": [[None, 0, 1, None], [None, 0], [0, 1]],
    }
    dataset = table(**columns)
    batch = whole(dataset)
    for name, values in columns.items():
        assert batch[name] == [dataset[row][name] for row in range(3)] == values


def test_an_odd_row_among_arrays_of_one_shape_is_a_bad_sample():
    dataset = table(grid=[[[1, 2], [3, 4]], [[1, 2], [3]], [[5, 6], [7, 8]]])
    assert dataset[2]["grid"].tolist() == [[5, 6], [7, 8]]
    with pytest.raises(OSError, match=r"row 1 .* `grid` is a list of lists of different lengths"):
        dataset[1]


def test_an_empty_list_is_padded_with_items_of_the_others_shape():
    batch = whole(table(None, {"list_length": {"boxes": 3}}, boxes=[[], BOXES]))
    assert batch["boxes"].tolist() == [[[0] * 4] * 3, [*BOXES, [0] * 4]]


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("module", [ours, v2])
@pytest.mark.parametrize("name", ["segmentations", "parts"])
def test_the_masks_in_a_list_keep_their_values_and_follow_the_image(name, module, layout):
    features = datasets.Features({"image": datasets.Image(), name: [datasets.Image()]})
    rows = {"image": [PHOTO, PHOTO], name: [MASKS, []]}
    datasets.Dataset.from_dict(rows, features).to_parquet("a.parquet")
    steps = [ours.Resize((20, 30)), module.RandomHorizontalFlip(1), ours.Normalize(0.5, 0.5)]
    found, none = whole(ringfeed.Parquet("a.parquet", steps, layout=layout))[name]
    assert none == []
    for mask, stored in zip(found, MASKS, strict=True):
        expected = np.asarray(stored.resize((30, 20), Image.NEAREST))[:, ::-1]
        assert np.array_equal(mask, expected[None] if layout == "CHW" else expected[..., None])


def test_the_role_of_a_list_says_what_its_images_are():
    datasets.Dataset.from_dict({"frames": [MASKS]}).to_parquet("a.parquet")

    def first(role):
        return ringfeed.Parquet("a.parquet", ours.Resize(20), roles={"frames": role})[0]["frames"][0]

    assert first("image").shape == (3, 20, 27) and first("mask").shape == (1, 20, 27)
    assert first("plain") == pq.read_table("a.parquet")["frames"][0][0]["bytes"].as_py()


@pytest.mark.parametrize(
    ("objects", "role", "message"),
    [
        ([{"name": "cat", "bbox": BOXES[0]}], None, "`objects` looks like boxes"),
        ([{"name": "cat", "bbox": BOXES[0], "segmentation": POLYGONS}], "boxes:xywh", "looks like points"),
        ({"segmentation": [POLYGONS]}, None, "`objects.segmentation` looks like points"),
        ([{"name": "cat", "rect": BOXES[0]}], "boxes:xywh", "no field of it is named for boxes"),
    ],
)
def test_no_part_of_a_struct_stays_behind_when_its_image_moves(objects, role, message):
    with pytest.raises((ValueError, OSError), match=message):
        table(ours.Resize(8), role and {"roles": {"objects": role}}, objects=[objects])[0]


def test_boxes_in_a_json_member_are_noticed():
    def shard(meta, **options):
        members = [("a.png", FILE), ("a.json", json.dumps(meta).encode())]
        return ringfeed.TarShards(write_shard("0.tar", members), ours.Resize(8), **options)

    boxes, others = {"objects": [{"bbox": BOXES[0]}]}, {"width": 54, "caption": "a box", "boxes": []}
    with pytest.raises(ValueError, match="`json` looks like boxes"):
        shard(boxes)
    assert json.loads(shard(boxes, roles={"json": "plain"})[0]["json"]) == boxes
    assert json.loads(shard(others)[0]["json"]) == others


def test_a_detection_pipeline_gives_torchvisions_boxes_and_labels():
    steps = [
        v2.ToImage(),
        v2.ConvertBoundingBoxFormat("XYXY"),
        v2.RandomHorizontalFlip(1),
        v2.CenterCrop(16),
        v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["objects.category"]),
        v2.ToDtype(torch.float32, scale=True),
    ]
    objects = {"bbox": BOXES, "category": [4, 5]}
    found = table(steps, {"roles": {"objects.bbox": "boxes:xywh"}}, objects=[objects])[0]
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYWH", canvas_size=(40, 54), dtype=torch.float64)
    given = {"image": PHOTO, "objects.bbox": boxes, "objects.category": torch.tensor([4, 5])}
    torch.testing.assert_close(found, v2.Compose(steps)(given))
    assert found["objects.category"].tolist() == [5]


def test_only_whole_words_name_a_corner():
    assert table(ours.Resize(8), density_max=[3])[0]["density_max"] == 3
    with pytest.raises(ValueError, match="`face_y_max` looks like boxes"):
        table(ours.Resize(8), face_y_max=[3])


def test_a_change_of_type_moves_no_pixels():
    assert table(v2.ToDtype(torch.float32, scale=True), boxes=[BOXES])[0]["boxes"].tolist() == BOXES
