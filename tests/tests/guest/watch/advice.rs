//! `trimtab advise`.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{self, Process, sh, wait_until, write};

#[test(WATCH)]
fn a_server_and_batch_work_are_told_apart_and_the_draft_is_a_valid_config() {
    let [cache, build, idle] = ["cache.service", "build", "idle"].map(Cgroup::new);
    let _tasks = [
        Process::spawn(&cache.enter("memcached -u root -l 127.0.0.1 -t 1")),
        Process::spawn(&idle.enter("sleep 1000")),
    ];
    wait_until("the server", || sh("ss -Hltn").ok().contains(":11211"));
    let _hog = build.spin("--threads 2");
    let mut advice = Process::spawn("trimtab advise --json --duration 1500ms");
    let mut server = TcpStream::connect("127.0.0.1:11211").unwrap();
    while advice.exited().is_none() {
        server.write_all(b"stats settings\r\n").unwrap();
        assert!(server.read(&mut [0; 8192]).unwrap() > 0);
    }
    let advice: Value = serde_json::from_str(&advice.rest()).unwrap();
    let config = advice["config"].as_str().unwrap();
    println!("{config}");
    let kinds: Vec<String> = advice["cgroups"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["cgroup"], it["kind"]))
        .collect();
    assert!(
        kinds.len() == 2
            && kinds.contains(&r#""/build" "batch""#.into())
            && kinds.contains(&r#""/cache.service" "service""#.into())
    );
    assert!(config.contains("listens on 11211; connections: 1"));

    sh("trimtab advise --duration 25h").refused("at most a day");
    write("/tmp/advice.toml", config);
    let checked: Value = sh("trimtab check --json /tmp/advice.toml").json();
    let [params, apps] = [&checked["sched"]["params"], &checked["limits"]["app"]];
    assert_eq!([&params["latency"][0], &params["batch"][0]], ["cache.service", "build"]);
    assert_eq!(apps.as_array().unwrap().len(), 2);
    assert!(guest::scheduler().is_none() && build.get("cpu.max").starts_with("max"));
}

/// The README's, with shorter durations.
#[test(TRIALS)]
fn the_walk_through_leads_from_a_slow_service_to_a_proven_fix() {
    let _system = Cgroup::new("system.slice");
    let [cache, build] = ["system.slice/memcached.service", "build.slice"].map(Cgroup::new);
    let (_server, _hog) = (cache.memcached("127.0.0.1"), build.spin("--threads 4"));
    let mut client = guest::wait_for("the server", || TcpStream::connect("127.0.0.1:11211").ok());
    // It ends with the server.
    std::thread::spawn(move || {
        while client.write_all(b"stats settings\r\n").is_ok() && client.read(&mut [0; 8192]).is_ok()
        {
            std::thread::sleep(std::time::Duration::from_micros(300));
        }
    });
    let show = |line: &str| {
        let said = sh(line).ok();
        println!("$ {line}\n{said}");
        said
    };
    let daemon = Daemon::adopt("trimtab run --observe");
    let draft = show("trimtab advise --duration 4s | tee /tmp/advice.toml");
    assert!(draft.contains("\"slo\"") && show("trimtab why memcached").contains("/build.slice"));
    let policy = "slo latency=system.slice/memcached.service batch=build.slice";
    let verdict = show(&format!("trimtab trial {policy} --metric waits:memcached --duration 8s"));
    assert!(verdict.contains("slo is better") && guest::scheduler().is_none());
    daemon.stop();
    let daemon = Daemon::adopt("trimtab run --config /tmp/advice.toml");
    assert_eq!(daemon.status()["policy"], "slo");
    daemon.finish();
}
