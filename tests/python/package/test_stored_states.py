"""The states and the pickles that every released version saved."""

import itertools
import pickle

import pytest
import torch
from torch.utils.data import default_collate

from helpers.loaders import assert_same, through_a_file, whole
from helpers.paths import FIXTURES
from scripts.store_loader_states import LOADERS, listed


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("loader-v*.pt")), ids=lambda file: file.stem)
def test_a_stored_state_resumes_with_the_samples_that_were_left_and_can_be_saved_again(file):
    for name, stored in torch.load(file, weights_only=True).items():
        (loader := LOADERS[name]()).load_state_dict(stored["state"])
        rest = listed(itertools.islice(loader, 1))
        state = through_a_file(loader.state_dict())
        (loader := LOADERS[name]()).load_state_dict(state)
        rest += listed(loader)
        # Version 1 seeded the batches of a map-style data set in another way.
        fields = slice(1) if (name, stored["state"]["version"]) == ("map", 1) else slice(None)
        assert [batch[fields] for batch in rest] == [batch[fields] for batch in stored["rest"]], name


STORED = FIXTURES / "datasets-v1"


@pytest.mark.parametrize("name", torch.load(STORED / "pickles.pt", weights_only=True))
def test_a_pickled_data_set_gives_the_samples_that_it_gave_and_can_be_pickled_again(name, monkeypatch):
    monkeypatch.chdir(STORED)
    stored = torch.load("pickles.pt", weights_only=True)[name]
    first = pickle.loads(stored["pickle"])
    for dataset, sampler in (first, pickle.loads(pickle.dumps(first))):
        # The first release rounded differently when it normalised.
        assert_same([dataset[row] for row in range(len(dataset))], stored["samples"], atol=1e-6)
        assert_same(whole(dataset), default_collate(stored["samples"]), atol=1e-6)
        assert list(sampler) == stored["order"]
    assert b"ringfeed._" not in pickle.dumps(first)


def test_a_pickled_loader_and_what_it_holds_open_and_are_pickled_again_under_public_names():
    first = pickle.loads((FIXTURES / "objects-v1.pickle").read_bytes())
    again = pickle.dumps(first)
    assert b"ringfeed._" not in again
    for stored in (first, pickle.loads(again)):
        assert [batch.tolist() for batch in stored["loader"]] == [[0, 1], [2, 3], [4, 5]]
        assert [batch.tolist() for batch in stored["resumed"]] == [[2, 3], [4, 5]]
        assert stored["stats"].batches == 1
        assert list(stored["list"]) == ["a", "b"] and stored["died"].history == ["killed"]
        assert_same(stored["steps"](torch.zeros(3, 8, 8, dtype=torch.uint8)), torch.full((3, 4, 4), -2.0))
