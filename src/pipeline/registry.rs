//! Where routine types come from.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{Routine, Spec};
use crate::error::{BoxError, with_causes};
use crate::process::Fork;

/// The key that is at fault, if one is, and what is wrong.
pub type SpecError = (Option<String>, String);

trait Factory {
    fn make(&self, parameters: &toml::Table) -> Result<Box<dyn Routine + '_>, SpecError>;
}

/// A function from parameters `P` to a routine `R`.
struct Typed<F, P, R>(F, PhantomData<fn(P) -> R>);

impl<F: Fn(P) -> Result<R, BoxError>, P: DeserializeOwned, R: Routine> Factory for Typed<F, P, R> {
    fn make(&self, parameters: &toml::Table) -> Result<Box<dyn Routine + '_>, SpecError> {
        let mut unknown = None;
        let mut note = |path: serde_ignored::Path<'_>| _ = unknown.get_or_insert(path.to_string());
        let parameters =
            serde_path_to_error::deserialize(serde_ignored::Deserializer::new(parameters.clone(), &mut note));
        if let Some(key) = unknown {
            return Err((Some(key.clone()), format!("there is no parameter `{key}`")));
        }
        let parameters = parameters.map_err(|cause| match cause.path().iter().next() {
            Some(key) => (Some(key.to_string()), format!("`{}`: {}", cause.path(), cause.inner().message())),
            None => (None, cause.inner().message().to_owned()),
        })?;
        self.0(parameters).map(|routine| Box::new(routine) as _).map_err(|cause| (None, with_causes(&*cause)))
    }
}

/// An interpreter, whose callables are routine types called `module:name`.
pub trait Host: Fork {
    /// Checks `parameters`, which are JSON, and makes a routine that has not been set up. Modules are
    /// looked for in `folder` too.
    fn routine(
        &self,
        kind: &str,
        parameters: &str,
        is_source: bool,
        folder: &Path,
    ) -> Result<Box<dyn Routine>, SpecError>;
}

#[derive(Default)]
pub(super) struct Registry<'a> {
    factories: BTreeMap<String, Box<dyn Factory + 'a>>,
    pub host: Option<&'a dyn Host>,
}

impl<'a> Registry<'a> {
    pub fn add<P: DeserializeOwned + 'a, R: Routine + 'a>(
        &mut self,
        kind: &str,
        make: impl Fn(P) -> Result<R, BoxError> + 'a,
    ) {
        self.factories.insert(kind.to_lowercase(), Box::new(Typed(make, PhantomData)));
    }

    pub fn make(&self, spec: &Spec, folder: &Path) -> Result<Box<dyn Routine + '_>, SpecError> {
        if let Some(name) = &spec.invalid_parameter {
            return Err((None, format!("TOML has no form for the value of `{name}`")));
        }
        if let Some(factory) = self.factories.get(&spec.kind.to_lowercase()) {
            return factory.make(&spec.parameters);
        }
        let problem = match (spec.kind.contains(':'), self.host) {
            (true, Some(host)) => {
                let parameters =
                    serde_json::to_string(&spec.parameters).map_err(|cause| (None, cause.to_string()))?;
                return host.routine(&spec.kind, &parameters, spec.input.is_none(), folder);
            }
            (true, None) => "a Python callable needs the `ringfeed` command of the Python package".to_owned(),
            (false, _) => {
                let known = Vec::from_iter(self.factories.keys().cloned()).join(", ");
                format!("there is no type `{}`; the types are {known}, and Python's module:name", spec.kind)
            }
        };
        Err((Some("type".to_owned()), problem))
    }
}
