//! Node, the JVM and Go size themselves as they would under a member's allowance.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::sh;
use trimtab_tests::limits::{App, config};

/// Each prints what it has made of its limits.
const RUNTIMES: [&str; 3] = [
    "node -p 'require(\"v8\").getHeapStatistics().heap_size_limit'",
    "java -XX:+PrintFlagsFinal -version",
    "go-procs",
];

fn run(member: &Cgroup, line: &str) -> String {
    let said = sh(&member.enter(line)).ok();
    let flags = [" MaxHeapSize ", " ParallelGCThreads ", " CICompilerCount "];
    said.lines()
        .filter(|it| !it.contains('=') || flags.iter().any(|flag| it.contains(flag)))
        .collect()
}

fn sizes(member: &Cgroup, ready: impl Fn()) -> [String; 3] {
    RUNTIMES.map(|line| {
        ready();
        run(member, line)
    })
}

#[test(RUNTIMES)]
fn each_sizes_itself_as_under_the_original_limit_or_else_the_budget() {
    let app = App::new(["declared", "idle"]);
    let [declared, idle] = &app.members;
    let unlimited = sizes(idle, || {});
    declared.set("cpu.max", "300000");
    declared.set("memory.max", "1G");
    let expected = sizes(declared, || {});
    println!("{expected:?}");
    assert!(expected.iter().zip(&unlimited).all(|(a, b)| a != b), "{unlimited:?}");

    let daemon = Daemon::with_config(&config(4.0, 1536, ""));
    assert_eq!(sizes(declared, || app.await_shrunk()), expected);
    daemon.reload(&config(3.0, 1024, "")).ok();
    assert_eq!(sizes(idle, || app.await_shrunk()), expected);
    for (line, expected) in RUNTIMES.iter().zip(&expected) {
        assert_eq!(&run(&Cgroup::new("shop/new"), line), expected);
    }
    daemon.stop();
}
