//! The columns of several files, as one table's.

use std::collections::HashMap;
use std::fmt::Arguments;
use std::path::Path;

use parquet::basic::Compression;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::node::Node;
use super::scalar::Scalar;
use super::schema::{Content, FileColumn};
use crate::formats::{Column, ColumnKind, find_column};

/// How a column is read.
pub(super) struct ColumnPlan {
    /// Where each file has the column's values. The list is empty if the column cannot be read.
    pub contents: Vec<Content>,
    /// The column with the paths of the files that are not stored in this one.
    pub path: Option<usize>,
    /// Whether the column holds the paths of another column's files.
    pub is_path: bool,
    /// Whether the column holds lists or structs.
    pub is_compound: bool,
    /// Whether the footers leave it open that some row has no value.
    pub may_be_null: bool,
}

/// A column of the files so far.
struct Merged<'a> {
    /// The first file that has the column.
    origin: &'a Path,
    name: String,
    classes: Vec<String>,
    is_shown: bool,
    has_path: bool,
    node: Node,
    /// Where each file has the column's values, up to the last file that has the column.
    contents: Vec<Content>,
    may_be_null: bool,
    /// Why the column cannot be read, worded to follow "it is".
    problem: Option<String>,
}

/// Gathers the columns of one file after another. What is wrong with a column matters only once it is chosen.
#[derive(Default)]
pub(super) struct Merger<'a> {
    columns: Vec<Merged<'a>>,
    places: HashMap<String, usize>,
    files: usize,
    first_with_rows: Option<&'a Path>,
}

fn may_be_null(content: &Content, groups: &[RowGroupMetaData]) -> bool {
    let has_nulls =
        |chunk: &ColumnChunkMetaData| chunk.statistics().and_then(|all| all.null_count_opt()) != Some(0);
    match content {
        Content::Stored(Node::Leaf(leaf)) => {
            leaf.defined > 0 && groups.iter().any(|group| has_nulls(group.column(leaf.place)))
        }
        other => matches!(other, Content::Null),
    }
}

fn is_in_lzo(content: &Content, groups: &[RowGroupMetaData]) -> bool {
    let Content::Stored(node) = content else { return false };
    let is_lzo = |place| groups.iter().any(|group| group.column(place).compression() == Compression::LZO);
    node.leaves().iter().any(|leaf| is_lzo(leaf.place))
}

impl<'a> Merged<'a> {
    fn new(name: &str, origin: &'a Path) -> Self {
        Self {
            origin,
            name: name.to_owned(),
            classes: Vec::new(),
            is_shown: false,
            has_path: false,
            node: Content::Null.node(),
            contents: Vec::new(),
            may_be_null: false,
            problem: None,
        }
    }

    fn refuse(&mut self, problem: Arguments<'_>) {
        self.problem.get_or_insert_with(|| problem.to_string());
    }

    fn refuse_as_absent(&mut self, path: &Path) {
        let origin = self.origin;
        self.refuse(format_args!("in {} but not in {}", origin.display(), path.display()));
    }

