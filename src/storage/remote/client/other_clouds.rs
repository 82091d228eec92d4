//! The settings and credentials of Google Cloud Storage and Azure.

use std::str::FromStr;
use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::azure::{AzureConfigKey, AzureCredential, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};

use super::cloud::{Configured, Transport, no_credentials, no_retries};
use super::invalid;
use crate::storage::remote::retry::Failure;
use crate::storage::{Storage, variable};

const PREFIXES: [&str; 3] = ["aws_", "google_", "azure_"];

/// Whether a setting says yes.
pub(super) fn is_set(value: Option<String>) -> bool {
    value.is_some_and(|value| ["true", "1", "yes", "on"].iter().any(|yes| value.eq_ignore_ascii_case(yes)))
}

/// Gives `builder` the options whose names start with `prefix`. One cloud's secret must not reach another.
pub(super) fn with_options<B, K: FromStr>(
    mut builder: B,
    settings: &Storage,
    prefix: &str,
    set: impl Fn(B, K, String) -> B,
) -> Result<B, Failure> {
    for (name, value) in &settings.options {
        match name.parse() {
            Ok(key) if name.starts_with(prefix) => builder = set(builder, key, value.clone()),
            _ if PREFIXES.iter().any(|&other| other != prefix && name.starts_with(other)) => {}
            _ => {
                return Err(invalid(format_args!(
                    "there is no option `{name}`; this store's start with {prefix}"
                )));
            }
        }
    }
    Ok(builder)
}

pub(super) fn configure_gcs(bucket: &str, settings: &Storage) -> Result<Configured, Failure> {
    use GoogleConfigKey::{
        ApplicationCredentials, BaseUrl, BearerToken, ServiceAccount, ServiceAccountKey, SkipSignature,
    };
    let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
    let mut builder = with_options(builder, settings, "google_", GoogleCloudStorageBuilder::with_config)?;
    if let Some(endpoint) = &settings.endpoint {
        builder = builder.with_base_url(endpoint.trim_end_matches('/'));
    }
    let has = |key| builder.get_config_value(&key).is_some();
    let saved =
        std::env::home_dir().map(|home| home.join(".config/gcloud/application_default_credentials.json"));
    let has_credentials =
        [ServiceAccount, ServiceAccountKey, ApplicationCredentials, BearerToken].into_iter().any(has)
            || saved.is_some_and(|file| file.exists());
    let is_anonymous = settings.is_anonymous || is_set(builder.get_config_value(&SkipSignature));
    let uses_role = !is_anonymous && !has_credentials;
    if uses_role && is_set(variable("NO_GCE_CHECK")) {
        return Err(no_credentials("and NO_GCE_CHECK rules out the machine's own"));
    }
    if is_anonymous {
        let none = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
        builder = builder.with_skip_signature(true).with_credentials(Arc::new(none));
    }
    let endpoint = builder.get_config_value(&BaseUrl).unwrap_or_default();
    let store =
        builder.with_http_connector(Transport { bucket: bucket.to_owned() }).with_retry(no_retries()).build();
    let store = Arc::new(store.map_err(invalid)?);
    let provider = Arc::clone(store.credentials());
    let ask_role = uses_role.then(|| Box::pin(async move { provider.get_credential().await.map(drop) }) as _);
    Ok(Configured { store, endpoint, ask_role })
}

/// Adds what a connection string says, unless `builder` has that setting.
fn with_connection_string(mut builder: MicrosoftAzureBuilder, text: &str) -> MicrosoftAzureBuilder {
    for (name, value) in text.split(';').filter_map(|pair| pair.trim().split_once('=')) {
        let key = match name.to_ascii_lowercase().as_str() {
            "accountname" => AzureConfigKey::AccountName,
            "accountkey" => AzureConfigKey::AccessKey,
            "blobendpoint" => AzureConfigKey::Endpoint,
            "sharedaccesssignature" => AzureConfigKey::SasKey,
            _ => continue,
        };
        if builder.get_config_value(&key).is_none() {
            builder = builder.with_config(key, value);
        }
    }
    builder
}

pub(super) fn configure_azure(container: &str, settings: &Storage) -> Result<Configured, Failure> {
    use AzureConfigKey::{
        AccessKey, AccountName, ClientSecret, Endpoint, FederatedTokenFile, SasKey, SkipSignature, Token,
    };
    let builder = MicrosoftAzureBuilder::from_env().with_container_name(container);
    let builder =
        with_connection_string(builder, &variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default());
    let mut builder = with_options(builder, settings, "azure_", MicrosoftAzureBuilder::with_config)?;
    if let Some(endpoint) = &settings.endpoint {
        builder = builder.with_endpoint(endpoint.clone());
    }
    let account = builder.get_config_value(&AccountName);
    let account = account
        .ok_or_else(|| invalid("name the account in AZURE_STORAGE_ACCOUNT_NAME, or with that option"))?;
    let has = |key| builder.get_config_value(&key).is_some();
    let is_on = |key| is_set(builder.get_config_value(&key));
    let has_credentials = [AccessKey, SasKey, Token, ClientSecret, FederatedTokenFile].into_iter().any(has)
        || [AzureConfigKey::UseAzureCli, AzureConfigKey::UseEmulator].into_iter().any(is_on);
    let is_anonymous = settings.is_anonymous || is_on(SkipSignature);
    if is_anonymous {
        let none = StaticCredentialProvider::new(AzureCredential::BearerToken(String::new()));
        builder = builder.with_skip_signature(true).with_credentials(Arc::new(none));
    }
    let endpoint = format!("{account} {}", builder.get_config_value(&Endpoint).unwrap_or_default());
    let store = builder
        .with_allow_http(true)
        .with_http_connector(Transport { bucket: container.to_owned() })
        .with_retry(no_retries())
        .build();
    let store = Arc::new(store.map_err(invalid)?);
    let (provider, uses_role) = (Arc::clone(store.credentials()), !is_anonymous && !has_credentials);
    let ask_role = uses_role.then(|| Box::pin(async move { provider.get_credential().await.map(drop) }) as _);
    Ok(Configured { store, endpoint, ask_role })
}
