"""Safetensors files, against the library that writes them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ringfeed
from helpers.loaders import assert_same, whole
from helpers.pictures import put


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


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, "lacks the tensor `y`"),
        ({"y": torch.zeros(2).long()}, "`y` has another type"),
        ({"y": torch.zeros(2), "z": torch.zeros(5)}, "has a tensor `z`"),
    ],
)
def test_files_may_differ_only_in_tensors_that_are_left_out(other, message):
    save_file({"x": torch.tensor([0, 1]), "y": torch.zeros(2)}, "a.safetensors")
    save_file({"x": torch.tensor([2, 3]), **other}, "b.safetensors")
    assert [row["X"] for row in ringfeed.Safetensors(".", columns=["X"])] == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=f"b.safetensors: .*{message}"):
        ringfeed.Safetensors(".")


@pytest.mark.parametrize("odd", [torch.tensor(0.5), torch.zeros(2).to(torch.float8_e5m2)])
def test_a_tensor_that_is_not_read_is_an_error_unless_it_is_left_out(odd):
    save_file({"x": torch.tensor([4, 5]), "scale": odd}, "a.safetensors")
    assert list(ringfeed.Safetensors(".", columns=["x"])) == [{"x": 4}, {"x": 5}]
    with pytest.raises(ValueError, match="`scale` cannot be read"):
        ringfeed.Safetensors(".")
