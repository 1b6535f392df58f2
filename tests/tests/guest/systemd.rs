//! The installed forms, and the unmodified scx_loader, under systemd, D-Bus and polkit.

use serde_json::{Value, json};
use trimtab_tests::daemon::{request, sched};
use trimtab_tests::guest::{self, AS_NOBODY, sh, wait_until, write};
use trimtab_tests::limits::{self, App};
use trimtab_tests::load::spin::Report;

use crate::spin;

/// The loader's own unit has these restrictions. Its crate ships neither that nor its D-Bus files.
const LOADER_UNIT: &str = "[Service]
Type=dbus
BusName=org.scx.Loader
ExecStart=/usr/local/bin/scx_loader
KillSignal=SIGINT
Environment=PATH=/opt/theirs:/usr/bin
NoNewPrivileges=yes
ProtectSystem=full
ProtectHome=yes
PrivateTmp=yes
ProtectControlGroups=yes
RestrictAddressFamilies=AF_UNIX
RestrictRealtime=yes
SystemCallFilter=~@timer @sync
SystemCallErrorNumber=EPERM
";
const LOADER_BUS: &str = r#"<busconfig><policy user="root"><allow own="org.scx.Loader"/></policy>
<policy context="default"><allow send_destination="org.scx.Loader"/></policy></busconfig>"#;
const LOADER_ACTION: &str = r#"<policyconfig><action id="org.scx.loader.manage-schedulers">
<defaults><allow_any>no</allow_any></defaults></action></policyconfig>"#;
const THEIR_CONFIG: &str = "# Mine.\n[scheds.scx_flash]\ngaming_mode = ['--theirs']\n[scheds.scx_rusty]\nauto_mode = ['--kept']\n";

/// Takes the harness's own copies off the PATH, so that only an installed Trimtab can be found.
fn hide_the_build() {
    sh("rm -f /usr/local/bin/trimtab /usr/local/bin/scx_trimtab; mkdir -p /etc/trimtab; rm -f /etc/trimtab/*").ok();
}

/// Revision 0 is release dabb856, and the others are this build.
fn install(revision: u32) {
    sh(&format!("dpkg -i /usr/local/bin/trimtab_*-{revision}_amd64.deb")).ok();
}

pub fn start_with(revision: u32, config: &str) {
    hide_the_build();
    install(revision);
    write("/etc/trimtab/trimtab.toml", config);
    sh("systemctl start trimtab").ok();
}

fn status() -> Value {
    request(&json!({ "request": "status" })).unwrap_or_default()["sched"].take()
}

fn await_policy(policy: &str) {
    wait_until(policy, || status()["policy"] == policy && guest::scheduler().is_some());
}

#[test(SYSTEMD)]
fn the_package_runs_hardened_and_is_upgraded_downgraded_and_removed_under_load() {
    hide_the_build();
    install(1);
    assert_eq!(guest::scheduler(), None);
    sh("ls /usr/share/man/man1/trimtab-swap.1.gz && bash -c '. /usr/share/bash-completion/completions/trimtab; complete -p trimtab'").ok();
    let task = spin("--threads 3 --nap-us 2000");

    // Type=notify: the scheduler is attached by the time that systemctl returns.
    sh("systemctl start trimtab").ok();
    assert!(guest::scheduler().is_some());
    sh("trimtab status && ls /sys/fs/bpf/trimtab/sched_stats && trimtab swap sched /usr/local/bin/my-policy").ok();
    let attachments = guest::enable_seq();
    write("/etc/trimtab/trimtab.toml", &sched("slo", "[metrics]"));
    sh("systemctl reload trimtab").ok();
    write("/etc/trimtab/trimtab.toml", "nonsense");
    assert_ne!(sh("systemctl reload trimtab").code, Some(0));
    assert_eq!((&status()["policy"], guest::enable_seq()), (&"slo".into(), attachments));
    let hinter = spin("--urgent false");
    wait_until("a hint", || status()["classes"][2]["run_ns"].as_u64() > Some(0));
    drop(hinter);
    write("/etc/trimtab/trimtab.toml", &sched("slo", ""));

    for (revision, restarts) in [(2, 1), (1, 2)] {
        install(revision);
        assert_eq!(
            (&status()["policy"], guest::enable_seq()),
            (&"slo".into(), attachments + restarts)
        );
    }
    sh("systemctl kill --signal KILL trimtab").ok();
    wait_until("the restart", || {
        guest::enable_seq() == attachments + 3 && status()["policy"] == "slo"
    });
    sh("dpkg --purge trimtab && test -f /etc/trimtab/trimtab.toml && ! test -e /sys/fs/bpf/trimtab").ok();
    assert_eq!(guest::scheduler(), None);
    let gap = task.finish::<Report>().longest_gap_ms;
    assert!(gap < 2000.0, "{gap}");
}

