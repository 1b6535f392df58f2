//! `trimtab reload`, and what it would do.

use anyhow::Result;
use serde_json::json;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_subsystem::control::{self, Change, Preview, Request};
use trimtab_subsystem::foresight;
use trimtab_subsystem::text::{plain, report};

fn harms(preview: &Preview) -> Vec<String> {
    let below =
        Cgroup::root().map(|root| foresight::harms(&preview.ceilings, &root)).unwrap_or_default();
    [below, preview.harms.clone()].concat()
}

fn describe(Change { key, from, to }: &Change) -> String {
    let line = match (from, to) {
        (Some(from), Some(to)) => format!("~ {key} = {to} (now {from})"),
        (None, to) => format!("+ {key} = {}", json!(to)),
        (Some(from), None) => format!("- {key} = {from}"),
    };
    plain(&line) + "\n"
}

pub fn run(dry_run: bool, json: bool) -> Result<()> {
    let preview = control::ask::<Preview>(&Request::Preview { thorough: dry_run });
    if !dry_run {
        // The reload itself says what is wrong with a config, and an older daemon has no preview.
        let preview = preview.unwrap_or_default();
        let harms = harms(&preview);
        control::ask::<()>(&Request::Reload)?;
        let value = json!({ "reloaded": true, "changes": preview.changes });
        return super::report_change(json, value, "reloaded", None, harms);
    }
    let preview = preview?;
    let warnings = [harms(&preview), preview.unmatched.clone()].concat();
    super::warn(&warnings);
    report(
        json,
        &json!({ "reloaded": false, "changes": preview.changes, "warnings": warnings }),
        || match preview.changes.is_empty() {
            true => "a reload would change nothing".to_owned(),
            false => format!(
                "a reload would change:\n{}",
                preview.changes.iter().map(describe).collect::<String>()
            ),
        },
    )
}
