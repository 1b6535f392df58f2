//! `why`, `top` and the metrics, held against what the kernel itself says of waiting.

use rustix::process::Signal;
use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, read, sh, wait_for, wait_until};
use trimtab_tests::shape::{Link, flow, tenant};

use super::{number, under_each, verdict};
use crate::{assert_near, metrics};

/// The seconds for which its threads have waited for a CPU, by the kernel's account.
fn waited(process: &Process) -> f64 {
    let of = |tid| {
        read(&format!("/proc/{tid}/schedstat")).split(' ').nth(1).unwrap().parse::<f64>().unwrap()
    };
    process.threads().into_iter().map(of).sum::<f64>() / 1e9
}

fn metric(name: &str, cgroup: &str) -> f64 {
    let (page, series) = (metrics(), format!("trimtab_cgroup_{name}{{cgroup=\"{cgroup}\"}} "));
    page.lines()
        .find_map(|line| line.strip_prefix(&series)?.parse().ok())
        .unwrap_or_else(|| panic!("{page}"))
}

#[test(WATCH)]
fn each_neighbour_is_blamed_for_its_share_and_a_quota_for_its_own() {
    under_each("[metrics]\ncgroups = ['web', 'capped']", |_| {
        let [web, heavy, light, quiet] = ["web", "heavy", "light", "quiet"].map(Cgroup::new);
        heavy.set("cpu.weight", "300");
        let others = [heavy.spin(""), light.spin(""), quiet.spin("--nap-us 100000")];
        let victim = web.spin("");
        victim.await_cpu_time(0.3);
        victim.signal(Signal::STOP);
        let (it, truth) = (verdict("web"), waited(&victim));
        println!("{}", sh("trimtab why web").ok());
        let culprits: Vec<&Value> = it["waited_for"].as_array().unwrap().iter().collect();
        assert_eq!([&culprits[0]["cgroup"], &culprits[1]["cgroup"]], ["/heavy", "/light"]);
        assert_near(
            "the time lost to others",
            number(&it["lost"]["other_cgroups"]) / truth,
            1.0,
            0.1,
        );
        assert_near("the metric of that", metric("wait_seconds_sum", "/web") / truth, 1.0, 0.1);
        let [first, second] = [0, 1].map(|index| number(&culprits[index]["seconds"]));
        assert_near("the heavy one's share", first / (first + second), 0.75, 0.08);
        assert!(it["reason"].as_str().unwrap().contains("cpu.weight for /heavy"), "{it}");
        drop(others);

        let capped = Cgroup::new("capped").with("cpu.max", "10000 50000");
        let (_other, victim) = (light.spin(""), capped.spin(""));
        victim.await_cpu_time(0.2);
        let it = verdict("capped");
        // In each period it runs for 10 ms beside the other, and is then held for the rest.
        let (periods, quota) =
            (metric("throttled_periods_total", "/capped"), number(&it["lost"]["quota"]));
        assert!((17.0..30.0).contains(&periods), "{periods}");
        assert_near("the time held in each period", quota / periods, 0.032, 0.01);
        assert_near(
            "the metric of that",
            metric("throttled_seconds_total", "/capped") / quota,
            1.0,
            0.2,
        );
        assert!(
            number(&it["lost"]["other_cgroups"]) < 0.6 * quota
                && it["reason"].as_str().unwrap().contains("cpu.max for /capped"),
            "{it}"
        );
    });
}

#[test(WATCH)]
fn a_sample_of_very_many_short_waits_adds_up_to_the_kernels_total() {
    under_each("", |_| {
        let web = Cgroup::new("web");
        let pairs = Process::spawn(&web.enter("trimtab-load handoff --tasks 8 --seconds 1000"));
        pairs.await_cpu_time(0.3);
        pairs.signal(Signal::STOP);
        let it = verdict("web");
        assert_near(
            "the time lost to its own threads",
            number(&it["lost"]["own_threads"]) / waited(&pairs),
            1.0,
            0.15,
        );
    });
}

