//! The commands that look at a running daemon, and other people's tools.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{CONFIG, Daemon, sched};
use trimtab_tests::guest::{self, AS_NOBODY, Process, read, sh, wait_for, wait_until};

use crate::spin;

/// A name that would clear the screen.
const HOSTILE: &str = "e\x1b[2Jvil";

#[test(TWO_MORE)]
fn bpftool_shows_programs_plans_and_counters_by_name() {
    let daemon = Daemon::shared(&sched("shinjuku", ""));
    let dump = |map: &str| {
        sh(&format!("bpftool map dump pinned /sys/fs/bpf/trimtab/{map}")).json::<Vec<Value>>()
    };
    let slot = dump("sched_enclaves")[0]["value"]["slot"].as_u64().unwrap() as usize;
    let plan = dump("sched_plans")[slot]["value"].take();
    assert_eq!(
        [&plan["policy"], &plan["classes"][0]["name"], &plan["classes"][0]["order"]],
        ["shinjuku", "requests", "TT_ORDER_LEAST_SERVICE"]
    );
    assert_eq!(plan["classes"][0]["slice_ns"], 30_000);
    assert!(
        dump("sched_stats").iter().any(|cpu| cpu["value"]["plan_dispatches"].as_u64() > Some(0))
    );
    assert!(sh("bpftool prog").ok().contains("name trimtab_dispatch"));
    assert!(sh("bpftool struct_ops").ok().contains("trimtab_ops"));
    daemon.finish();
}

#[test(TWO_MORE)]
fn the_bpftrace_scripts_report() {
    let batch = Cgroup::new("batch");
    let daemon = Daemon::shared(&sched("slo", "params = { batch = 'batch' }"));
    let _tasks =
        [batch.spin("--cpus 1 --name sluggard"), spin("--cpus 1 --nap-us 5000 --name sleeper")];
    let trace = |script: &str, options: &str| {
        sh(&format!("bpftrace {options} -e \"$(cat /usr/local/bin/{script}; echo 'interval:s:2 {{ exit(); }}')\"")).ok()
    };

    let latency = trace("runqlat.bt", "");
    assert!(
        latency.contains("@us_by_class[1]") && latency.contains("@us_by_class[2]"),
        "{latency}"
    );
    let preemptions = trace("preemptions.bt", "");
    assert!(
        preemptions
            .lines()
            .any(|line| line.starts_with("@preempted_by[sluggard") && line.contains("sleeper")),
        "{preemptions}"
    );
    daemon.swap("puppet act=misplace cgroups=batch").ok();
    let refusals = trace("refusals.bt", &format!("-p {}", daemon.process.pid()));
    assert!(refusals.contains("@refused[affinity, "), "{refusals}");
    daemon.finish();
}

#[test(TWO_MORE)]
fn top_draws_in_a_terminal_and_leaves_it_as_it_was() {
    let (web, hostile) = (Cgroup::new("web").with("cpu.max", "30000 100000"), Cgroup::new(HOSTILE));
    let daemon = Daemon::shared(&sched("slo", "params = { latency = 'web' }"));
    let _tasks = [web.spin(""), hostile.spin("--nap-us 1000")];
    sh("tmux new-session -d -x 120 -y 30 'trimtab top; echo ended $?; stty -a; sleep 600'").ok();
    let screen = |wanted: &[&str]| {
        wait_for(&format!("{wanted:?}"), || {
            Some(sh("tmux capture-pane -p").ok())
                .filter(|screen| wanted.iter().all(|text| screen.contains(text)))
        })
    };

    let drawn = screen(&["sched: slo", "P99", "latency", "/web", r"/e\u{1b}[2Jvil"]);
    let row: Vec<&str> =
        drawn.lines().find(|line| line.contains("/web")).unwrap().split_whitespace().collect();
    assert!((10.0..50.0).contains(&row[2].parse::<f64>().unwrap()) && row[4] == "30", "{drawn}");
    daemon.swap("fair").ok();
    screen(&["sched: fair"]);
    sh("tmux resize-window -x 20 -y 4; tmux resize-window -x 120 -y 30").ok();
    daemon.swap("shinjuku").ok();
    screen(&["sched: shinjuku"]);
    sh("tmux send-keys q").ok();
    screen(&["ended 0", " icanon"]);
    sh("tmux kill-server").ok();
    assert_eq!(sh("trimtab top --once --json").json::<Value>()[1]["title"], "cgroups");
    daemon.finish();
}

