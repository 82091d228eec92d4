//! A repository on the Hugging Face Hub. It is read at the commit that it had when it was opened.

use std::ops::Range;
use std::path::PathBuf;

use http::Method;
use percent_encoding::percent_decode_str;
use reqwest::Url as WebUrl;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::invalid;
use super::network::header;
use super::web::WebServer;
use crate::storage::remote::retry::Failure;
use crate::storage::remote::{Answer, Client, Depth, Listed, Url, Version};
use crate::storage::{Storage, variable};

const REMEDY: &str =
    "check the repository's name; a private or gated one needs a token, from `hf auth login` or HF_TOKEN";

pub(super) struct Repository {
    server: WebServer,
    /// `datasets`, `spaces` or `models`.
    kind: String,
    /// The owner and the name.
    id: [String; 2],
    commit: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

/// A file or a folder in a listing.
#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: Option<String>,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

/// The token that `huggingface_hub` would use.
fn saved_token() -> Option<String> {
    let cache = || {
        variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))
    };
    let home = || variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache()?.join("huggingface")));
    let file = || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")));
    variable("HF_TOKEN").or_else(|| std::fs::read_to_string(file()?).ok())
}

impl Repository {
    pub fn connect(url: &Url<'_>, settings: &Storage) -> Result<Self, Failure> {
        let (name, revision) = url.authority().split_once('@').unwrap_or((url.authority(), "main"));
        let revision = match percent_decode_str(revision).decode_utf8_lossy() {
            revision if revision == "~parquet" => "refs/convert/parquet".into(),
            revision => revision,
        };
        let (kind, id) = match Vec::from_iter(name.split('/'))[..] {
            [kind, owner, name] => (kind, [owner, name]),
            [owner, name] => ("models", [owner, name]),
            _ => return Err(invalid("write it as hf://datasets/OWNER/NAME@REVISION/PATH")),
        };
        let token =
            if settings.is_anonymous { None } else { settings.hub_token.clone().or_else(saved_token) };
        let token = token.filter(|token| !token.trim().is_empty());
        let secrets =
            Vec::from_iter(token.map(|token| ("authorization".to_owned(), format!("Bearer {token}"))));
        let endpoint = settings.hub_endpoint.clone().or_else(|| variable("HF_ENDPOINT"));
        let server = WebServer::new(
            endpoint.as_deref().unwrap_or("https://huggingface.co"),
            &secrets,
            REMEDY,
            settings,
        )?;
        let mut repository =
            Self { server, kind: kind.to_owned(), id: id.map(String::from), commit: String::new() };
        let (found, _): (Revision, _) = repository.json(repository.api(["revision", &revision])?)?;
        repository.commit = found.sha;
        Ok(repository)
    }

    fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Result<WebUrl, Failure> {
        let mut url = self.server.url("")?;
        url.path_segments_mut()
            .map_err(|()| invalid("the Hub's address is not valid"))?
            .pop_if_empty()
            .extend(parts);
        Ok(url)
    }

    fn api<'a>(&'a self, parts: impl IntoIterator<Item = &'a str>) -> Result<WebUrl, Failure> {
        self.url(["api", &self.kind, &self.id[0], &self.id[1]].into_iter().chain(parts))
    }

    fn file_url(&self, key: &str) -> Result<WebUrl, Failure> {
        let kind = Some(self.kind.as_str()).filter(|&kind| kind != "models");
        self.url(
            kind.into_iter()
                .chain([&*self.id[0], &self.id[1], "resolve", &self.commit])
                .chain(key.split('/')),
        )
    }

    /// The answer to a call of the Hub's API, and the URL of its next page.
    fn json<T: DeserializeOwned>(&self, url: WebUrl) -> Result<(T, Option<String>), Failure> {
        let reply = self.server.request(&Method::GET, url, None)?;
        let links = header(reply.response.headers(), "link").unwrap_or_default();
        let mut links = links.split('<').filter_map(|link| link.split_once('>'));
        let next = links.find(|(_, about)| about.replace('"', "").contains("rel=next"));
        let next = next.map(|(next, _)| reply.url.join(next).map_err(invalid)).transpose()?;
        let parsed = serde_json::from_slice(&self.server.body(reply.response)?);
        let parsed =
            parsed.map_err(|_| Failure::refusal("the answer is not one that the Hub gives", libc::EPROTO))?;
        Ok((parsed, next.map(String::from)))
    }
}

impl Client for Repository {
    fn endpoint(&self) -> &str {
        &self.server.base
    }

    fn look_up(&self, key: &str) -> Result<Version, Failure> {
        let (version, first_headers) = self.server.version(self.file_url(key)?)?;
        // This is the hash of a large file, by which a listing names it too.
        Ok(header(&first_headers, "x-linked-etag")
            .map_or(version, |tag| Version::new(version.len, Some(tag))))
    }

    fn list(
        &self,
        folder: &str,
        depth: Depth,
        page: Option<&str>,
        found: &mut Vec<Listed>,
    ) -> Result<Option<String>, Failure> {
        let mut url = self.api(["tree", &self.commit].into_iter().chain(folder.split_terminator('/')))?;
        url.set_query(Some(if depth == Depth::All { "recursive=true" } else { "recursive=false" }));
        let (entries, next): (Vec<TreeEntry>, _) =
            self.json(page.map_or(Ok(url), WebUrl::parse).map_err(invalid)?)?;
        for TreeEntry { kind, path, size, oid, lfs } in entries {
            let version =
                (kind == "file").then(|| Version::new(size, lfs.map(|large| large.oid).or(oid).as_deref()));
            if version.is_some() || depth == Depth::Top {
                found.push(Listed { key: path, version });
            }
        }
        Ok(next)
    }

    fn get(&self, key: &str, bytes: Range<u64>) -> Result<Answer, Failure> {
        // A commit's files never change, and the servers that hold them have tags of their own.
        Ok(Answer { tag: None, ..self.server.get_url(self.file_url(key)?, &bytes)? })
    }
}
