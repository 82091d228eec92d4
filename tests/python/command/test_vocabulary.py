"""`train --vocabulary`, with which token files are read only as their windows are needed."""

import numpy as np

from helpers.command import predictions, refusal, ringfeed, train, weights

TOKENS = ["--window", 3, "--token-type", "u16", "--hidden", 8]


def test_a_given_vocabulary_trains_resumes_and_predicts_as_one_that_was_found():
    (np.arange(400, dtype=np.uint16) % 7).tofile("a.bin")
    train("a.bin", *TOKENS, "--epochs", 2, out="found")
    train("a.bin", *TOKENS, "--epochs", 1, "--vocabulary", 7)
    assert "vocabulary" in refusal("train", "--resume", "--out", "run", "--vocabulary", 8)
    train("--resume", "--epochs", 2)
    np.testing.assert_equal(weights("run"), weights("found"))
    assert predictions("run", "a.bin") == predictions("found", "a.bin")


def test_a_token_beyond_the_vocabulary_is_found_only_when_its_window_is_read():
    tokens = np.arange(400, dtype=np.uint16) % 7
    tokens[31] = 9
    tokens.tofile("a.bin")
    options = [*TOKENS, "--epochs", 1, "--vocabulary", 7, "--test-fraction", 0]
    error = ringfeed("train", "a.bin", *options, "--out", "failed", status=1).stderr
    assert "133 training samples" in error and "window 10" in error and "token 9 is not below 7" in error
    assert train("a.bin", *options, "--on-error", "skip")["epochs"] == 1
    assert "--window" in refusal("train", "a.bin", "--vocabulary", 7, "--out", "other")
