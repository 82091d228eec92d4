//! S3's settings, and its credentials in the order in which AWS's own tools look for them.

use std::collections::HashMap;
use std::io::Seek;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};

use super::cloud::{Configured, Transport, no_credentials, no_retries};
use super::invalid;
use super::other_clouds::{is_set, with_options};
use crate::error::ReadError;
use crate::storage::options::AccessKeys;
use crate::storage::remote::retry::Failure;
use crate::storage::wait::{TICK, sleep};
use crate::storage::{Storage, variable};

/// Looks up an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;
type Profile = HashMap<String, String>;

/// Where the credentials come from.
#[cfg_attr(test, derive(Debug, PartialEq))]
enum Credentials {
    Unsigned,
    Keys(AccessKeys),
    /// A command that prints them, as `credential_process` does.
    Command(Vec<String>),
    /// The role of the pod, the container or the instance, which `object_store` asks for.
    Role,
}

/// The settings of the profile `name` in AWS's two files, if either has it.
fn read_profile(name: &str, environment: Environment<'_>) -> Result<Option<Profile>, Failure> {
    let (mut profile, section) = (None::<Profile>, format!("profile {name}"));
    let in_config = [section.as_str(), if name == "default" { name } else { &section }];
    for (setting, file, sections) in
        [("AWS_CONFIG_FILE", "config", in_config), ("AWS_SHARED_CREDENTIALS_FILE", "credentials", [name; 2])]
    {
        let in_home = || Some(PathBuf::from(environment("HOME")?).join(".aws").join(file));
        let Some(path) =
            environment(setting).map(PathBuf::from).or_else(in_home).filter(|path| path.is_file())
        else {
            continue;
        };
        let options = ini::ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
        // The library's message could quote a secret.
        let file = ini::Ini::load_from_file_opt(&path, options).map_err(|cause| match cause {
            ini::Error::Io(cause) => invalid(format_args!("{}: {cause}", path.display())),
            ini::Error::Parse(cause) => {
                invalid(format_args!("{}: line {} cannot be read", path.display(), cause.line))
            }
        })?;
        for (_, pairs) in
            file.iter().filter(|(title, _)| title.is_some_and(|title| sections.contains(&title)))
        {
            let pairs = pairs.iter().filter(|(_, value)| !value.is_empty());
            profile
                .get_or_insert_default()
                .extend(pairs.map(|(key, value)| (key.to_lowercase(), value.to_owned())));
        }
    }
    Ok(profile)
}

fn keys_in(get: impl Fn(&str) -> Option<String>) -> Option<Credentials> {
    let (id, secret) = (get("aws_access_key_id")?, get("aws_secret_access_key")?);
    Some(Credentials::Keys(AccessKeys { id, secret, token: get("aws_session_token") }))
}

fn credentials_of(name: &str, profile: &Profile) -> Option<Credentials> {
    // Assuming a role and single sign-on are left to AWS's own command.
    if ["role_arn", "sso_session", "sso_start_url", "login_session"]
        .iter()
        .any(|key| profile.contains_key(*key))
    {
        let words =
            ["aws", "configure", "export-credentials", "--format=process", &format!("--profile={name}")];
        return Some(Credentials::Command(words.map(String::from).into()));
    }
    let command = || shlex::split(profile.get("credential_process")?).map(Credentials::Command);
    keys_in(|key| profile.get(key).cloned()).or_else(command)
}

/// The credentials that the settings lead to, and the profile's other settings.
fn choose(settings: &Storage, environment: Environment<'_>) -> Result<(Credentials, Profile), Failure> {
    let named = settings.profile.clone().or_else(|| environment("AWS_PROFILE"));
    let name = named.as_deref().unwrap_or("default");
    let profile = match read_profile(name, environment)? {
        None if named.is_some() && !settings.is_anonymous && settings.keys.is_none() => {
            return Err(invalid(format_args!("AWS's files have no profile `{name}`")));
        }
        profile => profile.unwrap_or_default(),
    };
    let has = |name: &str| environment(name).is_some();
    let of_profile = || credentials_of(name, &profile);
    let option =
        |key: &str| settings.options.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone());
    let is_anonymous = settings.is_anonymous || is_set(option("aws_skip_signature"));
    let has_container_role = has("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        || (has("AWS_CONTAINER_CREDENTIALS_FULL_URI") && has("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"));
    let may_ask_instance = !is_set(environment("AWS_EC2_METADATA_DISABLED"));
    let credentials = is_anonymous
        .then_some(Credentials::Unsigned)
        .or_else(|| settings.keys.clone().map(Credentials::Keys))
        .or_else(|| keys_in(option))
        .or_else(|| settings.profile.as_ref().and_then(|_| of_profile()))
        .or_else(|| is_set(environment("AWS_SKIP_SIGNATURE")).then_some(Credentials::Unsigned))
        .or_else(|| keys_in(|key| environment(&key.to_uppercase())))
        .or_else(|| (has("AWS_WEB_IDENTITY_TOKEN_FILE") && has("AWS_ROLE_ARN")).then_some(Credentials::Role))
        .or_else(of_profile)
        .or_else(|| (has_container_role || may_ask_instance).then_some(Credentials::Role));
    let credentials =
        credentials.ok_or_else(|| no_credentials("and AWS_EC2_METADATA_DISABLED rules out a role"))?;
    Ok((credentials, profile))
}

