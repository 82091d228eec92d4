"""The shuffle of Parquet tables that are too large to hold."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.processes import run, script

ROWS = 40_000
TEXTS = [f"{label:4}" * 2048 for label in range(100)]


def sorted_table(row_group_size, **options):
    """It has 100 classes in their order. Its texts come to 328 MB, yet are quick to write and to decode."""
    labels = np.arange(ROWS) * 100 // ROWS
    columns = {"text": pa.DictionaryArray.from_arrays(labels, TEXTS), "label": labels, "row": range(ROWS)}
    columns["parts"] = [[str(row)] * (row % 3) for row in range(ROWS)]
    pq.write_table(pa.table(columns), "a.parquet", row_group_size, max_rows_per_page=1500, **options)
    return "a.parquet"


def order(dataset, is_local, positions=range(ROWS)):
    return dataset._native.order(7, 1, is_local, positions).tolist()


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("row_group_size", [400, ROWS])
def test_every_batch_of_a_sorted_table_is_mixed(row_group_size):
    dataset = ringfeed.Parquet(sorted_table(row_group_size))
    rows = list(dataset.sampler(0))
    assert sorted(rows) == list(range(ROWS))
    # A batch of 256 from a perfect shuffle has 92 classes on average.
    assert min(len({row // 400 for row in rows[at : at + 256]}) for at in range(0, ROWS - 256, 256)) >= 80
    for row in rows[::50]:
        expected = {"text": TEXTS[row // 400], "label": row // 400, "row": row}
        assert dataset[row] == expected | {"parts": [str(row)] * (row % 3)}


@pytest.mark.parametrize(
    ("row_group_size", "spread", "local"),
    [
        (400, [2173, 30433, 13123, 36253, 18102, 35388], [38317, 11131, 11187, 23581, 34638, 31724]),
        (ROWS, [2173, 30435, 31743, 21820, 16219, 33166], [16717, 19531, 19587, 20381, 5038, 38124]),
    ],
)
def test_both_orders_stay_as_stored_states_expect_them(row_group_size, spread, local):
    dataset, positions = ringfeed.Parquet(sorted_table(row_group_size)), range(0, ROWS, 7001)
    assert [order(dataset, False, positions), order(dataset, True, positions)] == [spread, local]


@pytest.mark.parametrize("how", ["spread", "local", "in order"])
def test_an_epoch_reads_the_file_only_a_few_times(how):
    dataset = ringfeed.Parquet(sorted_table(4000, compression="none"), columns=["text", "row"])
    rows = range(ROWS) if how == "in order" else order(dataset, how == "local")
    before = bytes_read()
    assert [dataset[row]["row"] for row in rows[::10]] == list(rows[::10])
    # The file is mostly dictionaries, and each stripe reads that of its row group.
    assert bytes_read() - before < 10 * Path("a.parquet").stat().st_size


def test_a_subclass_that_holds_rows_back_is_never_given_them():
    class Training(ringfeed.Parquet):
        def __len__(self):
            return ROWS // 2

    dataset = Training(sorted_table(4000), columns=["text", "row"])
    assert sorted(ringfeed.DataLoader(dataset, shuffle=True).sampler) == list(range(ROWS // 2))
    with pytest.raises(ValueError, match="has another length"):
        dataset.sampler()


def test_ringfeeds_distributed_sampler_and_a_mix_keep_to_the_windows():
    dataset = ringfeed.Parquet(sorted_table(4000, compression="none"), columns=["text", "row"])
    assert list(ringfeed.DistributedSampler(dataset, seed=7)) == list(dataset.sampler(7))
    mix = ringfeed.Mix([dataset, [{"row": -1}]], [4, 1])
    (sampler := ringfeed.DistributedSampler(mix, 40, 3)).set_epoch(1)
    before = bytes_read()
    rows = [row for index in sampler if (row := mix[index]["row"]) >= 0]
    assert len(set(rows)) == len(rows) > 900 and len({row // 400 for row in rows[:256]}) >= 80
    assert bytes_read() - before < 10 * Path("a.parquet").stat().st_size


def test_only_columns_that_could_be_read_in_format_version_1_count_for_its_order():
    words = pa.ListArray.from_arrays(range(ROWS + 1), pa.DictionaryArray.from_arrays([0] * ROWS, TEXTS))
    pq.write_table(pa.table({"words": words, "row": range(ROWS)}), "a.parquet")
    large, small = ringfeed.Parquet("a.parquet"), ringfeed.Parquet("a.parquet", columns=["row"])
    assert large._native.has_blocks(False) and not small._native.has_blocks(False)
    assert order(large, True) == order(small, True) == order(small, False) != order(large, False)


def test_a_loader_shuffles_and_resumes_within_the_memory_of_one_window():
    labels, rows = np.arange(ROWS) * 100 // ROWS, np.arange(ROWS)
    columns = {"text": pa.DictionaryArray.from_arrays(labels, TEXTS)}
    columns["ids"] = pa.FixedSizeListArray.from_arrays(rows.repeat(4), 4)
    pq.write_table(pa.table(columns), "a.parquet")
    source = """
        import psutil
        def loader():
            torch.manual_seed(0)
            return ringfeed.DataLoader(ringfeed.Parquet("a.parquet"), 400, shuffle=True)

        first, seen, peak, before = loader(), [], 0, psutil.Process().memory_info().rss
        for batch in first:
            assert (batch["ids"] == batch["ids"][:, :1]).all()
            seen.append(batch["ids"][:, 0].tolist())
            assert [int(text[:4]) for text in batch["text"]] == [row // 400 for row in seen[-1]]
            peak = max(peak, psutil.Process().memory_info().rss - before)
            state = first.state_dict() if len(seen) == 98 else locals().get("state")
        (second := loader()).load_state_dict(state)
        assert [batch["ids"][:, 0].tolist() for batch in second] == seen[98:]
        assert sorted(sum(seen, [])) == list(range(40_000)) and len({row // 400 for row in seen[0]}) >= 90
        assert peak < 200e6, peak
    """
    assert "slow" not in run(script(source)).stderr
