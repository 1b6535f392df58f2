//! Notes where this build's source can be had by git, for `trimtab new-policy`.

use std::process::Command;

fn git(args: &[&str]) -> Option<String> {
    let output = Command::new("git").args(args).output().ok().filter(|it| it.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// A password must not end up in a program, and Cargo takes only URLs.
fn as_url(remote: &str) -> String {
    match remote.split_once("://") {
        Some((scheme @ ("http" | "https"), rest)) => {
            let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
            format!("{scheme}://{}/{path}", authority.rsplit('@').next().unwrap_or_default())
        }
        Some(_) => remote.to_owned(),
        None if remote.starts_with('/') => format!("file://{remote}"),
        None => format!("ssh://{}", remote.replacen(':', "/", 1)),
    }
}

fn main() {
    println!("cargo:rerun-if-env-changed=TRIMTAB_GIT");
    // Source that was unpacked inside some other repository has no commit of its own.
    if git(&["rev-parse", "--show-prefix"]).is_none_or(|prefix| prefix != "userspace/cli/") {
        return;
    }
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    let log = log.filter(|log| std::path::Path::new(log).exists());
    log.iter().for_each(|log| println!("cargo:rerun-if-changed={log}"));
    let pushed = git(&["branch", "--remotes", "--contains", "HEAD", "origin/*"]);
    let origin = || pushed.and(git(&["remote", "get-url", "origin"]));
    let source = std::env::var("TRIMTAB_GIT").ok().or_else(origin);
    let source = source.or_else(|| git(&["rev-parse", "--show-toplevel"]));
    if let (Some(source), Some(commit)) = (source, git(&["rev-parse", "HEAD"])) {
        println!("cargo:rustc-env=TRIMTAB_SOURCE={}", as_url(&source));
        println!("cargo:rustc-env=TRIMTAB_COMMIT={commit}");
    }
}
