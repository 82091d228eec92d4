//! The protocols: S3, Google Cloud Storage and Azure through `object_store`, plain HTTP, and the Hugging Face Hub.

mod aws;
mod cloud;
mod hub;
mod network;
mod other_clouds;
mod web;

use std::sync::Arc;

use super::retry::Failure;
use super::url::Scheme;
use super::{Client, Url};
use crate::storage::Storage;

/// The client for the bucket, the server or the repository of `url`.
pub(super) fn connect(url: &Url<'_>, settings: &Arc<Storage>) -> Result<Box<dyn Client>, Failure> {
    Ok(match url.scheme {
        Scheme::Http => Box::new(web::WebServer::of_url(url, settings)?),
        Scheme::Hub => Box::new(hub::Repository::connect(url, settings)?),
        Scheme::S3 | Scheme::Gcs | Scheme::Azure => Box::new(cloud::Bucket::connect(url, settings)?),
    })
}

/// The failure for settings that cannot be used.
fn invalid(problem: impl std::fmt::Display) -> Failure {
    Failure::Final(problem.to_string().into())
}
