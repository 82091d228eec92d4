//! The parts of a URL, and the form of it that may be shown.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::error::{Error, Result};

/// The names in a query that make up each known kind of signature. The first two tell the kind, and one that ends
/// with a hyphen stands for all that start with it.
const SIGNATURES: [&[&str]; 6] = [
    &["x-amz-signature", "x-amz-credential", "x-amz-"],
    &["x-goog-signature", "x-goog-credential", "x-goog-"],
    &["signature", "awsaccesskeyid", "expires", "x-amz-security-token"],
    &["signature", "googleaccessid", "expires"],
    &["signature", "key-pair-id", "expires", "policy"],
    &["sig", "sv", "se", "ske", "skoid", "sks", "skt", "sktid", "skv", "sp", "spr", "sr", "st"],
];

/// A kind of store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::storage) enum Scheme {
    S3,
    Gcs,
    Azure,
    Http,
    Hub,
}

impl Scheme {
    fn named(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "s3" | "s3a" => Self::S3,
            "gs" | "gcs" => Self::Gcs,
            "az" | "azure" => Self::Azure,
            "http" | "https" => Self::Http,
            "hf" => Self::Hub,
            _ => return None,
        })
    }

    /// A key as a file's path. A web server's key is as it is sent: escaped, and with the query.
    pub(super) fn shown_key(self, key: &str) -> Cow<'_, str> {
        match self {
            Self::Http => percent_decode_str(key.split(['?', '#']).next().unwrap_or(key)).decode_utf8_lossy(),
            _ => key.into(),
        }
    }

    /// The key of the file at the path `relative` from the folder of `key`. It keeps any query.
    pub(super) fn key_beside(self, key: &str, relative: &str) -> String {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'#').add(b'%').add(b'?').add(b'\\');
        let is_web = self == Self::Http;
        let (path, query) = key.split_at(key.find('?').filter(|_| is_web).unwrap_or(key.len()));
        let name = if is_web { utf8_percent_encode(relative, ESCAPED).into() } else { Cow::from(relative) };
        format!("{}{name}{query}", &path[..path.rfind('/').map_or(0, |slash| slash + 1)])
    }

    /// A key without the parts of its query that only sign it, so that a file is cached under each signature alike.
    pub(super) fn unsigned_key(self, key: &str) -> Cow<'_, str> {
        let Some((path, query)) = key.split_once('?').filter(|_| self == Self::Http) else {
            return key.into();
        };
        let name_of = |pair: &str| pair.split('=').next().unwrap_or_default().to_ascii_lowercase();
        let names = Vec::from_iter(query.split('&').map(name_of));
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        let used = Vec::from_iter(
            SIGNATURES.iter().filter(|parts| has(parts[0]) && has(parts[1])).copied().flatten(),
        );
        let signs = |name: &str| {
            used.iter().any(|&&part| name == part || (part.ends_with('-') && name.starts_with(part)))
        };
        format!("{path}?{}", Vec::from_iter(query.split('&').filter(|pair| !signs(&name_of(pair)))).join("&"))
            .into()
    }
}

/// A URL in its parts.
pub(in crate::storage) struct Url<'a> {
    pub scheme: Scheme,
    /// Up to the end of the bucket, the host or the repository. It may hold a password.
    pub root: &'a str,
    /// What follows the slash after that. As on a disk, several slashes are one, except on a web server.
    pub key: String,
}

impl<'a> Url<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let refuse = |problem: &str| Error::in_file(&without_secrets(Path::new(text)), problem);
        let known = "the URLs that can be read start with s3://, gs://, az://, http://, https:// or hf://";
        let (name, rest) = text.split_once("://").ok_or_else(|| refuse(known))?;
        let scheme = Scheme::named(name).ok_or_else(|| refuse(known))?;
        if loose_password_end(rest).is_some() {
            return Err(refuse(
                "a password in a URL must have its `/` and `?` escaped; or give it to `Storage`",
            ));
        }
        let root_len = match scheme {
            Scheme::Hub => {
                repository_len(rest).ok_or_else(|| refuse("write it as hf://datasets/OWNER/NAME/PATH"))?
            }
            _ => rest.find(['/', '?']).unwrap_or(rest.len()),
        };
        let (root, key) = text.split_at(text.len() - rest.len() + root_len);
        let has_password = scheme != Scheme::Hub && root.contains('@');
        if scheme != Scheme::Http && (has_password || query_start(key).is_some()) {
            return Err(refuse("give credentials to `Storage` or in the environment, and not in the URL"));
        }
        if root_len == 0 {
            return Err(refuse("it names no bucket or host"));
        }
        let key = if scheme == Scheme::Http {
            key.strip_prefix('/').unwrap_or(key).to_owned()
        } else {
            key.split_inclusive('/').filter(|&part| part != "/").collect()
        };
        Ok(Self { scheme, root, key })
    }

    /// The root without its scheme.
    pub fn authority(&self) -> &'a str {
        self.root.split_once("://").map_or(self.root, |(_, rest)| rest)
    }

    pub(super) fn shown_root(&self) -> String {
        without_secrets(Path::new(self.root)).to_string_lossy().into_owned()
    }
}

