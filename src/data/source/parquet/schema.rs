//! A Parquet schema's leaves as columns.

use parquet::basic::{ConvertedType, LogicalType, Repetition, Type};
use parquet::file::metadata::FileMetaData;
use parquet::schema::types::{self, ColumnDescriptor};
use serde_json::Value;

use crate::data::source::{Column, Kind};
use crate::tensor::DType;

/// Each column and its leaf. A field of a struct is named `outer.inner`.
pub(super) fn columns(file: &FileMetaData) -> Vec<(Column, usize)> {
    let mut names = Vec::new();
    file.schema().get_fields().iter().for_each(|field| name_leaves(field, field.name(), &mut names));
    let mut metadata = file.key_value_metadata().into_iter().flatten();
    let described = metadata.find(|pair| pair.key == "huggingface").and_then(|pair| pair.value.as_deref());
    let described: Value = described.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let leaves = names.into_iter().zip(file.schema_descr().columns()).enumerate();
    let columns = leaves.filter_map(|(place, (name, leaf))| {
        // pandas stores its row labels like this.
        let name = name.filter(|name| !name.starts_with("__index_level_"))?;
        let feature = &described["info"]["features"][&name];
        let kind = match kind_of(leaf) {
            Kind::Bytes if feature["_type"] == "Image" => Kind::Image,
            kind => kind,
        };
        let classes = feature["names"].as_array().filter(|_| matches!(kind, Kind::Numbers(_)));
        let classes = classes.into_iter().flatten().filter_map(|name| name.as_str().map(String::from));
        Some((Column { classes: classes.collect(), ..Column::new(&name, kind) }, place))
    });
    columns.collect()
}

/// Lists add nothing to a name. Hugging Face's struct of `bytes` and `path` is its bytes alone.
fn name_leaves(node: &types::Type, name: &str, names: &mut Vec<Option<String>>) {
    if node.is_primitive() {
        return names.push(Some(name.to_owned()));
    }
    let (fields, info) = (node.get_fields(), node.get_basic_info());
    let is_repeated = info.has_repetition() && info.repetition() == Repetition::REPEATED;
    let is_list = fields.len() == 1 && (is_repeated || info.converted_type() == ConvertedType::LIST);
    let has = |wanted| fields.iter().any(|field| field.is_primitive() && field.name() == wanted);
    let is_file = fields.len() == 2 && has("bytes") && has("path");
    for field in fields {
        match field.name() {
            "path" if is_file => names.push(None),
            _ if is_list || is_file => name_leaves(field, name, names),
            inner => name_leaves(field, &format!("{name}.{inner}"), names),
        }
    }
}

fn kind_of(leaf: &ColumnDescriptor) -> Kind {
    use ConvertedType::{DECIMAL, ENUM, INT_8, INT_16, JSON, UINT_8, UINT_16, UINT_32, UINT_64, UTF8};
    Kind::Numbers(match (leaf.physical_type(), leaf.converted_type()) {
        _ if leaf.logical_type_ref() == Some(&LogicalType::Unknown) => {
            return Kind::Unreadable("all null".into());
        }
        (_, DECIMAL) => return Kind::Unreadable("of a decimal type; cast it to floats".into()),
        (Type::BOOLEAN, _) => return Kind::Flags,
        (Type::INT32, INT_8) => DType::I8,
        (Type::INT32, INT_16) => DType::I16,
        (Type::INT32, UINT_8) => DType::U8,
        (Type::INT32, UINT_16) => DType::U16,
        (Type::INT32, UINT_32) => DType::U32,
        (Type::INT32, _) => DType::I32,
        (Type::INT64, UINT_64) => DType::U64,
        (Type::INT64, _) => DType::I64,
        (Type::FLOAT, _) => DType::F32,
        (Type::DOUBLE, _) => DType::F64,
        (Type::FIXED_LEN_BYTE_ARRAY, _) if leaf.logical_type_ref() == Some(&LogicalType::Float16) => {
            DType::F16
        }
        (Type::INT96, _) => return Kind::Unreadable("of an old timestamp type".into()),
        _ if leaf.max_rep_level() > 0 => return Kind::Unreadable("a list of texts or files".into()),
        (_, UTF8 | ENUM | JSON) => return Kind::Text,
        _ => return Kind::Bytes,
    })
}
