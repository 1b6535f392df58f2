//! What release dabb856 stored and offered, as far as that shows without a guest. Its journals are
//! read beside the journal's code, and its metrics beside the endpoint's.

mod conversations;
mod paths;

use std::process::Command;

use serde_json::Value;
use trimtab_tests::released;
use trimtab_tests::released::{assert_kept, json};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/released/dabb856");

/// `trimtab-testbed` is `trimtab` with more policies, and the one that cargo builds for this test.
fn trimtab(args: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_trimtab-testbed"))
        .args(args)
        .current_dir(FOLDER)
        .output()
        .unwrap();
    assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// But for the defaults that docs/compatibility.md lists, which can be stated as they were.
#[test]
fn its_config_reads_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.toml");
    let config = str::from_utf8(released!("config.toml")).unwrap();
    let stated = config.replace("[wake]\n", "[wake]\nparams = { budget = 50, period = '100ms' }\n")
        + "[limits.params]\ncpu_margin = 0.03\nidle_cpu = 0.015\nmemory_margin = '64MiB'\n"
        + "[shape.params]\ntarget = 96\n";
    std::fs::write(&path, stated).unwrap();
    let normal = trimtab(&["check", "--json", path.to_str().unwrap()]);
    assert_kept(&json(released!("config.json")), &json(normal.as_bytes()), "config");
    trimtab(&["check", "config.toml"]);
}

#[test]
fn each_recording_replays_whole_with_the_same_events() {
    for name in ["sched", "sched-colocate", "limits", "memtier", "wake", "shape"] {
        let lines =
            |text: &str| text.lines().map(|line| json(line.as_bytes())).collect::<Vec<Value>>();
        let mut old =
            lines(&std::fs::read_to_string(format!("{FOLDER}/recordings/{name}.jsonl")).unwrap());
        let mut new =
            lines(&trimtab(&["replay", "--trace", "--json", &format!("recordings/{name}.rec")]));
        let (then, now) = (old.pop().unwrap(), new.pop().unwrap());
        // A policy may have learned to decide otherwise.
        for field in ["steps", "events", "duration_ns", "recorded_decisions", "damage", "fault"] {
            assert_eq!(then[field], now[field], "{name}: {field}");
        }
        assert_eq!((&now["skipped"], old.len()), (&0.into(), 3));
        old.iter()
            .zip(&new)
            .for_each(|(old, new)| assert_kept(&old["events"], &new["events"], name));
        if name == "sched" {
            assert_eq!(new[0]["events"][0]["Start"][0].get("capacity"), Some(&Value::Null));
        }
    }
}

#[test]
fn its_profile_has_every_point() {
    let profile = trimtab_host::shape::Profile::read(format!("{FOLDER}/profile.json").as_ref());
    let read = serde_json::to_value(profile.unwrap().unwrap()).unwrap();
    assert_kept(&json(released!("profile.json"))["points"], &read["points"], "profile");
}

#[test]
fn its_status_passes_through_todays_commands_whole() {
    let status: trimtab_daemon::Status =
        serde_json::from_slice(released!("json/status.json")).unwrap();
    assert_eq!(status.summaries().len(), 6);
    assert_kept(
        &json(released!("json/status.json")),
        &json(&serde_json::to_vec(&status).unwrap()),
        "status",
    );
}

#[test]
fn its_policies_keep_their_names_and_parameters() {
    let names = |listing: &Value| {
        let params = listing["params"].as_array().unwrap().iter().map(|it| it["name"].to_string());
        let policy = format!("{} {}", listing["subsystem"], listing["name"]);
        params.chain([String::new()]).map(|param| format!("{policy} {param}")).collect::<Vec<_>>()
    };
    let all =
        |listings: Value| listings.as_array().unwrap().iter().flat_map(names).collect::<Vec<_>>();
    let now = all(json(trimtab(&["policies", "--json"]).as_bytes()));
    all(json(released!("json/policies.json")))
        .iter()
        .for_each(|name| assert!(now.contains(name), "{name}"));
}
