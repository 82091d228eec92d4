//! A bucket of S3, Google Cloud Storage or Azure.
//!
//! `object_store` speaks the protocols and signs the requests. It sends them through [`Transport`], which turns each
//! refusal into a [`Failure`] before the library can put the URL or the answer's body into an error.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::future::Future;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, TryLockError, Weak};
use std::time::Duration;

use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path as ObjectPath;
use object_store::{ClientOptions, GetOptions, ObjectMeta, ObjectStore, RetryConfig};

use super::network::{Network, header, status_failure, transport_failure};
use super::{aws, invalid, other_clouds};
use crate::error::{ReadError, lock};
use crate::storage::Storage;
use crate::storage::per_process::PerProcess;
use crate::storage::remote::retry::Failure;
use crate::storage::remote::url::Scheme;
use crate::storage::remote::{Answer, Client, Depth, Listed, Url, Version};
use crate::storage::wait::sleep;

const REMEDY: &str = "check the credentials and what they allow, or for public data ask for anonymous access";
/// How long the machine's own role may take to give credentials. Outside the cloud, nothing answers.
const ROLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) trait CloudStore: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> CloudStore for T {}

/// What one cloud's module makes of the settings.
pub(super) struct Configured {
    pub store: Arc<dyn CloudStore>,
    /// The server, if it is not the cloud's own, or the account that the bucket belongs to.
    pub endpoint: String,
    /// Asks for the credentials of the machine's role, if those are to be used.
    pub ask_role: Option<futures_util::future::BoxFuture<'static, object_store::Result<()>>>,
}

/// The library makes no second attempt, since all stores share one way to retry.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Each bucket's store, by the bucket's address in memory.
type Stores = HashMap<usize, (Weak<Address>, Arc<dyn CloudStore>)>;
static STORES: PerProcess<Mutex<Stores>> = PerProcess::new();

struct Address {
    scheme: Scheme,
    bucket: String,
    settings: Arc<Storage>,
    /// The region that S3 has said the bucket is in.
    region: std::sync::OnceLock<String>,
    /// Whether credentials have been accepted, so that a refusal may mean that they have expired.
    has_worked: AtomicBool,
}

pub(super) struct Bucket {
    address: Arc<Address>,
    endpoint: String,
}

impl Address {
    fn configure(&self) -> Result<Configured, Failure> {
        match self.scheme {
            Scheme::S3 => aws::configure(&self.bucket, &self.settings, self.region.get().map(String::as_str)),
            Scheme::Gcs => other_clouds::configure_gcs(&self.bucket, &self.settings),
            _ => other_clouds::configure_azure(&self.bucket, &self.settings),
        }
    }
}

impl Bucket {
    pub fn connect(url: &Url<'_>, settings: &Arc<Storage>) -> Result<Self, Failure> {
        let (bucket, settings) = (url.authority().to_owned(), Arc::clone(settings));
        let address = Address {
            scheme: url.scheme,
            bucket,
            settings,
            region: Default::default(),
            has_worked: false.into(),
        };
        let Configured { store, endpoint, ask_role } = address.configure()?;
        if let Some(ask_role) = ask_role {
            let asked = Network::get()?.wait(ROLE_TIMEOUT, async { Ok(ask_role.await) });
            crate::storage::keep_waiting()?;
            match asked.map(|asked| asked.map_err(|cause| Refusal::behind(&cause).failure)) {
                Ok(Ok(())) => {}
                // The service is there, and is busy.
                Ok(Err(passing @ Failure::Passing(..))) => return Err(passing),
                Ok(Err(cause)) | Err(cause) => {
                    return Err(no_credentials(&format!("and the machine's role gave none ({cause})")));
                }
            }
        }
        let bucket = Self { address: Arc::new(address), endpoint };
        bucket.keep(&mut lock(STORES.get_or_default()), store);
        Ok(bucket)
    }

    fn keep(&self, stores: &mut Stores, store: Arc<dyn CloudStore>) -> Arc<dyn CloudStore> {
        stores.retain(|_, (address, _)| address.strong_count() > 0);
        stores.insert(Arc::as_ptr(&self.address).addr(), (Arc::downgrade(&self.address), Arc::clone(&store)));
        store
    }

    /// This process's store. It is made anew if it is still the one that is `spent`.
    fn store(&self, spent: Option<&Arc<dyn CloudStore>>) -> Result<Arc<dyn CloudStore>, Failure> {
        // Whoever holds the lock may be running a command for the credentials.
        let mut stores = loop {
            match STORES.get_or_default().try_lock() {
                Ok(stores) => break stores,
                Err(TryLockError::Poisoned(stores)) => break stores.into_inner(),
                Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(1))?,
            }
        };
        match stores.get(&Arc::as_ptr(&self.address).addr()) {
            Some((_, kept)) if spent.is_none_or(|spent| !Arc::ptr_eq(spent, kept)) => Ok(Arc::clone(kept)),
            _ => Ok(self.keep(&mut stores, self.address.configure()?.store)),
        }
    }

    /// Makes one request. It is repeated once with new credentials, or in another region, if the answer asks for that.
    fn call<T: Send, F>(&self, request: impl Fn(Arc<dyn CloudStore>) -> F) -> Result<T, Failure>
    where
        F: Future<Output = object_store::Result<T>> + Send,
    {
        let attempt = |store: &Arc<dyn CloudStore>| {
            let request = request(Arc::clone(store));
            let outcome = Network::get()?.wait(self.address.settings.timeout, async { Ok(request.await) })?;
            self.address.has_worked.fetch_or(outcome.is_ok(), Relaxed);
            Ok::<_, Failure>(outcome.map_err(|cause| Refusal::behind(&cause)))
        };
        let store = self.store(None)?;
        let refusal = match attempt(&store)? {
            Ok(done) => return Ok(done),
            Err(refusal) => refusal,
        };
        let is_refused = matches!(refusal.failure, Failure::Final(_));
        let is_elsewhere = is_refused && refusal.region.is_some();
        if let Some(region) = refusal.region.filter(|_| is_elsewhere) {
            self.address.region.get_or_init(|| region);
        }
        if is_elsewhere || (is_refused && self.address.has_worked.load(Relaxed)) {
            return attempt(&self.store(Some(&store))?)?.map_err(|refusal| refusal.failure);
        }
        Err(refusal.failure)
    }
}

