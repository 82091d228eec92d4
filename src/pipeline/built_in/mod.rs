//! The routine types that need no code. Each is its own parameters, and what it has opened.

mod flow;
mod predict;
mod read;
mod transform;
mod write;

use super::Item;
use super::registry::Registry;

pub(super) fn registry<'a>() -> Registry<'a> {
    let mut registry = Registry::default();
    registry.add("read", read::Read::checked);
    registry.add("transform", transform::Decode::checked);
    registry.add("batch", flow::ItemBatcher::checked);
    registry.add("predict", Ok::<predict::Predict, _>);
    registry.add("pace", flow::Pacer::checked);
    registry.add("write", Ok::<write::Write, _>);
    registry
}

/// The field that was named, or else the one with the features.
fn subject<'a>(named: Option<&'a str>, item: &Item) -> &'a str {
    named.unwrap_or(if item.get("x").is_ok() { "x" } else { "image" })
}
