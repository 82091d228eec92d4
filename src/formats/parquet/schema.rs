//! The columns that one file has.

use parquet::basic::{ConvertedType, Repetition};
use parquet::file::metadata::FileMetaData;
use parquet::schema::types::{ColumnDescPtr, Type, TypePtr};
use serde_json::{Value, json};

use super::arrow::{self, ArrowHint};
use super::node::{Node, StructForm, named};
use super::scalar::{Leaf, Scalar};
use crate::formats::ColumnKind;
use crate::tensor::DType;

/// Where a column's values come from in one file.
#[derive(Clone)]
pub(super) enum Content {
    Stored(Node),
    /// Whole numbers that go on by `step` from row to row.
    Counted {
        first: i64,
        step: i64,
    },
    /// A text that every row has.
    Text(String),
    Null,
}

impl Content {
    /// The type of the values, to compare it with other files.
    pub fn node(&self) -> Node {
        let scalar = match self {
            Self::Stored(node) => return node.clone(),
            Self::Counted { .. } => Scalar::Number(DType::I64),
            Self::Text(_) => Scalar::Text,
            Self::Null => Scalar::Null,
        };
        Node::Leaf(Leaf { place: 0, defined: 0, stored: scalar, read_as: scalar, tensor: None })
    }
}

/// A column of one file.
pub(super) struct FileColumn {
    pub name: String,
    pub content: Content,
    pub classes: Vec<String>,
    /// Whether the column is read without being named. The others show the same values in another form, or are
    /// no data.
    pub is_default: bool,
    /// Whether the column holds the bytes of files, whose paths are the column `{name}.path`.
    pub has_path: bool,
}

impl FileColumn {
    pub fn new(name: &str, content: Content) -> Self {
        Self { name: name.to_owned(), content, classes: Vec::new(), is_default: true, has_path: false }
    }
}

/// A file's columns, in their order. A field of a struct is named `outer.inner`.
pub(super) fn file_columns(file: &FileMetaData) -> Vec<FileColumn> {
    let text = |key| file.key_value_metadata()?.iter().find(|pair| pair.key == key)?.value.as_deref();
    let parsed =
        |key| text(key).and_then(|text| serde_json::from_str::<Value>(text).ok()).unwrap_or_default();
    let leaves = file.schema_descr().columns();
    let mut walk = SchemaWalker { leaves, hints: arrow::hints(text("ARROW:schema"), leaves.len()), place: 0 };
    let (described, mut file_columns) = (parsed("huggingface"), Vec::new());
    let features = &described["info"]["features"];
    for (name, node) in walk.fields(file.schema().get_fields(), Levels::default(), features) {
        // pandas stores row labels that have no name like this.
        add_columns(&name, &node, &[], !name.starts_with("__index_level_"), &mut file_columns);
    }
    for file_column in &mut file_columns {
        if let Some(names) = features[&file_column.name]["names"].as_array()
            && matches!(file_column.content.node().kind(), ColumnKind::Numbers(_))
        {
            file_column.classes = names.iter().filter_map(|name| name.as_str().map(String::from)).collect();
        }
    }
    let index =
        parsed("pandas")["index_columns"].get(0).and_then(|index| named_range(index, file.num_rows()));
    let index = index.filter(|index| file_columns.iter().all(|file_column| file_column.name != index.name));
    file_columns.extend(index);
    file_columns
}

/// The column for an index of evenly spaced numbers, which pandas stores only in its metadata.
fn named_range(index: &Value, rows: i64) -> Option<FileColumn> {
    let (first, stop, step) = (index["start"].as_i64()?, index["stop"].as_i64()?, index["step"].as_i64()?);
    // A table that was filtered or split after it left pandas still has the metadata of the whole.
    let counted = stop.checked_sub(first)?.checked_sub(step.signum())?.checked_div(step)?.checked_add(1)?;
    (counted == rows).then_some(FileColumn::new(index["name"].as_str()?, Content::Counted { first, step }))
}

/// Adds `node` and its fields as columns. The node lies within `lists`, each given by its levels, the outermost
/// first.
fn add_columns(
    name: &str,
    node: &Node,
    lists: &[Levels],
    is_default: bool,
    file_columns: &mut Vec<FileColumn>,
) {
    let (mut inner, mut all_lists) = (node, lists.to_vec());
    while let &Node::List { defined, repeated, ref item } = inner {
        all_lists.push(Levels { defined, repeated });
        inner = item;
    }
    let mut add = |node: &Node, is_default, has_path| {
        let wrap =
            |item, &Levels { defined, repeated }| Node::List { defined, repeated, item: Box::new(item) };
        let content = Content::Stored(lists.iter().rev().fold(node.clone(), wrap));
        file_columns.push(FileColumn { is_default, has_path, ..FileColumn::new(name, content) });
    };
    let Node::Struct { form, fields, .. } = inner else { return add(node, is_default, false) };
    // Numbers are arrays, which go straight into a batch. Structs that hold more are of more use whole.
    let is_numeric = inner.leaves().iter().all(|leaf| leaf.read_as.width() > 0);
    let is_split = *form == StructForm::Fields && (all_lists.is_empty() || is_numeric);
    match named(fields, "bytes") {
        Some(bytes) if *form == StructForm::File && all_lists.is_empty() => add(bytes, is_default, true),
        _ => add(node, is_default && !is_split, false),
    }
    for (field, node) in fields {
        add_columns(&format!("{name}.{field}"), node, &all_lists, is_default && is_split, file_columns);
    }
}

