//! The lists, structs and leaves that a column is made of.

use super::scalar::{Leaf, Scalar};
use crate::formats::ColumnKind;

/// What a struct stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StructForm {
    Fields,
    /// An entry of a map.
    Pair,
    /// Hugging Face's `bytes` and `path` of a file.
    File,
}

/// A part of a file's schema. Every node has at least one leaf.
#[derive(Clone, Debug)]
pub(super) enum Node {
    Leaf(Leaf),
    List {
        /// The definition level of an empty list. Below it the list is null.
        defined: i16,
        /// The repetition level of every item but the first.
        repeated: i16,
        item: Box<Node>,
    },
    Struct {
        /// The definition level below which the struct is null.
        defined: i16,
        form: StructForm,
        fields: Vec<(String, Node)>,
    },
}

impl Node {
    pub fn first_leaf(&self) -> &Leaf {
        match self {
            Self::Leaf(leaf) => leaf,
            Self::List { item, .. } => item.first_leaf(),
            Self::Struct { fields, .. } => fields[0].1.first_leaf(),
        }
    }

    /// The node's leaves, which are neighbours in the file.
    pub fn leaves(&self) -> Vec<&Leaf> {
        match self {
            Self::Leaf(leaf) => vec![leaf],
            Self::List { item, .. } => item.leaves(),
            Self::Struct { fields, .. } => fields.iter().flat_map(|(_, field)| field.leaves()).collect(),
        }
    }

    /// Whether the file states that the node holds no value at all.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Leaf(Leaf { stored: Scalar::Null, .. }))
    }

    /// The kind of a column that is this node.
    pub fn kind(&self) -> ColumnKind {
        match self {
            Self::Leaf(leaf) => leaf.read_as.kind(),
            Self::List { item, .. } => match item.kind() {
                array @ (ColumnKind::Numbers(_) | ColumnKind::Flags) => array,
                _ => ColumnKind::Nested,
            },
            Self::Struct { .. } => ColumnKind::Nested,
        }
    }

    /// Widens this type so that it holds the values of `other` too. Returns false if no type does.
    pub fn merge(&mut self, other: &Self) -> bool {
        match (&mut *self, other) {
            (_, Self::Leaf(Leaf { read_as: Scalar::Null, .. })) => true,
            (Self::Leaf(Leaf { read_as: Scalar::Null, .. }), _) => {
                *self = other.clone();
                true
            }
            (Self::Leaf(leaf), Self::Leaf(other)) => {
                let Some(merged) = leaf.read_as.merged(other.read_as) else { return false };
                leaf.read_as = merged;
                leaf.tensor == other.tensor
            }
            (Self::List { item, .. }, Self::List { item: other, .. }) => item.merge(other),
            (Self::Struct { fields, .. }, Self::Struct { fields: others, .. }) => {
                fields.len() == others.len()
                    && fields
                        .iter_mut()
                        .all(|(name, field)| named(others, name).is_some_and(|other| field.merge(other)))
            }
            _ => false,
        }
    }

    /// Makes the leaves read as those of `merged`, into which this node has been merged.
    pub fn conform(&mut self, merged: &Self) {
        match (self, merged) {
            (Self::Leaf(leaf), Self::Leaf(_) | Self::List { .. }) => {
                leaf.read_as = merged.first_leaf().read_as
            }
            (Self::List { item, .. }, Self::List { item: merged, .. }) => item.conform(merged),
            (Self::Struct { fields, .. }, Self::Struct { fields: merged, .. }) => {
                for (name, field) in fields {
                    if let Some(merged) = named(merged, name) {
                        field.conform(merged);
                    }
                }
            }
            _ => {}
        }
    }
}

/// The field of a struct that has this name.
pub(super) fn named<'a>(fields: &'a [(String, Node)], name: &str) -> Option<&'a Node> {
    fields.iter().find(|(other, _)| other == name).map(|(_, field)| field)
}