    fn add(&mut self, (file, path): (usize, &'a Path), file_column: FileColumn, groups: &[RowGroupMetaData]) {
        let (origin, here) = (self.origin.display(), path.display());
        let node = file_column.content.node();
        if self.node.is_null() {
            self.classes.clone_from(&file_column.classes);
        }
        if self.contents.len() > file {
            self.refuse(format_args!("not the only column of that name in {here}"));
        } else if !self.node.merge(&node) {
            self.refuse(format_args!(
                "of another type in {here} than in the files before it, such as {origin}"
            ));
        } else if !node.is_null() && file_column.classes != self.classes {
            self.refuse(format_args!("numbered with other classes in {here} than in {origin}"));
        } else if is_in_lzo(&file_column.content, groups) {
            self.refuse(format_args!("compressed with LZO in {here}; write that with Snappy or Zstandard"));
        }
        self.may_be_null |= may_be_null(&file_column.content, groups);
        self.is_shown |= file_column.is_default;
        self.has_path |= file_column.has_path;
        self.contents.resize(file, Content::Null);
        self.contents.push(file_column.content);
    }

    fn column(&self) -> Column {
        let kind = self.problem.clone().map_or_else(|| self.node.kind(), ColumnKind::Unreadable);
        let upright = Scalar::Image { is_upright: true };
        Column {
            time_unit: match self.node.first_leaf().read_as {
                Scalar::Time { nanoseconds, .. } => Some(nanoseconds),
                _ => None,
            },
            classes: self.classes.clone(),
            is_upright: self.node.leaves().iter().any(|leaf| leaf.read_as == upright),
            has_inner_images: kind == ColumnKind::Nested
                && self.node.leaves().iter().any(|leaf| leaf.read_as.kind() == ColumnKind::Image),
            is_optional: self.may_be_null && matches!(kind, ColumnKind::Text | ColumnKind::Bytes),
            ..Column::new(&self.name, kind)
        }
    }

    fn contents(&mut self, files: usize) -> Vec<Content> {
        let mut contents = std::mem::take(&mut self.contents);
        contents.resize(if self.problem.is_some() { 0 } else { files }, Content::Null);
        for content in &mut contents {
            match content {
                Content::Stored(node) if node.is_null() => *content = Content::Null,
                Content::Stored(node) => node.conform(&self.node),
                _ => {}
            }
        }
        contents
    }
}

/// The columns of all files.
pub(super) struct MergedColumns {
    /// The columns, of which the first `shown` can be chosen. The others hold paths for those.
    pub columns: Vec<Column>,
    pub shown: usize,
    pub plans: Vec<ColumnPlan>,
}

impl<'a> Merger<'a> {
    /// Adds the next file's columns. Those of a file with no rows do not count.
    pub fn add_file(&mut self, path: &'a Path, file_columns: Vec<FileColumn>, groups: &[RowGroupMetaData]) {
        let file = self.files;
        self.files += 1;
        if groups.iter().all(|group| group.num_rows() == 0) {
            return;
        }
        let earlier = self.first_with_rows;
        self.first_with_rows.get_or_insert(path);
        for file_column in file_columns {
            let place = *self.places.entry(file_column.name.clone()).or_insert(self.columns.len());
            if place == self.columns.len() {
                let mut column = Merged::new(&file_column.name, path);
                if let Some(earlier) = earlier {
                    column.refuse_as_absent(earlier);
                }
                self.columns.push(column);
            }
            self.columns[place].add((file, path), file_column, groups);
        }
        for column in self.columns.iter_mut().filter(|column| column.contents.len() <= file) {
            column.refuse_as_absent(path);
        }
    }

    /// The table of the columns that are read by default, and of those that are `wanted`.
    pub fn finish(mut self, wanted: &[String]) -> MergedColumns {
        let all: Vec<_> = self.columns.iter().map(Merged::column).collect();
        for place in wanted.iter().filter_map(|name| find_column(&all, name).ok()) {
            self.columns[place].is_shown = true;
        }
        let mut order: Vec<_> = (0..all.len()).filter(|&place| self.columns[place].is_shown).collect();
        let shown = order.len();
        let mut paths = vec![None; shown];
        for (at, path) in paths.iter_mut().enumerate() {
            let Some(place) = self.path_of(order[at]).filter(|&place| all[place].kind == ColumnKind::Text)
            else {
                continue;
            };
            *path = Some(order.iter().position(|&other| other == place).unwrap_or(order.len()));
            if *path == Some(order.len()) {
                order.push(place);
            }
        }
        let plan = |(at, &place): (usize, &usize)| ColumnPlan {
            contents: self.columns[place].contents(self.files),
            path: paths.get(at).copied().flatten(),
            is_path: at >= shown,
            may_be_null: self.columns[place].may_be_null,
            is_compound: !matches!(self.columns[place].node, Node::Leaf(_)),
        };
        MergedColumns {
            plans: order.iter().enumerate().map(plan).collect(),
            columns: order.iter().map(|&place| all[place].clone()).collect(),
            shown,
        }
    }

    /// The column of paths, if some rows of this column may have only a path.
    fn path_of(&self, place: usize) -> Option<usize> {
        let column = Some(&self.columns[place]).filter(|column| column.has_path && column.may_be_null)?;
        self.places.get(&format!("{}.path", column.name)).copied()
    }
}
