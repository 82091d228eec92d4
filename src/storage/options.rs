//! [`Storage`]: how remote files are reached, and where they are cached.

use std::path::PathBuf;
use std::time::Duration;

/// How files at `s3://`, `gs://`, `az://`, `http(s)://` and `hf://` are reached, and where they are cached.
///
/// The default takes credentials from the environment, as the stores' own tools do. URLs need the feature `remote`.
/// `docs/reference/storage.md` has the details.
///
/// ```no_run
/// use ringfeed::{Source, Storage};
///
/// let storage = Storage::new().anonymous(true).cache("/scratch/cache").cache_bytes(200_000_000_000);
/// let shards = Source::tar_shards(["s3://bucket/train-{000..511}.tar"]).storage(storage).open()?;
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Storage {
    pub(crate) cache: Option<PathBuf>,
    pub(super) cache_bytes: Option<u64>,
    pub(super) is_anonymous: bool,
    pub(super) endpoint: Option<String>,
    pub(super) region: Option<String>,
    pub(super) profile: Option<String>,
    pub(super) keys: Option<AccessKeys>,
    pub(super) hub_token: Option<String>,
    pub(super) hub_endpoint: Option<String>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) options: Vec<(String, String)>,
    pub(super) timeout: Duration,
    pub(super) retry_for: Duration,
}

/// The credentials of S3.
#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(test, derive(Debug))]
pub(super) struct AccessKeys {
    #[serde(rename = "AccessKeyId")]
    pub id: String,
    #[serde(rename = "SecretAccessKey")]
    pub secret: String,
    #[serde(rename = "SessionToken")]
    pub token: Option<String>,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            cache: None,
            cache_bytes: None,
            is_anonymous: false,
            endpoint: None,
            region: None,
            profile: None,
            keys: None,
            hub_token: None,
            hub_endpoint: None,
            headers: Vec::new(),
            options: Vec::new(),
            timeout: Duration::from_secs(30),
            retry_for: Duration::from_secs(600),
        }
    }
}

impl Storage {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The cache's folder. Default: `$RINGFEED_CACHE`, or else `~/.cache/ringfeed`.
    pub fn cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Some(folder.into());
        self
    }

    /// The cache's limit. Default: `$RINGFEED_CACHE_BYTES`, or else half of the free disk.
    pub fn cache_bytes(mut self, bytes: u64) -> Self {
        self.cache_bytes = Some(bytes);
        self
    }

    /// Sends no credentials and looks for none, for public data. Default: false.
    pub fn anonymous(mut self, is_anonymous: bool) -> Self {
        self.is_anonymous = is_anonymous;
        self
    }

    /// The address of a server that stands in for the cloud's own, such as `http://127.0.0.1:9000`.
    pub fn endpoint(mut self, url: impl Into<String>) -> Self {
        self.endpoint = Some(url.into());
        self
    }

    /// The region of an S3 bucket. Default: that of the environment or the profile, corrected by S3's answer.
    pub fn region(mut self, region: impl Into<String>) -> Self {
        self.region = Some(region.into());
        self
    }

    /// The profile in `~/.aws` that gives S3's credentials. Default: `$AWS_PROFILE`, or else `default`.
    pub fn profile(mut self, name: impl Into<String>) -> Self {
        self.profile = Some(name.into());
        self
    }

    /// The credentials for S3. Temporary ones have a session token.
    pub fn access_keys(mut self, id: &str, secret: &str, session_token: Option<&str>) -> Self {
        self.keys =
            Some(AccessKeys { id: id.into(), secret: secret.into(), token: session_token.map(Into::into) });
        self
    }

    /// The token for the Hugging Face Hub. Default: `$HF_TOKEN`, or else the one that `hf auth login` has saved.
    pub fn hub_token(mut self, token: impl Into<String>) -> Self {
        self.hub_token = Some(token.into());
        self
    }

    /// The address of a mirror of the Hub. Default: `$HF_ENDPOINT`, or else the Hub itself.
    pub fn hub_endpoint(mut self, url: impl Into<String>) -> Self {
        self.hub_endpoint = Some(url.into());
        self
    }

    /// Adds a header to the requests for `http(s)://` URLs. It is not passed on in a redirect to another host.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Passes a setting to the `object_store` crate, such as `azure_storage_account_key` or `aws_request_payer`.
    pub fn option(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.push((name.into(), value.into()));
        self
    }

    /// How long a server may be silent before the request is made again. Default: 30 s.
    pub fn timeout(mut self, time: Duration) -> Self {
        self.timeout = time;
        self
    }

    /// How long a read is tried without any progress before it fails. Default: 10 minutes.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.retry_for = time;
        self
    }
}

/// It leaves out all that may be a secret.
impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Storage")
            .field("cache", &self.cache)
            .field("cache_bytes", &self.cache_bytes)
            .field("anonymous", &self.is_anonymous)
            .finish_non_exhaustive()
    }
}