#[test(SYSTEMD)]
fn a_running_release_is_upgraded_with_its_config_and_its_settings_are_put_back() {
    let app = App::new(["web"]);
    let web = &app.members[0];
    web.set("cpu.max", "80000 100000");
    let task = web.spin("--nap-us 20000");
    start_with(0, &limits::config(1.0, 256, &sched("slo", "deadline = '1s'")));
    for revision in [0, 1] {
        let attachments = guest::enable_seq();
        if revision > 0 {
            install(revision);
            assert_eq!(guest::enable_seq(), attachments + 1);
        }
        assert_eq!(sh("trimtab policies").ok().contains("freshen"), revision > 0);
        await_policy("slo");
        wait_until("an idle member's quota", || web.cpu_limit() < 0.3);
        sh("trimtab status").ok();
    }
    sh("dpkg --purge trimtab").ok();
    assert_eq!((guest::scheduler(), web.get("cpu.max")), (None, "80000 100000".to_owned()));
    assert_eq!(web.get("memory.high"), "max");
    let gap = task.finish::<Report>().longest_gap_ms;
    assert!(gap < 2000.0, "{gap}");
}

#[test(SYSTEMD)]
fn make_install_runs_the_main_job() {
    hide_the_build();
    sh("tar -C / -xf /usr/local/bin/make-install.tar --no-overwrite-dir && systemctl daemon-reload && systemctl start trimtab").ok();
    await_policy("fair");
    sh("systemctl stop trimtab && cd /usr/local && xargs rm <share/trimtab/installed").ok();
    assert_eq!(guest::scheduler(), None);
}

#[test(LOADER)]
fn scx_loader_starts_switches_and_stops_trimtab_under_a_borrowed_name() {
    hide_the_build();
    install(1);
    write("/etc/systemd/system/scx_loader.service", LOADER_UNIT);
    write("/etc/dbus-1/system.d/org.scx.Loader.conf", LOADER_BUS);
    write("/usr/share/polkit-1/actions/org.scx.Loader.policy", LOADER_ACTION);
    write("/etc/scx_loader.toml", THEIR_CONFIG);
    sh("mkdir -p /opt/theirs").ok();
    for theirs in ["/opt/theirs/scx_flash", "/opt/theirs/scx_rusty"] {
        write(theirs, "#!/bin/sh\necho \"$0 $*\" >/run/theirs\n");
    }
    sh("chmod +x /opt/theirs/* && systemctl daemon-reload && systemctl reload dbus && systemctl start scx_loader").ok();
    let their_files = || {
        sh("find /etc/scx_loader* /etc/systemd/system/scx_loader* /var/lib/trimtab* /opt/theirs 2>/dev/null | sort; cat /etc/scx_loader.toml").out
    };
    let runs_theirs = |args: &str, line: &str| {
        sh(&format!("rm -f /run/theirs; scxctl start {args}")).ok();
        wait_until(line, || sh("cat /run/theirs").out.trim() == line);
        sh("scxctl stop").ok();
    };
    let before = their_files();

    sh("trimtab loader lend flush").refused("did you mean `scx_flash`");
    sh("trimtab loader lend flash").ok();
    assert_ne!(sh(&format!("{AS_NOBODY} scxctl start --sched flash")).code, Some(0));
    runs_theirs("--sched rusty", "/opt/theirs/scx_rusty --kept");

    // Alone, inside the loader's sandbox.
    sh("scxctl start --sched flash --mode lowlatency").ok();
    await_policy("shinjuku");
    assert!(sh("scxctl get").ok().to_lowercase().contains("flash"));
    sh("scxctl switch --mode server").ok();
    await_policy("slo");
    sh("scxctl stop").ok();
    guest::await_detached();
    wait_until("scx_trimtab to exit", || sh("pgrep scx_flash").code == Some(1));

    // As a front for the daemon, each mode is a live swap.
    write("/etc/trimtab/trimtab.toml", &sched("colocate", ""));
    sh("systemctl start trimtab").ok();
    let attachments = guest::enable_seq();
    for (command, policy) in [
        ("start --sched flash --mode gaming", "shinjuku"),
        ("switch --mode powersave", "fair"),
        ("stop", "colocate"),
        ("start --sched flash", "fair"),
    ] {
        sh(&format!("scxctl {command}")).ok();
        await_policy(policy);
    }
    assert_eq!(guest::enable_seq(), attachments);

    sh("dpkg --remove trimtab").ok();
    guest::await_detached();
    assert_eq!(their_files(), before);
    runs_theirs("--sched flash --mode gaming", "/opt/theirs/scx_flash --theirs");
}