/// The failure for settings that have no credentials, which is also `why`.
pub(super) fn no_credentials(why: &str) -> Failure {
    let remedy = "give some, or for public data ask for anonymous access";
    Failure::refusal(format!("no credentials were found, {why}; {remedy}"), libc::EACCES)
}

fn version_of(meta: &ObjectMeta) -> Version {
    Version::new(meta.size, meta.e_tag.as_deref())
}

impl Client for Bucket {
    fn endpoint(&self) -> &str {
        &self.endpoint
    }

    fn look_up(&self, key: &str) -> Result<Version, Failure> {
        let (path, options) = (&ObjectPath::parse(key).map_err(invalid)?, &GetOptions::new().with_head(true));
        let found = self.call(|store| async move { store.get_opts(path, options.clone()).await })?;
        Ok(version_of(&found.meta))
    }

    fn list(
        &self,
        folder: &str,
        depth: Depth,
        page: Option<&str>,
        found: &mut Vec<Listed>,
    ) -> Result<Option<String>, Failure> {
        let options = &PaginatedListOptions {
            delimiter: (depth == Depth::Top).then(|| "/".into()),
            page_token: page.map(String::from),
            ..PaginatedListOptions::default()
        };
        let prefix = Some(folder).filter(|folder| !folder.is_empty());
        let listed = self.call(|store| async move { store.list_paginated(prefix, options.clone()).await })?;
        let folders = listed.result.common_prefixes.iter().map(|path| (path, None));
        let files = listed.result.objects.iter().map(|meta| (&meta.location, Some(version_of(meta))));
        found.extend(folders.chain(files).map(|(path, version)| Listed { key: path.to_string(), version }));
        Ok(listed.page_token.filter(|token| !token.is_empty()))
    }

    fn get(&self, key: &str, bytes: Range<u64>) -> Result<Answer, Failure> {
        let (path, options) =
            (&ObjectPath::parse(key).map_err(invalid)?, &GetOptions::new().with_range(Some(bytes)));
        let got = self.call(|store| async move { store.get_opts(path, options.clone()).await })?;
        let Version { len, tag, .. } = version_of(&got.meta);
        let start = got.range.start;
        let body = Network::get()?.pieces(self.address.settings.timeout, got.into_stream());
        Ok(Answer { start, is_whole: false, len: Some(len), tag, body })
    }
}

/// A failed request, as it passes through the library.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{failure}")]
struct Refusal {
    failure: Failure,
    /// The region that S3 says the bucket is in.
    region: Option<String>,
}

impl Refusal {
    fn behind(error: &object_store::Error) -> Self {
        let causes = || std::iter::successors(Some(error as &dyn StdError), |&cause| cause.source());
        if let Some(refusal) = causes().find_map(|cause| cause.downcast_ref::<Self>()) {
            return refusal.clone();
        }
        if let object_store::Error::InvalidPath { source } = error {
            let remedy = "remove that file, or name the others with braces or in a list";
            let problem =
                format!("the folder cannot be listed ({}); {remedy}", source.to_string().escape_debug());
            return Self { failure: Failure::refusal(problem, libc::EPROTO), region: None };
        }
        let last = causes().last().map(ToString::to_string).unwrap_or_default();
        let failure = match causes().find_map(|cause| cause.downcast_ref()) {
            Some(transport) => transport_failure(transport),
            None => ReadError::Unavailable {
                problem: format!("the answer cannot be used ({last})"),
                errno: libc::EPROTO,
            }
            .into(),
        };
        Self { failure, region: None }
    }
}

/// Sends the library's requests over this process's connections.
#[derive(Clone, Debug)]
pub(super) struct Transport {
    pub bucket: String,
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let refuse = |failure, region| HttpError::new(HttpErrorKind::Unknown, Refusal { failure, region });
        let uri = request.uri();
        let is_for_bucket =
            uri.path().split('/').any(|name| name == self.bucket.replace('$', "%24") || name == self.bucket)
                || uri.host().is_some_and(|host| host.starts_with(&self.bucket));
        let sent = async { Network::get()?.send(request).await };
        let response = sent.await.map_err(|failure| refuse(failure, None))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let region = header(response.headers(), "x-amz-bucket-region").map(String::from);
        // The name becomes part of a host's.
        let is_name = |name: &String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let failure = match status_failure(response.status(), response.headers(), REMEDY) {
            // It is the credentials that are missing, and not a file that could be skipped.
            Failure::Missing if !is_for_bucket => {
                Failure::refusal("there are no credentials to be had", libc::EACCES)
            }
            failure => failure,
        };
        Err(refuse(failure, region.filter(is_name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_that_fails_on_a_key_names_it() {
        for (key, shown) in [("cats/a\tb.jpg", r"cats/a\tb.jpg"), ("cats//b.jpg", "cats//b.jpg")] {
            let message = Refusal::behind(&ObjectPath::parse(key).unwrap_err().into()).to_string();
            assert!(message.contains("cannot be listed") && message.contains(shown), "{message}");
        }
    }
}
