//! `trimtab advise`.

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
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
    let mut server = std::net::TcpStream::connect("127.0.0.1:11211").unwrap();
    while advice.exited().is_none() {
        std::io::Write::write_all(&mut server, b"stats settings\r\n").unwrap();
        assert!(std::io::Read::read(&mut server, &mut [0; 8192]).unwrap() > 0);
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

    write("/tmp/advice.toml", config);
    let checked: Value = sh("trimtab check --json /tmp/advice.toml").json();
    let [params, apps] = [&checked["sched"]["params"], &checked["limits"]["app"]];
    assert_eq!([&params["latency"][0], &params["batch"][0]], ["cache.service", "build"]);
    assert_eq!(apps.as_array().unwrap().len(), 2);
    assert!(guest::scheduler().is_none() && build.get("cpu.max").starts_with("max"));
}
