"""Stores that fail, refuse, redirect or change."""

import _thread
import datetime
import ipaddress
import pickle
import random
import socket
import ssl
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from helpers.loaders import Made
from helpers.stores import Store, assert_batches, cached_bytes, write_shards
from helpers.waiting import eventually

SHARDS = "/part-{00..03}.tar"


def emptied():
    for block in Path(".cache").glob("*/*/*.block"):
        block.unlink()


def opened(store, scheme="http", **settings):
    """Four shards, of which the cache has the index and nothing else."""
    shards = ringfeed.TarShards(store.root_of(scheme) + SHARDS, storage=store.storage(**settings))
    emptied()
    return shards


@pytest.mark.parametrize("scheme", ["http", "s3", "hf"])
def test_refusals_and_cut_bodies_change_no_batch_and_the_cache_keeps_its_limit(store, scheme):
    contents, draw, sizes = write_shards(shards=8), random.Random(0), []
    limit = sum(map(len, contents)) // 3

    def fault(_):
        sizes.append(cached_bytes())
        return draw.choices([503, 429, "cut", None], [5, 5, 10, 80])[0]

    store.fault = fault
    shards = ringfeed.TarShards(
        store.root_of(scheme) + "/part-{00..07}.tar", storage=store.storage(cache_bytes=limit)
    )
    with pytest.warns(RuntimeWarning, match=r"the data takes 1\.\d MB and the cache holds 426.*ShardSampler"):
        assert_batches(ringfeed.DataLoader(shards, 4, shuffle=True, num_workers=2, max_skipped=0), contents)
    store.fault = lambda _: None
    # A listing that is made while files come and go may see a few too many.
    assert limit / 2 < sorted(sizes)[-len(sizes) // 20] <= limit and cached_bytes() <= limit


def test_a_silent_server_is_asked_again(store):
    contents, faults = write_shards(), iter(["silence", None, "silence"])
    store.fault = lambda _: next(faults, None)
    assert_batches(ringfeed.DataLoader(opened(store, timeout=0.2), 8), contents)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_outage_is_reported_then_raised_once_and_skips_nothing(store, workers, capfd):
    contents, delivered = write_shards(), []
    options = {"num_workers": workers, "timeout": 0.8} if workers else {}
    loader = ringfeed.DataLoader(opened(store, retry_for=1.5), 4, on_error="skip", **options)
    store.fault = lambda request: 503 if request.path != "part-00.tar" else None
    batches = iter(loader)
    with pytest.raises(TimeoutError, match=r"00008 in http://.*part-01.tar.*could not be fetched.*503"):
        for batch in batches:
            delivered.append(batch)
    assert len(delivered) == 2 and "stalled on http://" in capfd.readouterr().err
    resumed = ringfeed.DataLoader(loader.dataset, 4, on_error="skip", **options)
    resumed.load_state_dict(loader.state_dict())
    store.fault = lambda _: None
    assert_batches([*delivered, *(next(batches) for _ in range(6))], contents)
    assert_batches([*delivered, *resumed], contents)


@pytest.mark.parametrize("step", ["opening", "sample", "batch"])
def test_other_threads_run_during_an_outage_and_ctrl_c_ends_it(store, step):
    contents, shards = write_shards(), opened(store)
    store.fault, store.requests = lambda _: "silence", []
    threading.Thread(target=lambda: eventually(lambda: store.requests) and _thread.interrupt_main()).start()
    batches = iter(ringfeed.DataLoader(shards, 8))
    with pytest.raises(KeyboardInterrupt):
        {"opening": lambda: opened(store), "sample": lambda: shards[9], "batch": lambda: next(batches)}[
            step
        ]()
    store.fault = lambda _: None
    store.closing.set()
    assert_batches(batches, contents)


@pytest.mark.parametrize("scheme", ["http", "s3", "az", "hf"])
@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (404, FileNotFoundError)])
def test_a_refusal_at_the_start_names_the_file_and_is_not_retried(store, scheme, status, error):
    write_shards()
    store.fault = lambda request: status if "part-02" in request.path else None
    with pytest.raises(error, match=f"{store.root_of(scheme)}/part-02.tar: "):
        opened(store, scheme)
    assert sum("part-02" in request.path for request in store.requests) <= 3


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("change", ["rewritten", "cut", "removed", "forbidden"])
def test_a_file_that_changes_during_a_run_is_an_error_that_skips_nothing(store, scheme, change):
    write_shards()
    shards, file = opened(store, scheme, cache_bytes=4 << 20), Path("data/part-00.tar")
    if change == "forbidden":
        store.fault = lambda _: 403
    elif change == "removed":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[::-1] if change == "rewritten" else b"x")
    words = {"removed": "has been removed", "forbidden": "403"}.get(change, "has changed")
    with pytest.raises(OSError, match=f"part-00.tar.*{words}"):
        list(ringfeed.DataLoader(shards, 4, sampler=range(4, 32), on_error="skip", num_workers=1))


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_file_that_changed_between_runs_is_never_served_from_the_cache(store, has_tags):
    Path("data").mkdir()
    store.has_tags = has_tags
    for first in (0, 1):
        np.save("data/tokens.npy", np.arange(first, first + 4))
        assert ringfeed.TokenFile(f"{store.url}/tokens.npy", 4)[0][0] == first


