//! The files of `tests/released/`, and what later releases must keep of them.

use serde_json::Value;

/// The bytes of one of release dabb856's files.
#[macro_export]
macro_rules! released {
    ($($path:expr),+) => {
        &include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/released/dabb856/", $($path),+))[..]
    };
}

pub fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).expect("JSON")
}

/// Every field of the old is in the new, with the same value. The new may have more.
#[track_caller]
pub fn assert_kept(old: &Value, new: &Value, place: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (name, old) in old {
                let place = format!("{place}.{name}");
                assert_kept(
                    old,
                    new.get(name).unwrap_or_else(|| panic!("{place} is gone")),
                    &place,
                );
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_kept(old, new, place));
        }
        _ => assert_eq!(old, new, "{place}"),
    }
}

/// Each field's path, with the kind of its value unless that is null.
pub fn names(value: &Value) -> std::collections::BTreeSet<String> {
    let below =
        |step: String, value| names(value).into_iter().map(move |rest| format!("{step}{rest}"));
    let kind = |kind: &str| [String::new(), format!(": {kind}")].into();
    match value {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(name, it)| below(format!(".{name}"), it))
            .chain([String::new()])
            .collect(),
        Value::Array(items) => {
            items.iter().flat_map(|it| below("[]".to_owned(), it)).chain([String::new()]).collect()
        }
        Value::Null => [String::new()].into(),
        Value::Bool(_) => kind("boolean"),
        Value::Number(_) => kind("number"),
        Value::String(_) => kind("text"),
    }
}
