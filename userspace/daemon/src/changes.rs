//! The differences between two configs, key by key.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use trimtab_subsystem::control::Change;

/// What tells one section of a list from the others.
const NAMES: [&str; 6] = ["name", "cgroup", "device", "interface", "address", "listen"];

fn flatten(key: String, value: &Value, into: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| flatten(format!("{key}.{name}"), field, into));
        }
        Value::Array(all) if all.first().is_some_and(Value::is_object) => {
            let name = |(index, it): (usize, &Value)| {
                NAMES
                    .iter()
                    .find_map(|name| it[name].as_str())
                    .map_or((index + 1).to_string(), str::to_owned)
            };
            let names: Vec<String> = all.iter().enumerate().map(name).collect();
            names
                .iter()
                .zip(all)
                .for_each(|(name, it)| flatten(format!("{key}[{name}]"), it, into));
            // Their order is their priority.
            if key.ends_with(".class") {
                into.insert(key, names.into());
            }
        }
        Value::Null => {}
        _ => _ = into.insert(key, value.clone()),
    }
}

pub fn between(old: &Value, new: &Value) -> Vec<Change> {
    let [mut old, mut new] = [old, new].map(|config| {
        let mut keys = BTreeMap::new();
        flatten(String::new(), config, &mut keys);
        keys
    });
    let keys: BTreeSet<String> = old.keys().chain(new.keys()).cloned().collect();
    let each = keys.into_iter().map(|key| Change {
        from: old.remove(&key),
        to: new.remove(&key),
        key: key[1..].to_owned(),
    });
    each.filter(|change| change.from != change.to).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sections_are_paired_by_name_and_only_classes_have_an_order() {
        let (a, b) = (json!({ "name": "a", "cpu": 1 }), json!({ "name": "b" }));
        let old = json!({ "limits": { "app": [a, b] }, "sched": { "class": [a, b] } });
        let new = json!({ "limits": { "app": [b, { "name": "a", "cpu": 2 }] }, "sched": { "class": [b, a] } });
        let changes = between(&old, &new);
        assert_eq!(
            changes[0],
            Change { key: "limits.app[a].cpu".into(), from: Some(1.into()), to: Some(2.into()) }
        );
        assert_eq!((changes.len(), &*changes[1].key), (2, "sched.class"));
    }
}