def test_a_server_that_ignores_ranges_gives_the_right_bytes_or_a_clear_error(store):
    Path("data").mkdir()
    np.save("data/tokens.npy", tokens := np.arange(100_000))
    store.has_ranges, url = False, f"{store.url}/tokens.npy"
    windows = ringfeed.TokenFile(url, 1000, storage=ringfeed.Storage(cache_bytes=4 << 20))
    batches = ringfeed.DataLoader(windows, 10, sampler=range(99, -1, -1), num_workers=2)
    assert np.array_equal(np.concatenate(list(batches))[::-1].ravel(), tokens)
    with pytest.raises(OSError, match=r"ignores requests for a range of bytes.*cache_bytes"):
        ringfeed.TokenFile(url, 1000, storage=ringfeed.Storage("small", 200_000))
    with pytest.raises(OSError, match="non-partial response"):
        ringfeed.TokenFile("s3://bucket/tokens.npy", 1000, storage=store.storage())


def test_what_cannot_be_read_is_refused_with_the_remedy(store):
    write_shards()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="Connection refused"):
            url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.tar"
            ringfeed.TarShards(url, storage=ringfeed.Storage(retry_for=0.1))
    for url, remedy in [
        (f"{store.url}/*.tar", "cannot list files; name them, or use braces"),
        ("ftp://host/a.tar", "start with s3://"),
        ("s3://key:hu/sh@bucket/a.tar", "^s3://bucket/a.tar: a password"),
        ("hf://datasets/name", "hf://datasets/OWNER/NAME"),
        ("s3://key:hush@bucket/a.tar", "^s3://bucket/a.tar: give credentials to `Storage`"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            ringfeed.TarShards(url, storage=store.storage())
    with pytest.raises(ValueError, match="no option `aws_regoin`"):
        ringfeed.TarShards("s3://bucket", storage=store.storage(options={"aws_regoin": "x"}))


def test_a_bucket_in_another_region_is_found_there(store):
    contents = write_shards()
    store.refusal_headers = {"x-amz-bucket-region": "eu-north-1"}
    store.fault = lambda request: None if "/eu-north-1/" in request.headers["Authorization"] else 301
    assert_batches(ringfeed.DataLoader(opened(store, "s3"), 8, num_workers=1), contents)


def test_expired_credentials_are_read_again(store):
    contents, valid = write_shards(), ["old"]
    store.fault = lambda request: (
        None if f"Credential={valid[0]}/" in request.headers["Authorization"] else 400
    )

    def save_keys():
        Path(".aws").mkdir(exist_ok=True)
        Path(".aws/credentials").write_text(
            f"[default]\naws_access_key_id={valid[0]}\naws_secret_access_key=s"
        )

    save_keys()
    shards = ringfeed.TarShards(f"s3://bucket{SHARDS}", storage=ringfeed.Storage(endpoint=store.url))
    emptied()
    valid[0] = "new"
    with pytest.raises(OSError, match="400"):
        shards[9]
    save_keys()
    assert_batches(ringfeed.DataLoader(shards, 8), contents)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "hf"])
def test_anonymous_access_sends_no_credentials(store, scheme):
    write_shards()
    assert len(opened(store, scheme, anonymous=True)) == 32
    assert not any(
        "Authorization" in one.headers or "hush-session" in str(one.headers) for one in store.requests
    )


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az", "hf"])
def test_no_secret_follows_a_redirect_to_another_host(store, scheme):
    contents = write_shards()
    store.token = "hush-hub"
    root = store.url.replace("://", "://me:hush-password@") if scheme == "http" else store.root_of(scheme)
    url = root + SHARDS + ("?token=hush-query" if scheme == "http" else "")
    with Store() as other:
        store.redirect_to, storage = other.url, store.storage(headers={"X-Key": "hush-header"})
        if scheme in ("http", "hf"):
            assert_batches(ringfeed.DataLoader(ringfeed.TarShards(url, storage=storage), 8), contents)
            assert other.requests
        else:
            with pytest.raises(OSError, match="302"):
                ringfeed.TarShards(url, storage=storage)
    assert all("Authorization" in request.headers for request in store.requests)
    assert all(("X-Key" in request.headers) == (scheme == "http") for request in store.requests)
    assert not any("hush" in str(one.headers) or "Authorization" in one.headers for one in other.requests)