/// The length of `datasets/OWNER/NAME@REVISION` at the start of `path`. A model's has no first part.
fn repository_len(path: &str) -> Option<usize> {
    let parts = Vec::from_iter(path.split('/'));
    let mut count = if matches!(parts[0], "datasets" | "spaces" | "models") { 3 } else { 2 };
    if parts.get(count - 1)?.ends_with("@refs") {
        count += 2;
    }
    let parts = parts.get(..count).filter(|parts| parts.iter().all(|part| !part.is_empty()))?;
    Some(parts.iter().map(|part| part.len() + 1).sum::<usize>() - 1)
}

/// Where a password ends that has a slash or a question mark in it, and so looks like a host's port.
fn loose_password_end(rest: &str) -> Option<usize> {
    let authority = rest.split(['/', '?']).next().filter(|authority| !authority.contains(['@', '[']))?;
    let (_, port) = authority.split_once(':')?;
    rest.rfind('@').filter(|_| port.parse::<u16>().is_err())
}

/// Where the query of a store's URL starts. A question mark by itself is a wildcard.
fn query_start(text: &str) -> Option<usize> {
    text.find('?').filter(|&start| text[start..].split('/').next().is_some_and(|rest| rest.contains('=')))
}

/// Whether `path` is a URL, and not the name of something on this machine.
pub fn is_url(path: &Path) -> bool {
    let scheme = path.to_str().and_then(|text| text.split_once("://")).map(|(scheme, _)| scheme);
    scheme.is_some_and(|scheme| !scheme.contains('/'))
}

/// `path` as it may be shown or stored: a URL loses its query and its password.
pub fn without_secrets(path: &Path) -> PathBuf {
    let Some((name, rest)) = path.to_str().filter(|_| is_url(path)).and_then(|text| text.split_once("://"))
    else {
        return path.to_owned();
    };
    let rest = &rest[loose_password_end(rest).map_or(0, |at| at + 1)..];
    let (authority, key) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let key = match Scheme::named(name) {
        Some(Scheme::Http) | None => Scheme::Http.shown_key(key),
        Some(_) => key[..query_start(key).unwrap_or(key.len())].into(),
    };
    format!("{name}://{}{key}", authority.rsplit('@').next().unwrap_or(authority)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_divided_after_its_bucket_host_or_repository() {
        for (root, key) in [
            ("S3://bucket", "a/train-?.tar"),
            ("https://me:secret@host:8443", "a.tar?sig=1/2"),
            ("hf://owner/model", "a.bin"),
            ("hf://datasets/owner/name@v1", "data"),
            ("hf://datasets/owner/name@refs/convert/parquet", "default/train"),
        ] {
            let text = format!("{root}/{key}");
            let url = Url::parse(&text).unwrap();
            assert_eq!((url.root, &*url.key), (root, key));
        }
    }

    #[test]
    fn several_slashes_are_one_except_on_a_web_server() {
        for (url, key) in [
            ("s3://bucket//é.jpg", "é.jpg"),
            ("gs://bucket/a///b//", "a/b/"),
            ("az://container//", ""),
            ("https://host//a//b", "/a//b"),
        ] {
            assert_eq!(Url::parse(url).unwrap().key, key);
        }
    }

    #[test]
    fn no_secret_is_shown_or_is_in_a_refusal() {
        for (url, shown) in [
            ("https://me:secret@host/a%20b.tar?secret", "https://host/a b.tar"),
            ("s3://me:secret@bucket/a-?.tar", "s3://bucket/a-?.tar"),
            ("s3://me:a/secret@bucket/a.tar", "s3://bucket/a.tar"),
            ("az://container/a.tar?sig=secret", "az://container/a.tar"),
            ("ftp://me:secret@host/a?secret", "ftp://host/a"),
        ] {
            assert_eq!(without_secrets(Path::new(url)).to_str(), Some(shown));
            assert!(Url::parse(url).map_or_else(
                |error| !error.to_string().contains("secret"),
                |url| url.scheme == Scheme::Http
            ));
        }
    }
}
