//! `trimtab why`: a verdict, and then each subsystem's decisions.

use std::ffi::OsStr;

use anyhow::Result;
use trimtab_machinery::cgroups::spell;
use trimtab_policy::Span;
use trimtab_subsystem::control::{self, Note, Request};
use trimtab_subsystem::text::{plain, report, rough};

pub fn ask(word: &str) -> Result<Vec<Note>> {
    control::ask(&Request::Why { cgroup: word.to_owned() })
}

pub fn describe(notes: &[Note]) -> String {
    let each = notes.iter().map(|note| {
        let (decision, reason) = (plain(&note.decision), plain(&note.reason));
        let age = note.age_ns.map_or(String::new(), |age| format!(" ({} ago)", rough(Span(age))));
        match &*note.subsystem {
            control::VERDICT => format!("{decision}\n{reason}\n\n"),
            subsystem => format!("{subsystem}: {decision}{age}\n    why: {reason}\n"),
        }
    });
    each.collect()
}

pub fn run(word: &OsStr, json: bool) -> Result<()> {
    let notes = ask(&spell(word.as_encoded_bytes()))?;
    report(json, &notes, || describe(&notes))
}
