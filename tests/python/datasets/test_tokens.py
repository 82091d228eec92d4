"""Token files, as NumPy, llm.c and Megatron write them."""

import bz2
import gzip
import lzma
import struct

import numpy as np
import pytest

import ringfeed
from helpers.loaders import assert_same, whole
from helpers.pictures import put

TOKENS = [31000, 791, 4062, 14198, 0, 13]
TEXT = "Über den Wolken, said the quick brown fox.\n".encode() * 4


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
            ringfeed.TokenFile(put("a.bin", content), 3, dtype="uint16")


def only_window(path, **options):
    (window,) = ringfeed.TokenFile(path, len(TOKENS), **options)
    return window.tolist()


def write_indexed(prefix, dtype, has_documents=True):
    """Two sequences, with the index that Megatron writes, or fairseq if it counts no documents."""
    size, code = np.dtype(dtype).itemsize, {"int32": 4, "int64": 5, "uint16": 8}[dtype]
    put(f"{prefix}.bin", np.array(TOKENS, dtype).tobytes())
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, 2) + struct.pack("<Q", 3) * has_documents
    index += struct.pack("<2i2q", 4, 2, 0, 4 * size) + struct.pack("<3q", 0, 1, 2) * has_documents
    return put(f"{prefix}.idx", index)


def test_a_file_that_does_not_state_its_type_needs_dtype():
    np.array(TOKENS, np.uint32).tofile("a.bin")
    assert only_window("a.bin", dtype="uint32") == TOKENS
    with pytest.raises(ValueError, match=r"a.bin: it does not state .*`dtype`"):
        only_window("a.bin")


@pytest.mark.parametrize("dtype", ["<i4", ">i4", ">u2"])
def test_the_type_that_a_file_states_holds_whatever_dtype_says(dtype):
    np.save("a.npy", np.array(TOKENS, dtype).reshape(2, 3))
    assert only_window("a.npy") == only_window("a.npy", dtype="uint8") == TOKENS


@pytest.mark.parametrize("has_documents", [True, False])
@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_megatrons_index_states_the_type(dtype, has_documents):
    write_indexed("data/web.v1_text_document", dtype, has_documents)
    np.save("data/web.v1_text_document_train_indexmap_9ns_shuffle_idx.npy", np.arange(9))
    for path in ("data", "data/*.bin", "data/web.v1_text_document", "data/web.v1_text_document.bin"):
        assert only_window(path) == only_window(path, dtype="uint16") == TOKENS


def test_an_index_that_does_not_fit_its_tokens_is_an_error():
    index = write_indexed("a", "int32").read_bytes()
    np.array(TOKENS, np.uint16).tofile("a.bin")
    cases = {index: "declares 24 bytes", index[:44]: "cut short", index[:17] + b"c" + index[18:]: "code 99"}
    for content, message in cases.items():
        put("a.idx", content)
        with pytest.raises(ValueError, match=f"a.bin: its index .*a.idx.*{message}"):
            only_window("a.bin", dtype="uint16")


def test_text_compressed_files_and_indices_are_refused():
    np.savez("a.npz", TOKENS), np.save("train-shuffle_index.npy", np.arange(9))
    cases = {
        put("text.bin", TEXT): "it is text",
        put("wide.txt", TEXT.decode().encode("utf-16")): "it is text",
        "a.npz": "compressed",
        write_indexed("a", "uint16"): r"an index.*\.bin",
        put("index.bin", write_indexed("a", "uint16").read_bytes()): "an index",
        "train-shuffle_index.npy": "an index",
    }
    for library in (gzip, bz2, lzma):
        cases[put(f"{library.__name__}.bin", library.compress(bytes(99)))] = "decompress it"
    for path, message in cases.items():
        with pytest.raises(ValueError, match=f"{path}: .*{message}"):
            ringfeed.TokenFile(path, 2, dtype="uint16")


def test_bytes_of_text_and_tokens_that_only_look_like_something_else_are_read():
    assert ringfeed.TokenFile(put("a.txt", TEXT), 9, dtype="uint8")[0].tolist() == list(TEXT[:9])
    for tokens in ([0x8B1F, *TOKENS[1:]], [12345] * 6):
        np.array(tokens, np.uint16).tofile("a.bin")
        assert only_window("a.bin", dtype="uint16") == tokens
