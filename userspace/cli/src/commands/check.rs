//! `trimtab check`.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use trimtab_daemon::{Catalogue, Config};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_subsystem::text::{plain, report};

fn comment(place: &str, pattern: &str, matches: &[String]) -> String {
    let lines: String = matches.iter().map(|it| format!("#   {}\n", plain(it))).collect();
    format!(
        "\n# {place}: {} matches{}\n{lines}",
        plain(pattern),
        if matches.is_empty() { " nothing yet" } else { "" }
    )
}

pub fn run(file: &Path, live: bool, json: bool, catalogue: Catalogue) -> Result<()> {
    let config = Config::read(file, catalogue)?;
    super::warn(&config.cautions());
    let (mut value, mut normal) = (serde_json::to_value(&config)?, toml::to_string(&config)?);
    if live {
        let (root, mut matches, mut others) = (Cgroup::root()?, Vec::new(), Vec::new());
        for (place, pattern) in config.patterns()? {
            let mut paths: Vec<String> = root
                .matching(&pattern)
                .into_iter()
                .map(|cgroup| format!("/{}", cgroup.path))
                .collect();
            paths.sort();
            normal += &comment(&place, &pattern.to_string(), &paths);
            matches.push(json!({ "used_by": place, "pattern": pattern, "cgroups": paths }));
        }
        for (place, pattern, found) in config.other_matches() {
            normal += &comment(&place, &pattern, &found);
            others.push(json!({ "used_by": place, "pattern": pattern, "matches": found }));
        }
        (value["matches"], value["other_matches"]) = (matches.into(), others.into());
    }
    report(json, &value, || normal.lines().map(|line| plain(line) + "\n").collect())
}