@pytest.mark.parametrize("scheme", ["http", "s3", "az"])
@pytest.mark.parametrize("status", [403, 503])
def test_no_secret_is_in_an_error_a_message_a_state_or_the_cache(store, scheme, status, capfd):
    write_shards()
    options = {"azure_storage_account_name": "tester", "azure_storage_sas_key": "sv=1&sig=hush-signature"}
    storage = store.storage(retry_for=0.1, options=options)
    url = store.root_of(scheme) + SHARDS + ("?X-Amz-Signature=hush-signature" if scheme == "http" else "")
    loader = ringfeed.DataLoader(shards := ringfeed.TarShards(url, storage=storage), 4)
    next(batches := iter(loader))
    seen = [repr(shards), repr(storage), shards.describe(0), str(pickle.dumps(loader.state_dict()))]
    seen += [f"{file} {file.read_bytes()}" for file in Path(".cache").rglob("*.*")]
    emptied()
    store.fault = lambda _: status
    for step in (lambda: ringfeed.TarShards(url, storage=storage), lambda: list(batches)):
        with pytest.raises(OSError, match=str(status)) as raised:
            step()
        seen += traceback.format_exception_only(raised.value)
    assert "hush-" not in "".join([*seen, *capfd.readouterr()])
    assert "hush-" in f"{store.requests[0].query}{store.requests[0].headers}"


def test_a_new_signature_finds_what_is_cached_and_another_query_does_not(store):
    write_shards()
    signed = "id=1&X-Amz-Credential=a&X-Amz-Signature="
    queries = {f"{signed}1": True, f"{signed}2": False, "id=2": True, "id=2&st=1": True, "id=2&st=2": True}
    for query, is_fetched in queries.items():
        store.bodies.clear()
        ringfeed.TarShards(f"{store.url}/part-00.tar?{query}")
        assert bool(store.bodies) == is_fetched


def test_https_trusts_only_the_systems_certificates_and_never_goes_back_to_http(store, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    from helpers.processes import forked

    write_shards()
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.datetime.now(),
    )
    days = [now + datetime.timedelta(days) for days in (-2, 2)]
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *days).add_extension(
        address, False
    )
    pem = serialization.Encoding.PEM
    Path("certificate.pem").write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    Path("key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("certificate.pem", "key.pem")

    def outcome():
        source = f"""
            try:
                print(len(ringfeed.TarShards("{secure.url}{SHARDS}", storage=ringfeed.Storage(retry_for=0))))
            except OSError as error:
                print(error)
        """
        with forked(source) as process:
            return process.stdout.read()

    with Store(tls=tls) as secure:
        assert "invalid peer certificate" in outcome()
        monkeypatch.setenv("SSL_CERT_FILE", "certificate.pem")
        assert outcome() == "32\n"
        secure.redirect_to = store.url
        assert "redirects from https" in outcome() and not store.requests


@pytest.mark.parametrize("scheme", ["http", "hf"])
def test_a_page_that_is_sent_in_place_of_the_file_is_not_taken_for_it(store, scheme):
    contents = write_shards()
    shards, faults = opened(store, scheme), iter(["page"] * 3)
    store.fault = lambda _: next(faults, None)
    assert_batches(ringfeed.DataLoader(shards, 8), contents)


def test_a_copy_refuses_another_version_of_a_remote_file(store):
    contents = write_shards()
    pickled, file = pickle.dumps(opened(store)), Path("data/part-01.tar")
    file.write_bytes(file.read_bytes().replace(contents[9], contents[0]))
    with pytest.raises(ValueError, match="has changed since the data set was made"):
        pickle.loads(pickled)


def test_credentials_that_cannot_be_had_skip_no_sample_and_ctrl_c_ends_the_wait_for_them(store):
    write_shards()
    config = Path(".aws/config")
    config.parent.mkdir()
    config.write_text("[profile work]\naws_access_key_id=tester\naws_secret_access_key=s")
    storage = ringfeed.Storage(endpoint=store.url, profile="work")
    shards = ringfeed.TarShards(f"s3://bucket{SHARDS}", storage=storage)
    emptied()
    config.write_text("")
    with pytest.raises(OSError, match="no profile `work`"):
        # Behind a class of the user's, only the worker fetches.
        list(ringfeed.DataLoader(Made(32, shards.__getitem__), 8, num_workers=1, on_error="skip"))
    assert len(opened(store, "s3", profile="work", anonymous=True)) == 32

    config.write_text("[profile work]\ncredential_process = sh -c 'touch asked; exec sleep 600'")
    threading.Thread(target=lambda: eventually(Path("asked").exists) and _thread.interrupt_main()).start()
    with pytest.raises(KeyboardInterrupt):
        ringfeed.TarShards(f"s3://bucket{SHARDS}", storage=storage)


def test_a_policy_may_refuse_to_say_what_is_not_there(store):
    Path("data/tokens").mkdir(parents=True)
    np.arange(8, dtype=np.uint16).tofile("data/tokens/0.bin")
    store.fault = lambda request: None if request.query or request.path.endswith(".bin") else 403
    for url in ("s3://bucket/tokens", "s3://bucket/tokens//0.bin"):
        assert ringfeed.TokenFile(url, 4, dtype="u2", storage=store.storage())[1].tolist() == [4, 5, 6, 7]


def test_a_shard_is_fetched_once_from_a_server_that_ignores_ranges(store):
    write_shards(shards=1, samples=30, size=50_000)
    store.has_ranges = False
    assert (
        len(ringfeed.TarShards(f"{store.url}/part-00.tar", storage=ringfeed.Storage(cache_bytes=4e6))) == 30
    )
    # The first answer is dropped as soon as it shows that.
    assert len(store.bodies) == 2
