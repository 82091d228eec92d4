//! Files on a web server.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use base64::Engine;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use object_store::client::{HttpRequest, HttpRequestBody, HttpResponse};
use percent_encoding::percent_decode_str;
use reqwest::Url as WebUrl;

use super::invalid;
use super::network::{Network, header, status_failure};
use crate::error::lock;
use crate::storage::Storage;
use crate::storage::per_process::PerProcess;
use crate::storage::remote::retry::Failure;
use crate::storage::remote::{Answer, Client, Depth, Listed, Url, Version};

const MOST_REDIRECTS: usize = 10;
/// How long, and for how many files, the target of a redirect is asked directly. The Hub limits how often it may be
/// asked for one.
const REDIRECT_LIFE: Duration = Duration::from_secs(300);
const REDIRECTS_KEPT: usize = 4096;

static REDIRECTS: PerProcess<Mutex<HashMap<WebUrl, (WebUrl, Instant)>>> = PerProcess::new();

pub(super) struct WebServer {
    /// The server's URL, with no slash at the end.
    pub base: String,
    /// The headers that no other server may get.
    secrets: HeaderMap,
    /// What to do if the server refuses a request.
    remedy: &'static str,
    timeout: Duration,
}

/// The last answer to a request.
pub(super) struct Reply {
    pub response: HttpResponse,
    /// The URL that gave it.
    pub url: WebUrl,
    /// The headers of the first answer, which may have been a redirect.
    pub first_headers: HeaderMap,
}

impl WebServer {
    pub fn new(
        base: &str,
        secrets: &[(String, String)],
        remedy: &'static str,
        settings: &Storage,
    ) -> Result<Self, Failure> {
        let mut url = WebUrl::parse(base)
            .map_err(|cause| invalid(format_args!("the address is not valid ({cause})")))?;
        let mut headers = HeaderMap::new();
        let login = url.password().or((!url.username().is_empty()).then_some("")).map(|password| {
            let login = Vec::from_iter(percent_decode_str(&format!("{}:{password}", url.username())));
            ("authorization".to_owned(), format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(login)))
        });
        for (name, value) in secrets.iter().chain(&login) {
            let refused = || invalid("a header or a token has a character that cannot be sent");
            let mut value = HeaderValue::from_str(value.trim()).map_err(|_| refused())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| refused())?, value);
        }
        let _ = (url.set_username(""), url.set_password(None));
        let base = url.as_str().trim_end_matches('/').to_owned();
        Ok(Self { base, secrets: headers, remedy, timeout: settings.timeout })
    }

    pub fn of_url(url: &Url<'_>, settings: &Storage) -> Result<Self, Failure> {
        let remedy = "check the URL's signature, which may have expired, or the `headers`";
        Self::new(url.root, &settings.headers, remedy, settings)
    }

    pub fn url(&self, key: &str) -> Result<WebUrl, Failure> {
        WebUrl::parse(&format!("{}/{key}", self.base)).map_err(invalid)
    }

    /// Makes a request and follows its redirects. Any status is an answer.
    fn follow(&self, method: &Method, mut url: WebUrl, range: Option<&Range<u64>>) -> Result<Reply, Failure> {
        let (network, own, mut first_headers) = (Network::get()?, self.url("")?.origin(), None);
        for _ in 0..=MOST_REDIRECTS {
            let mut request = HttpRequest::new(HttpRequestBody::empty());
            (*request.method_mut(), *request.uri_mut()) =
                (method.clone(), url.as_str().parse().map_err(invalid)?);
            let headers = request.headers_mut();
            if url.origin() == own {
                headers.extend(self.secrets.clone());
            }
            headers.insert("accept-encoding", HeaderValue::from_static("identity"));
            if let Some(Range { start, end }) = range {
                headers.insert("range", format!("bytes={start}-{}", end - 1).try_into().map_err(invalid)?);
            }
            let response = network.wait(self.timeout, network.send(request))?;
            let first = first_headers.get_or_insert_with(|| response.headers().clone());
            let Some(target) =
                header(response.headers(), "location").filter(|_| response.status().is_redirection())
            else {
                return Ok(Reply { url, first_headers: std::mem::take(first), response });
            };
            let target =
                url.join(target).map_err(|_| Failure::refusal("a redirect is not valid", libc::EPROTO))?;
            if url.scheme() == "https" && target.scheme() != "https" {
                return Err(Failure::refusal(
                    "the server redirects from https to an address without it",
                    libc::EPROTO,
                ));
            }
            url = target;
        }
        Err(Failure::refusal("the server redirects in a circle", libc::EPROTO))
    }

    /// Makes a request that has to succeed.
    pub fn request(
        &self,
        method: &Method,
        url: WebUrl,
        range: Option<&Range<u64>>,
    ) -> Result<Reply, Failure> {
        self.checked(self.follow(method, url, range)?)
    }

    fn checked(&self, reply: Reply) -> Result<Reply, Failure> {
        match reply.response.status() {
            status if status.is_success() => Ok(reply),
            status => Err(status_failure(status, reply.response.headers(), self.remedy)),
        }
    }

    /// The whole body of an answer.
    pub fn body(&self, response: HttpResponse) -> Result<Vec<u8>, Failure> {
        let (mut next, mut body) =
            (Network::get()?.pieces(self.timeout, response.into_body().bytes_stream()), Vec::new());
        while let Some(bytes) = next()? {
            body.extend(bytes);
        }
        Ok(body)
    }

    /// The version of the file at `url`, and the headers of the first answer.
    pub fn version(&self, url: WebUrl) -> Result<(Version, HeaderMap), Failure> {
        let mut reply = self.follow(&Method::HEAD, url.clone(), None)?;
        let (status, has_len) = (reply.response.status(), file_len(&reply.response).is_some());
        // A signature is for one method, and some servers know only one.
        if matches!(status.as_u16(), 400 | 401 | 403 | 405 | 501) || (status.is_success() && !has_len) {
            reply = self.follow(&Method::GET, url, Some(&(0..1)))?;
        }
        let is_empty = reply.response.status() == StatusCode::RANGE_NOT_SATISFIABLE;
        let Reply { response, first_headers, .. } = if is_empty { reply } else { self.checked(reply)? };
        let len = if is_empty { Some(0) } else { file_len(&response) };
        let len = len
            .ok_or_else(|| Failure::refusal("the server does not say how long the file is", libc::EPROTO))?;
        let (headers, mut version) = (response.headers(), Version::new(len, tag(response.headers())));
        // Many servers make the tag of the time, so a file that was written this second could change unseen.
        version.is_lasting &=
            header(headers, "date").is_none_or(|now| Some(now) != header(headers, "last-modified"));
        Ok((version, first_headers))
    }

    pub fn get_url(&self, url: WebUrl, bytes: &Range<u64>) -> Result<Answer, Failure> {
        let redirects = REDIRECTS.get_or_default();
        let known = lock(redirects).get(&url).filter(|(_, since)| since.elapsed() < REDIRECT_LIFE).cloned();
        let direct = known.and_then(|(target, _)| self.request(&Method::GET, target, Some(bytes)).ok());
        let response = if let Some(reply) = direct {
            reply.response
        } else {
            lock(redirects).remove(&url);
            let reply = self.request(&Method::GET, url.clone(), Some(bytes))?;
            if reply.url != url {
                let mut redirects = lock(redirects);
                if redirects.len() >= REDIRECTS_KEPT {
                    redirects.clear();
                }
                redirects.insert(url, (reply.url, Instant::now()));
            }
            reply.response
        };
        let is_whole = response.status() != StatusCode::PARTIAL_CONTENT;
        let start = if is_whole { Some(0) } else { content_range(&response).map(|(start, _)| start) };
        Ok(Answer {
            start: start.ok_or_else(|| {
                Failure::refusal("the server does not say which bytes it sends", libc::EPROTO)
            })?,
            is_whole,
            len: file_len(&response),
            tag: Version::new(0, tag(response.headers())).tag,
            body: Network::get()?.pieces(self.timeout, response.into_body().bytes_stream()),
        })
    }
}