#[test(BLAME)]
fn memory_limits_refaults_and_shaping_are_told_apart() {
    let (_link, db) = (Link::new(1), tenant("db"));
    let daemon =
        Daemon::with_config(&(Link::STATED.to_owned() + &flow("db", "out", "rate = '2Mbit'")));
    let lost = |what: &str, cause: &str| number(&verdict(what)["lost"][cause]);
    let [tight, robbed] = ["tight", "robbed"].map(tenant);
    tight.set("memory.high", "8M");
    // The guest's disk takes none of the guest's time.
    robbed.set("io.max", &format!("{} rbps=20000000", read("/sys/block/vda/dev")));
    for (cgroup, name, chore, causes) in [
        (&tight, "tight", "true", ["memory_limits", "refaults"]),
        (
            &robbed,
            "robbed",
            "echo 4M >/sys/fs/cgroup/robbed/memory.reclaim",
            ["refaults", "memory_limits"],
        ),
    ] {
        let file = format!("/var/tmp/{name}");
        sh(&format!("dd if=/dev/zero of={file} bs=1M count=12 oflag=direct")).ok();
        let _reader = Process::spawn(&cgroup.enter(&format!("trimtab-load reread {file}")));
        let _thief =
            Process::spawn(&format!("sh -c 'while sleep 0.3; do {chore}; done 2>/dev/null'"));
        wait_until(causes[0], || lost(name, causes[0]) > 0.0);
        assert_eq!([lost(name, causes[1]), lost(name, "shaping")], [0.0; 2]);
        cgroup.set("cgroup.kill", "1");
    }
    let transfer = db.iperf("");
    wait_until("time lost to shaping", || lost("db", "shaping") > 1.0);
    assert!(sh("trimtab why db").ok().contains("higher rate for its flow"));
    drop(transfer);
    daemon.stop();
}

#[test(BLAME)]
fn why_takes_each_name_that_an_operator_has_for_a_service() {
    let id = "0123456789abcdef".repeat(4);
    let (_slice, unit) = (Cgroup::new("system.slice"), Cgroup::new("system.slice/cache.service"));
    let _container = Cgroup::new(&format!("system.slice/docker-{id}.scope"));
    let app = "[[limits.app]]\nname = 'Café shop'\ncgroups = ['system.slice/cache.*']\ncpu = '1'";
    let (daemon, task) =
        (Daemon::launch("trimtab run --observe", app), Process::spawn(&unit.enter("sleep 1000")));
    wait_until("it to start", || read(&format!("/proc/{}/comm", task.pid())) == "sleep");
    for word in ["cache", "cache.service", &task.pid().to_string(), "sleep", "'Café shop'"] {
        assert_eq!(verdict(word)["cgroups"][0], "/system.slice/cache.service", "{word}");
    }
    assert!(verdict(&id[..12])["cgroups"][0].as_str().unwrap().contains(&id));

    let odd = |byte: &str| format!("\"$(printf '/sys/fs/cgroup/caf\\{byte}')\"");
    sh(&format!("mkdir {} {}", odd("350"), odd("351"))).ok();
    assert_eq!(
        [&verdict(&odd("350"))["cgroups"][0], &verdict(r"'/caf\x{e9}'")["cgroups"][0]],
        [r"/caf\x{e8}", r"/caf\x{e9}"]
    );
    sh(&format!("rmdir {} {}", odd("350"), odd("351"))).ok();
    daemon.stop();
}

#[test(BLAME)]
fn top_sorts_by_wait_and_opens_a_cgroup() {
    let (hog, meek) = (Cgroup::new("hog").with("cpu.weight", "1000"), Cgroup::new("meek"));
    let daemon = Daemon::launch("trimtab run --observe", "");
    let _tasks = [hog.spin("--name glutton"), meek.spin("--name starveling")];
    for (sort, [first, second]) in
        [("use", ["glutton", "starveling"]), ("wait", ["starveling", "glutton"])]
    {
        let panes: Value =
            sh(&format!("trimtab top --once --json --interval 500ms --sort {sort}")).json();
        let threads = panes[1]["table"]["rows"].to_string();
        assert!(threads.find(first).unwrap() < threads.find(second).unwrap(), "{threads}");
    }
    sh("tmux new-session -d -x 120 -y 30 'trimtab top --interval 300ms'").ok();
    let screen = |wanted: &str| {
        wait_for(wanted, || Some(sh("tmux capture-pane -p").ok()).filter(|it| it.contains(wanted)))
    };
    screen("starveling");
    // The root, and then the busiest.
    sh("tmux send-keys Down Enter").ok();
    screen("/hog lost");
    sh("tmux send-keys Enter w").ok();
    screen("u sorts by use");
    sh("tmux kill-server").ok();
    daemon.stop();
}
