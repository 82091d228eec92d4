"""A web server on loopback for the files of a folder, which also stands in for three clouds and the Hub.

The clouds' bucket and the Hub's repository are the folder. It follows their documented routes, paging and
redirects, checks no signature, and misbehaves on request.
"""

import contextlib
import hashlib
import io
import json
import os
import random
import re
import subprocess
import sys
import tarfile
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import ringfeed

BUCKET, REPOSITORY = "bucket", "datasets/owner/name"
KEYS = {"access_key_id": "tester", "secret_access_key": "hush-key", "session_token": "hush-session"}
_PAGE = 3
_DATE = formatdate(1e9, usegmt=True)


def write_shards(folder="data", shards=4, samples=8, size=20_000, suffix=".tar"):
    """Each sample has its number as its label, and random bytes. Returns those by number."""
    draw, contents = random.Random(0), []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        with tarfile.open(
            f"{folder}/part-{shard:02}{suffix}", "w:gz" if suffix.endswith("gz") else "w"
        ) as tar:
            for number in range(shard * samples, (shard + 1) * samples):
                contents.append(draw.randbytes(size))
                for extension, content in (("bin", contents[-1]), ("cls", b"%d" % number)):
                    member = tarfile.TarInfo(f"{number:05}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return contents


def assert_batches(batches, contents):
    """Each sample comes once, with its own bytes."""
    pairs = [pair for batch in batches for pair in zip(batch["label"].tolist(), batch["bin"], strict=True)]
    assert sorted(pairs) == list(enumerate(contents))


def cached_bytes(folder=".cache"):
    total = 0
    for file in Path(folder).glob("*/data-1/*.*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def reply(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        store, url = self.server.store, urlsplit(self.path)
        path, query = unquote(url.path).removeprefix("/"), dict(parse_qsl(url.query))
        request = SimpleNamespace(method=self.command, path=path, query=query, headers=self.headers)
        store.requests.append(request)
        self.fault = store.fault(request)
        if isinstance(self.fault, int):
            # As S3 does, it quotes the request in a refusal.
            self.reply(self.fault, f"{self.path} {self.headers}".encode(), store.refusal_headers)
        elif self.fault == "page":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\n<html>\r\n0\r\n\r\n")
        elif self.fault == "silence":
            store.closing.wait()
            self.close_connection = True
        elif store.redirect_to and not path.startswith(("api/", REPOSITORY)):
            self.reply(302, headers={"Location": store.redirect_to + url.path})
        elif path.startswith(("api/", REPOSITORY)):
            self.hub(path, query)
        elif path.strip("/") == BUCKET:
            self.listing(query)
        else:
            self.file(path.removeprefix(f"{BUCKET}/"))

    do_HEAD = do_GET

    def file(self, key):
        store = self.server.store
        if not (store.root / key).is_file():
            return self.reply(404)
        content = (store.root / key).read_bytes()
        headers = {"ETag": f'"{store.tag(key)}"', "Last-Modified": _DATE} if store.has_tags else {}
        status, wanted = 200, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and store.has_ranges:
            start, end = int(wanted[1]), min(int(wanted[2]) + 1, len(content))
            if start >= end:
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            status, content = 206, content[start:end]
        sent = content[: len(content) // 2] if self.fault == "cut" else content
        if self.command == "GET":
            store.bodies.append(len(sent))
            self.close_connection = self.fault == "cut"
        self.reply(status, sent, headers, len(content))

    def listing(self, query):
        store, is_azure = self.server.store, "comp" in query
        start = int(query.get("marker" if is_azure else "continuation-token") or 0)
        page, following = store.page(query.get("prefix", ""), "delimiter" not in query, start)
        items = ""
        for key, size in page:
            name, tag = escape(key), size is not None and store.tag(key)
            if size is None:
                form = "<BlobPrefix><Name>{}/</Name></BlobPrefix>"
                items += (
                    form if is_azure else "<CommonPrefixes><Prefix>{}/</Prefix></CommonPrefixes>"
                ).format(name)
            elif is_azure:
                items += (
                    f"<Blob><Name>{name}</Name><Properties><Last-Modified>{_DATE}</Last-Modified><Etag>{tag}</Etag>"
                    f"<Content-Length>{size}</Content-Length><Content-Type>a/b</Content-Type></Properties></Blob>"
                )
            else:
                items += (
                    f'<Contents><Key>{name}</Key><Size>{size}</Size><ETag>"{tag}"</ETag>'
                    "<LastModified>2001-09-09T01:46:40Z</LastModified></Contents>"
                )
        if is_azure:
            text = f"<EnumerationResults><Blobs>{items}</Blobs><NextMarker>{following or ''}</NextMarker>"
            text += "</EnumerationResults>"
        else:
            token = f"<NextContinuationToken>{following}</NextContinuationToken>" if following else ""
            text = f"<ListBucketResult>{items}{token}</ListBucketResult>"
        self.reply(200, text.encode())

    def hub(self, path, query):
        store = self.server.store
        if store.token and self.headers.get("Authorization") != f"Bearer {store.token}":
            return self.reply(401)
        if (revision := path.removeprefix(f"api/{REPOSITORY}/revision/")) != path:
            known = revision in ("main", "refs/convert/parquet")
            return self.reply(200, json.dumps({"sha": "c0ffee"}).encode()) if known else self.reply(404)
        if (key := path.removeprefix(f"{REPOSITORY}/resolve/c0ffee/")) != path:
            if not (store.root / key).is_file():
                return self.reply(404)
            target = f"{store.redirect_to or store.url}/{quote(key)}?Signature=hush-signature"
            return self.reply(302, headers={"Location": target, "X-Linked-Etag": f'"large-{store.tag(key)}"'})
        folder = path.removeprefix(f"api/{REPOSITORY}/tree/c0ffee").strip("/")
        if not (store.root / folder).is_dir():
            return self.reply(404)
        recursive = query["recursive"] == "true"
        page, following = store.page(folder and folder + "/", recursive, int(query.get("cursor", 0)))
        entries = [
            {"type": "directory", "oid": "0", "size": 0, "path": key}
            if size is None
            else {
                "type": "file",
                "oid": "0",
                "size": size,
                "path": key,
                "lfs": {"oid": f"large-{store.tag(key)}"},
            }
            for key, size in page
        ]
        link = f'<{store.url}/{quote(path)}?recursive={query["recursive"]}&cursor={following}>; rel="next"'
        self.reply(200, json.dumps(entries).encode(), {"Link": link} if following else {})


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class Store:
    def __init__(self, root="data", tls=None):
        self.root, self.closing = Path(root).absolute(), threading.Event()
        self.requests, self.bodies = [], []
        self.fault = lambda request: None
        """Gives a status, "cut", "page", "silence" or None for each request."""
        self.has_ranges = self.has_tags = True
        self.refusal_headers, self.redirect_to, self.token = {}, None, None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.store = self
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def tag(self, key):
        return hashlib.md5((self.root / key).read_bytes()).hexdigest()

    def page(self, prefix, is_deep, start):
        """Some of the keys with their sizes, a folder's being None, and where the next page starts."""
        found = {}
        for file in self.root.rglob("*"):
            if file.is_file() and (key := str(file.relative_to(self.root))).startswith(prefix):
                name, slash, _ = key[len(prefix) :].partition("/")
                found |= {prefix + name: None} if slash and not is_deep else {key: file.stat().st_size}
        return sorted(found.items())[start : start + _PAGE], start + _PAGE if start + _PAGE < len(
            found
        ) else None

    def root_of(self, scheme):
        return {"http": self.url, "hf": f"hf://{REPOSITORY}"}.get(scheme, f"{scheme}://{BUCKET}")

    def storage(self, **settings):
        """It has credentials for every store, so that none asks for a machine's role."""
        options = {"azure_storage_account_name": "tester", "azure_storage_account_key": "aHVzaA=="}
        options["google_bearer_token"] = "hush-bearer"
        given = {
            "endpoint": self.url,
            "hub_endpoint": self.url,
            "options": options,
            "hub_token": "hush-hub",
            **KEYS,
        }
        return ringfeed.Storage(**given | settings)

    def variables(self):
        """What gives the command that server and its credentials."""
        keys = {f"AWS_{name.upper()}": value for name, value in KEYS.items()}
        return (
            os.environ
            | keys
            | {"AWS_ENDPOINT_URL": self.url, "HF_ENDPOINT": self.url, "HF_TOKEN": "hush-hub"}
        )


@contextlib.contextmanager
def moto():
    """The address of moto's S3, which runs in a process of its own."""
    source = """if True:
        import logging, sys
        from moto.server import ThreadedMotoServer
        logging.disable()
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        print(server.get_host_and_port()[1], flush=True)
        sys.stdin.read()
    """
    variables = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], env=variables, **pipes) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()