fn tag(headers: &HeaderMap) -> Option<&str> {
    header(headers, "etag").or_else(|| header(headers, "last-modified"))
}

/// The start of a partial answer, and the file's length if it is stated.
fn content_range(response: &HttpResponse) -> Option<(u64, Option<u64>)> {
    let range = header(response.headers(), "content-range")?.trim().strip_prefix("bytes")?;
    let (bytes, len) = range.split_once('/')?;
    Some((bytes.split_once('-')?.0.trim().parse().ok()?, len.parse().ok()))
}

fn file_len(response: &HttpResponse) -> Option<u64> {
    match response.status() {
        StatusCode::PARTIAL_CONTENT => content_range(response)?.1,
        _ => header(response.headers(), "content-length")?.parse().ok(),
    }
}

impl Client for WebServer {
    fn endpoint(&self) -> &str {
        ""
    }

    fn look_up(&self, key: &str) -> Result<Version, Failure> {
        let url = self.url(key)?;
        // The file may lie elsewhere by now.
        let redirects = REDIRECTS.get_or_default();
        lock(redirects).remove(&url);
        Ok(self.version(url)?.0)
    }

    fn list(
        &self,
        _: &str,
        _: Depth,
        _: Option<&str>,
        _: &mut Vec<Listed>,
    ) -> Result<Option<String>, Failure> {
        Err(invalid("a web server cannot list files"))
    }

    fn get(&self, key: &str, bytes: Range<u64>) -> Result<Answer, Failure> {
        self.get_url(self.url(key)?, &bytes)
    }
}