/// The keys that a command prints. Its messages go to the user, and its output into no error.
fn run(words: &[String], settings: &Storage) -> Result<AccessKeys, Failure> {
    let program = words.first().map_or("", String::as_str);
    let fault = |what| {
        Failure::refusal(
            format!("the profile's credentials come from `{program}`, which {what}"),
            libc::EACCES,
        )
    };
    let (mut output, started) = (tempfile::tempfile().map_err(ReadError::from)?, Instant::now());
    let mut command = Command::new(program);
    command
        .args(words.iter().skip(1))
        .stdin(Stdio::null())
        .stdout(output.try_clone().map_err(ReadError::from)?);
    let mut child = command.spawn().map_err(|cause| fault(format!("cannot be run ({cause})")))?;
    while matches!(child.try_wait(), Ok(None)) {
        let is_late = started.elapsed() > settings.retry_for.max(settings.timeout);
        let waited = if is_late {
            Err(fault("does not end".to_owned()))
        } else {
            sleep(TICK / 10).map_err(Failure::from)
        };
        if let Err(failure) = waited {
            let _ = (child.kill(), child.wait());
            return Err(failure);
        }
    }
    output.rewind().map_err(ReadError::from)?;
    serde_json::from_reader(std::io::BufReader::new(output)).map_err(|_| fault("printed none".to_owned()))
}

/// The store of `bucket`, which is in `known_region` if S3 has said so.
pub(super) fn configure(
    bucket: &str,
    settings: &Storage,
    known_region: Option<&str>,
) -> Result<Configured, Failure> {
    let (credentials, profile) = choose(settings, &variable)?;
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let mut builder = with_options(builder, settings, "aws_", AmazonS3Builder::with_config)?;
    let given = |keys: [Key; 2]| {
        keys.iter().find_map(|key| builder.get_config_value(key)).filter(|text| !text.is_empty())
    };
    let region = known_region.map(String::from).or_else(|| settings.region.clone());
    let region = region
        .or_else(|| given([Key::Region, Key::DefaultRegion]))
        .or_else(|| profile.get("region").cloned());
    let endpoint = settings.endpoint.clone().or_else(|| given([Key::S3Endpoint, Key::Endpoint]));
    let endpoint = endpoint.or_else(|| profile.get("endpoint_url").cloned());
    if let Some(region) = region {
        builder = builder.with_region(region);
    }
    if let Some(endpoint) = &endpoint {
        builder = builder.with_config(Key::S3Endpoint, endpoint);
    }
    builder = builder.with_skip_signature(matches!(credentials, Credentials::Unsigned));
    let keys = match credentials {
        Credentials::Role => None,
        Credentials::Keys(keys) => Some(keys),
        Credentials::Command(words) => Some(run(&words, settings)?),
        Credentials::Unsigned => Some(AccessKeys { id: String::new(), secret: String::new(), token: None }),
    };
    let uses_role = keys.is_none();
    if let Some(AccessKeys { id, secret, token }) = keys {
        let credential = AwsCredential { key_id: id, secret_key: secret, token };
        builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
    }
    let store = builder
        .with_allow_http(true)
        .with_http_connector(Transport { bucket: bucket.to_owned() })
        .with_retry(no_retries())
        .build();
    let store = Arc::new(store.map_err(invalid)?);
    let provider = Arc::clone(store.credentials());
    let ask_role = uses_role.then(|| Box::pin(async move { provider.get_credential().await.map(drop) }) as _);
    Ok(Configured { store, endpoint: endpoint.unwrap_or_default(), ask_role })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is chosen, without any request being made.
    fn chosen(settings: &Storage, variables: &[(&str, &str)]) -> Result<Credentials, Failure> {
        let home = tempfile::tempdir().unwrap();
        let config = "[default]\nregion = x\n[profile sso]\nsso_session = a\n[profile tool]\ncredential_process = get 'a b'\n";
        let credentials = "# Keys\r\n[work]\r\nAWS_ACCESS_KEY_ID=work\r\naws_secret_access_key = s\r\n";
        std::fs::create_dir(home.path().join(".aws")).unwrap();
        std::fs::write(home.path().join(".aws/config"), config).unwrap();
        std::fs::write(home.path().join(".aws/credentials"), credentials).unwrap();
        let mut variables = HashMap::<_, _>::from_iter(variables.iter().copied());
        variables.insert("HOME", home.path().to_str().unwrap());
        choose(settings, &|name| variables.get(name).map(ToString::to_string))
            .map(|(credentials, _)| credentials)
    }

    #[test]
    fn arguments_come_first_then_the_environment_then_the_profile_and_then_the_role() {
        let keys =
            |id: &str| Credentials::Keys(AccessKeys { id: id.into(), secret: "s".into(), token: None });
        let all =
            [("AWS_PROFILE", "work"), ("AWS_ACCESS_KEY_ID", "variable"), ("AWS_SECRET_ACCESS_KEY", "s")];
        let plain = Storage::new;
        for (settings, variables, expected) in [
            (plain().access_keys("given", "s", None).anonymous(true), &all[..], Credentials::Unsigned),
            (plain().access_keys("given", "s", None), &all, keys("given")),
            (plain().profile("work"), &all, keys("work")),
            (plain(), &all, keys("variable")),
            (plain(), &all[..1], keys("work")),
            (plain().profile("tool"), &[], Credentials::Command(vec!["get".into(), "a b".into()])),
            (plain(), &[], Credentials::Role),
        ] {
            assert_eq!(chosen(&settings, variables).unwrap(), expected);
        }
        assert!(
            matches!(chosen(&plain().profile("sso"), &[]), Ok(Credentials::Command(words)) if words[0] == "aws")
        );
    }

    #[test]
    fn neither_a_missing_profile_nor_a_disabled_role_leads_to_the_instance() {
        let error = |variables| chosen(&Storage::new(), variables).unwrap_err().to_string();
        assert!(error(&[("AWS_EC2_METADATA_DISABLED", "True")]).contains("no credentials were found"));
        assert!(error(&[("AWS_PROFILE", "wrok")]).contains("no profile `wrok`"));
    }
}