#[test(TWO_MORE)]
fn why_and_check_explain_cgroups_and_keep_their_names_as_text() {
    let (_shop, hostile) = (Cgroup::new("shop"), Cgroup::new(&format!("shop/{HOSTILE}")));
    let enclave = "[[sched.enclave]]\nname = 'shop'\ncpus = '1'\ncgroups = ['/shop/*', 'absent']\npolicy = 'fifo'";
    let daemon =
        Daemon::shared(&sched("slo", &format!("params = {{ batch = 'shop' }}\n{enclave}")));
    let task = hostile.spin(&format!("--nap-us 1000 --name '{HOSTILE}'"));
    task.await_cpu_time(0.02);

    let why = sh(&format!("trimtab why '{}'", hostile.folder)).ok();
    for words in [
        "runs in the enclave shop, under fifo",
        "pattern shop/* covers it",
        r"(e\u{1b}[2Jvil) ran on CPU 1",
    ] {
        assert!(why.contains(words), "{why}");
    }
    assert!(sh("trimtab why shop").ok().contains("is in the class batch"));
    sh("trimtab why nowhere").refused("there is no cgroup nowhere");
    let check = sh(&format!("{AS_NOBODY} trimtab check --live {CONFIG}")).ok();
    assert!(
        check.contains(r"#   /shop/e\u{1b}[2Jvil")
            && check.contains("absent matches nothing yet")
            && check.contains("top: class batch: shop"),
        "{check}"
    );
    assert!(!(why + &check + &sh("trimtab why --json 'shop/*'").ok()).contains('\x1b'));
    daemon.finish();
}

#[test(TWO_MORE)]
fn metrics_are_off_until_asked_for_and_then_on_loopback() {
    let scrape = || {
        let mut socket = TcpStream::connect("127.0.0.1:9477").ok()?;
        let mut reply = String::new();
        socket
            .write_all(b"GET /metrics HTTP/1.1\r\n\r\n")
            .and_then(|()| socket.read_to_string(&mut reply))
            .ok()
            .map(|_| reply)
    };
    let listening = || sh("ss -Hltn | awk '{ print $4 }'").ok();
    let daemon = Daemon::testbed(&sched("fair", ""));
    assert_eq!(listening(), "");
    daemon.reload(&sched("fair", "[metrics]")).ok();
    assert_eq!(listening(), "127.0.0.1:9477\n");
    let text = scrape().unwrap();
    assert!(
        text.contains("trimtab_sched_fallback_active{enclave=\"top\"} 0")
            && text.contains("trimtab_sched_wait_seconds_bucket{le=\"+Inf\""),
        "{text}"
    );

    let _task = spin("--nap-us 1000");
    daemon.swap("puppet act=panic").ok();
    wait_until("the fallback to show", || {
        scrape().unwrap().contains("trimtab_sched_fallback_active{enclave=\"top\"} 1")
    });
    guest::write("/proc/sysrq-trigger", "S");
    wait_until("the ejection to show", || {
        scrape().unwrap().contains("trimtab_sched_ejections_total{} 1")
    });
    daemon.reload(&sched("fair", "")).ok();
    wait_until("the port to close", || listening().is_empty());
    daemon.stop();
}

