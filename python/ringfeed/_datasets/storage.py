"""`Storage`: how remote files are reached, and where they are cached."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from .._common.public import public


@public
class Storage:
    """How a data set reaches files at s3://, gs://, az://, http(s):// and hf://, and where it caches them.

    Without one, credentials come from the environment, as for the stores' own tools.

    Args:
        cache: The cache's folder. The default is `$RINGFEED_CACHE`, or else `~/.cache/ringfeed`.
        cache_bytes: The cache's limit. The default is `$RINGFEED_CACHE_BYTES`, or else half of the free disk.
        anonymous: Whether to send no credentials and look for none, for public data.
        endpoint: The address of a server that stands in for the cloud's own.
        region: The region of an S3 bucket.
        profile: The profile in `~/.aws` that gives S3's credentials.
        access_key_id: The key for S3.
        secret_access_key: That key's secret.
        session_token: That key's token, if it is a temporary one.
        hub_token: The token for the Hugging Face Hub.
        hub_endpoint: The address of a mirror of the Hub.
        headers: Are sent with the requests for http(s) URLs, and to no other host.
        options: Settings of the `object_store` crate, such as `azure_storage_account_key`.
        timeout: The seconds that a server may be silent before the request is made again.
        retry_for: The seconds for which a read is tried without any progress before it raises `TimeoutError`.

    Example:
        >>> storage = ringfeed.Storage("cache", cache_bytes=200e9, anonymous=True)
        >>> storage.cache_bytes
        200000000000

        Give it to a data set, as in `ringfeed.TarShards("s3://bucket/{000..511}.tar", storage=storage)`.
    """

    def __init__(
        self,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: float | None = None,
        *,
        anonymous: bool = False,
        endpoint: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        access_key_id: str | None = None,
        secret_access_key: str | None = None,
        session_token: str | None = None,
        hub_token: str | None = None,
        hub_endpoint: str | None = None,
        headers: Mapping[str, str] | None = None,
        options: Mapping[str, str | bool] | None = None,
        timeout: float = 30,
        retry_for: float = 600,
    ) -> None:
        if cache_bytes is not None and not cache_bytes >= 0:
            raise ValueError(f"cache_bytes should not be negative, but got {cache_bytes}")
        if not (timeout > 0 and retry_for >= 0):
            raise ValueError(
                f"timeout should be positive and retry_for at least 0, not {timeout} and {retry_for}"
            )
        if (access_key_id is None) != (secret_access_key is None) or (session_token and not access_key_id):
            raise ValueError("access_key_id and secret_access_key go together, and session_token needs both")
        if endpoint is not None and urlsplit(endpoint).scheme not in ("http", "https"):
            raise ValueError("endpoint should start with http:// or https://")
        self.cache = None if cache is None else os.path.abspath(os.path.expanduser(cache))
        self.cache_bytes = None if cache_bytes is None else int(min(cache_bytes, 2**63))
        self.anonymous, self.endpoint, self.region, self.profile = bool(anonymous), endpoint, region, profile
        self.access_key_id, self.secret_access_key = access_key_id, secret_access_key
        self.session_token, self.hub_token, self.hub_endpoint = session_token, hub_token, hub_endpoint
        self.headers = dict(headers or {})
        self.options = {
            name: str(value).lower() if isinstance(value, bool) else value
            for name, value in (options or {}).items()
        }
        self.timeout, self.retry_for = timeout, retry_for

    def __repr__(self) -> str:
        """It leaves out all that may be a secret."""
        return f"<Storage cache={self.cache!r} cache_bytes={self.cache_bytes} anonymous={self.anonymous}>"


def checked(storage: Storage | None) -> Storage | None:
    if not isinstance(storage, Storage | None):
        raise TypeError(f"storage should be a ringfeed.Storage, not a {type(storage).__name__}")
    return storage