#[derive(Clone, Copy, Default)]
struct Levels {
    defined: i16,
    repeated: i16,
}

/// Goes through a schema, beside the features with which Hugging Face describes it.
struct SchemaWalker<'a> {
    leaves: &'a [ColumnDescPtr],
    hints: Vec<ArrowHint>,
    /// The place of the next leaf.
    place: usize,
}

fn repetition(field: &Type) -> Repetition {
    let info = field.get_basic_info();
    if info.has_repetition() { info.repetition() } else { Repetition::REQUIRED }
}

/// The feature of the items, if `feature` describes lists.
fn within_lists(feature: &Value) -> &Value {
    match feature {
        Value::Array(items) if items.len() == 1 => within_lists(&items[0]),
        _ if feature["_type"].is_string() && !feature["feature"].is_null() => {
            within_lists(&feature["feature"])
        }
        _ => feature,
    }
}

impl SchemaWalker<'_> {
    /// The nodes of a group's fields. A group with no leaves holds nothing, and is left out.
    fn fields(&mut self, fields: &[TypePtr], levels: Levels, feature: &Value) -> Vec<(String, Node)> {
        let field = |field: &TypePtr| {
            let node = self.field(field, levels, within_lists(&feature[field.name()]))?;
            Some((field.name().to_owned(), node))
        };
        fields.iter().filter_map(field).collect()
    }

    fn field(&mut self, field: &Type, levels: Levels, feature: &Value) -> Option<Node> {
        match repetition(field) {
            Repetition::REQUIRED => self.value(field, levels, feature),
            Repetition::OPTIONAL => {
                self.value(field, Levels { defined: levels.defined + 1, ..levels }, feature)
            }
            Repetition::REPEATED => list(levels, |levels| self.value(field, levels, feature)),
        }
    }

    /// One value of `field`. `levels` count the field's own repetition already.
    fn value(&mut self, field: &Type, levels: Levels, feature: &Value) -> Option<Node> {
        use ConvertedType::{LIST, MAP, MAP_KEY_VALUE};
        if field.is_primitive() {
            return Some(self.leaf(levels, feature));
        }
        let entry = match field.get_fields() {
            [only] if repetition(only) == Repetition::REPEATED => Some(only),
            _ => None,
        };
        let inner = entry.filter(|entry| entry.is_group()).map_or(&[][..], |entry| entry.get_fields());
        // Old writers repeat the item itself, where others repeat a group around it.
        let is_item =
            |entry: &Type| entry.name() == "array" || entry.name() == format!("{}_tuple", field.name());
        match (field.get_basic_info().converted_type(), entry, inner) {
            (MAP | MAP_KEY_VALUE, Some(_), [_, _]) => {
                list(levels, |levels| self.group(inner, StructForm::Pair, levels, feature))
            }
            (LIST | MAP | MAP_KEY_VALUE, Some(entry), [item]) if !is_item(entry) => {
                list(levels, |levels| self.field(item, levels, feature))
            }
            (LIST, Some(entry), _) => self.field(entry, levels, feature),
            _ => self.group(field.get_fields(), StructForm::Fields, levels, feature),
        }
    }

    fn group(
        &mut self,
        fields: &[TypePtr],
        form: StructForm,
        levels: Levels,
        feature: &Value,
    ) -> Option<Node> {
        let has = |name| fields.iter().any(|field| field.is_primitive() && field.name() == name);
        if fields.len() == 2 && has("bytes") && has("path") {
            return Some(self.file(fields, levels, feature));
        }
        let fields = self.fields(fields, levels, feature);
        (!fields.is_empty()).then_some(Node::Struct { defined: levels.defined, form, fields })
    }

    fn file(&mut self, fields: &[TypePtr], levels: Levels, feature: &Value) -> Node {
        let mut fields = self.fields(fields, levels, &json!({ "bytes": feature }));
        // Where only paths are stored, a writer may have seen no bytes to take their type from.
        if let Some((_, Node::Leaf(leaf))) = fields.iter_mut().find(|(name, _)| name == "bytes")
            && leaf.read_as == Scalar::Null
        {
            leaf.read_as = Scalar::Bytes;
        }
        Node::Struct { defined: levels.defined, form: StructForm::File, fields }
    }

    fn leaf(&mut self, levels: Levels, feature: &Value) -> Node {
        let place = self.place;
        self.place += 1;
        let stored = Scalar::of(&self.leaves[place], &self.hints[place]);
        let read_as = match stored {
            Scalar::Bytes | Scalar::Null if feature["_type"] == "Image" => {
                Scalar::Image { is_upright: feature["decode"] != false }
            }
            _ => stored,
        };
        let tensor = self.hints[place].tensor.take().filter(|_| levels.repeated > 0).map(Box::new);
        Node::Leaf(Leaf { place, defined: levels.defined, stored, read_as, tensor })
    }
}

fn list(levels: Levels, item: impl FnOnce(Levels) -> Option<Node>) -> Option<Node> {
    let inner = Levels { defined: levels.defined + 1, repeated: levels.repeated + 1 };
    Some(Node::List { defined: levels.defined, repeated: inner.repeated, item: Box::new(item(inner)?) })
}