#[test(TWO_MORE)]
fn a_recording_replays_without_root_to_the_same_decisions() {
    let daemon = Daemon::start("fifo");
    let _task = spin("--threads 4 --nap-us 2000");
    let replay =
        |args: &str| sh(&format!("{AS_NOBODY} trimtab replay --json {args}")).json::<Value>();
    for policy in ["fifo", "tableau", "colocate", "fair"] {
        daemon.swap(policy).ok();
        sh(&format!("trimtab record --duration 500ms /tmp/{policy}.rec")).ok();
        let same = replay(&format!("/tmp/{policy}.rec"));
        assert!(
            same["events"].as_u64() > Some(100) && same["decisions"] == same["recorded_decisions"],
            "{same}"
        );
        assert_eq!((&same["differing_steps"], &same["damage"]), (&0.into(), &Value::Null));
    }
    // The events that recording a plan turned on are off again.
    let events = daemon.count("/events");
    daemon.await_count("/plan_dispatches", 100);
    assert_eq!(daemon.count("/events"), events);

    let other = replay("/tmp/fair.rec fifo");
    assert!(
        other["differing_steps"].as_u64() > Some(0) && other["decisions"].as_u64() > Some(1),
        "{other}"
    );
    assert!(sh("trimtab replay /tmp/fifo.rec fifo prestage=0").ok().contains("not the latency"));
    sh("head -c -3 /tmp/fifo.rec >/tmp/cut.rec").ok();
    let cut = replay("/tmp/cut.rec");
    assert_eq!(
        (cut["steps"].as_u64().unwrap() + 1, &cut["damage"]),
        (replay("/tmp/fifo.rec")["steps"].as_u64().unwrap(), &"it is cut short".into())
    );
    sh("trimtab record /tmp/fifo.rec").refused("exists");
    sh("trimtab replay /etc/passwd").refused("not a Trimtab recording");
    daemon.finish();
}

#[test(TWO_MORE)]
fn compare_runs_a_command_under_each_scheduler_in_turn() {
    Daemon::stop_shared();
    let workload = "sh -c 'cat /sys/kernel/sched_ext/state >>/tmp/states; echo uid: $(id -u); echo ours: $(grep -c enabled /sys/kernel/sched_ext/state)'";
    let sudo = "SUDO_UID=65534 SUDO_GID=65534";
    let report: Value = sh(&format!("{sudo} trimtab compare --json --runs 2 --policy 'shinjuku slice=1ms' --metric ours --metric uid -- {workload}")).json();
    assert_eq!(
        read("/tmp/states").lines().collect::<Vec<_>>(),
        ["disabled", "disabled", "enabled", "enabled", "disabled"]
    );
    let result = |measure: &str| -> Vec<&Value> {
        report["results"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|result| result["measure"] == measure)
            .map(|result| &result["summary"])
            .collect()
    };
    assert_eq!(
        [&result("ours")[0]["mean"], &result("ours")[1]["mean"], &result("uid")[1]["mean"]],
        [0.0, 1.0, 65534.0]
    );
    assert!(result("wall time (s)")[1]["margin_percent"].as_f64() > Some(0.0));
    sh("trimtab compare -- sh -c 'echo oops; exit 3'").refused("oops");
    sh("trimtab compare --policy fiar -- true").refused("did you mean `fair`");
    assert_eq!(guest::scheduler(), None);
}

#[test(TWO_MORE)]
fn scx_trimtab_has_the_manners_of_its_family() {
    let mut scheduler = Process::spawn("scx_trimtab --mode lowlatency --stats 0.2 2>/tmp/scx.log");
    assert!(scheduler.line().starts_with("[scx_trimtab] shinjuku | plan: "));
    assert!(guest::scheduler().unwrap().starts_with("trimtab"));
    let mut monitor = Process::spawn("scx_trimtab --monitor 0.2");
    assert!(monitor.line().starts_with("[scx_trimtab] shinjuku"));
    assert!(sh("scx_trimtab --help-stats").ok().contains("plan_dispatches"));
    for process in [&mut monitor, &mut scheduler] {
        process.signal(Signal::INT);
        assert_eq!(process.wait().code(), Some(0));
    }
    assert_eq!(guest::scheduler(), None);

    let mut ejected = Daemon::adopt("scx_trimtab");
    guest::write("/proc/sysrq-trigger", "S");
    assert_eq!(ejected.process.wait().code(), Some(1));
    assert!(ejected.log().contains("sysrq-S"));
    assert_eq!(sh("scx_trimtab --mode turbo").code, Some(2));
    sh(&format!("{AS_NOBODY} scx_trimtab")).refused("sudo");
}
