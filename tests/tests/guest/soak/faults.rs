//! What the soak does to the host. Each fault leaves its mark for the next to meet.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rustix::process::Signal;
use serde_json::{Value, json};
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, Ran, sh, wait_for, wait_until, write};
use trimtab_tests::limits::{blank_file, lend};
use trimtab_tests::offload::{agent, await_engines, status};
use trimtab_tests::wake::{Pair, SHIM, await_hooks};
use trimtab_tests::warm;

use super::world::{ALL, WITH_ENCLAVE, World, config};
use crate::{POLICIES, pin};

pub struct Soak {
    pub agent: Option<Process>,
    pub card_agent: Process,
    pub daemon: Daemon,
    pub world: World,
    pub linked: bool,
    pub random: SmallRng,
}

type Fault = fn(&mut Soak);

pub const FAULTS: [(&str, Fault); 15] = [
    ("swaps", Soak::swap),
    ("swaps", Soak::swap),
    ("a reload", Soak::reload),
    ("a bad reload and a bad swap", Soak::blunder),
    ("a policy panics", Soak::panic),
    ("a policy's process is killed", Soak::kill_engine),
    ("the agent is killed, paused or replaced", Soak::harm_agent),
    ("a CPU goes and comes", Soak::hotplug),
    ("cgroups come and go", Soak::churn),
    ("memory pressure", Soak::squeeze),
    ("completions", Soak::complete),
    ("a cold service is drained, warmed and called", Soak::call),
    ("a workload grows", Soak::grow),
    ("a cluster lends a budget, and goes silent", Soak::lend),
    ("the card dies with a mount and calls", Soak::harm_card),
];

/// Under the faults before it, an emulated guest can be too slow for a new policy's trial.
#[track_caller]
fn answer_to(mut command: impl FnMut() -> Ran) -> Ran {
    let is_in_time = |ran: &Ran| !ran.err.contains("did not answer");
    wait_for("an answer in time", || Some(command()).filter(is_in_time))
}

#[track_caller]
fn insist(command: impl FnMut() -> Ran) {
    answer_to(command).ok();
}

impl Soak {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).unwrap()
    }

    /// Back to the first config, with every policy where it should be.
    pub fn calm(&mut self) {
        self.agent = self.agent.take().or_else(|| self.linked.then(agent));
        insist(|| self.daemon.reload(&config(self.linked, ALL, 0)));
        await_engines(if self.linked { "remote" } else { "local" });
        await_hooks();
        wait_until("every subsystem to be in force", || sh("trimtab status").code == Some(0));
    }

    fn swap_in(&self, subsystem: &str, policy: &str) {
        if !status()[subsystem].is_null() {
            insist(|| sh(&format!("trimtab swap {subsystem} {policy}")));
        }
    }

    fn swap(&mut self) {
        for (subsystem, policies) in [
            ("sched", &POLICIES[..]),
            ("limits", &["headroom", "escra"]),
            ("memtier", &["sol", "age"]),
            ("wake", &["boost", "poll"]),
            ("shape", &["arcus", "static"]),
            ("steer", &["least-loaded", "hash"]),
            ("warm", &["freshen", "on-request", "puppet"]),
            ("place", &["greedy", "solver"]),
        ] {
            let policy = self.one_of(policies);
            self.swap_in(subsystem, policy);
        }
    }

    fn reload(&mut self) {
        let on = ALL.map(|_| self.random.random_bool(0.85));
        let config = config(self.linked, on, self.random.random_range(0..3));
        insist(|| self.daemon.reload(&config));
    }

    fn blunder(&mut self) {
        let bad = config(self.linked, ALL, 1).replace("iops = 300", "iops = 30000");
        self.daemon.reload(&bad).refused("is refused");
        answer_to(|| self.daemon.swap("puppet act=panic-at-start")).refused("too soon");
    }

    fn panic(&mut self) {
        let (subsystem, policy) = self.one_of(&[
            ("sched", "puppet act=panic"),
            ("limits", "puppet act=panic"),
            ("memtier", "puppet act=panic"),
            ("shape", "puppet"),
            ("place", "puppet"),
        ]);
        let fallbacks = || status()[subsystem]["fallbacks"].as_u64();
        let before = fallbacks();
        self.swap_in(subsystem, policy);
        wait_until("the host to cover", || before.is_none() || fallbacks() > before);
    }

    fn kill_engine(&mut self) {
        // In an enclave, since emulation crawls if each switch of the host waits for a process.
        insist(|| self.daemon.reload(&config(self.linked, ALL, WITH_ENCLAVE)));
        self.swap_in("sched", "/usr/local/bin/my-policy --enclave web");
        let running = || Some(sh("pidof my-policy").out).filter(|pids| !pids.is_empty());
        // The daemon may replace a process that is slow, between the look and the kill.
        let is_killed = |pids: &String| sh(&format!("kill -KILL {pids}")).code == Some(0);
        let old = wait_for("its process to be killed", || running().filter(is_killed));
        wait_until("a new process", || running().is_some_and(|new| new != old));
    }

    fn harm_agent(&mut self) {
        let Some(mut old) = self.agent.take() else { return };
        let connections = || status()["link"]["connections"].as_u64();
        let before = connections();
        match self.one_of(&[Some(Signal::KILL), Some(Signal::STOP), None]) {
            Some(signal) => {
                old.signal(signal);
                wait_until("the host to take over", || {
                    !status().to_string().contains("\"remote\"")
                });
                drop(old);
                self.agent = Some(agent());
            }
            None => {
                self.agent = Some(agent());
                assert!(old.wait().success());
            }
        }
        wait_until("the new agent", || connections() > before);
    }

    fn hotplug(&mut self) {
        for online in ["0", "1"] {
            let attachment = trimtab_tests::guest::enable_seq();
            write("/sys/devices/system/cpu/cpu1/online", online);
            wait_until("the scheduler to come back", || {
                trimtab_tests::guest::enable_seq() > attachment
                    && self.daemon.status()["state"] == "attached"
            });
        }
    }

    fn churn(&mut self) {
        let jobs = (0..self.random.random_range(2..8)).map(|number| {
            let group = Cgroup::new(&format!("shop/job {number}"));
            (Process::spawn(&group.enter("sh -c 'while :; do sleep 0.05; done'")), group)
        });
        let jobs: Vec<_> = jobs.collect();
        jobs.iter().for_each(|(job, _)| job.await_cpu_time(0.002));
        for subsystem in ["warm", "place"] {
            let has_them = |it: &Value| it.is_null() || it.to_string().contains("job 1");
            wait_until("it to follow the jobs", || has_them(&status()[subsystem]));
        }
    }

    fn squeeze(&mut self) {
        let (act, member) = (self.random.random_range(0..4), self.random.random_range(0..2));
        let (member, outsider) = (&self.world.app.members[member], &self.world.outsider);
        match act {
            0 => assert!(member.allocator("120").allocate().is_some()),
            1 => assert!(outsider.allocator("48 --small").allocate().is_some()),
            2 => {
                let file = blank_file("backup", 100);
                sh(&member.enter(&format!("dd if={file} of=/dev/null bs=1M"))).ok();
            }
            // It fails when it cannot find that much.
            _ => _ = std::fs::write("/sys/fs/cgroup/memory.reclaim", "64M"),
        }
    }

    fn call(&mut self) {
        self.calm();
        self.world.app.members[1].chill();
        sh("trimtab drain shop/web && trimtab drain shop/web --undo").ok();
        // It may lack the room, after a squeeze.
        sh("trimtab warm shop/web --within 2s");
        assert_eq!(warm::call(8080).len(), 1);
    }

    fn grow(&mut self) {
        self.calm();
        let db = &self.world.app.members[0];
        let threads = db.spin("--threads 3 --nap-us 2000");
        threads.await_cpu_time(0.5);
        wait_until("it to be placed", || !db.get("cpuset.cpus").is_empty());
    }

    fn lend(&mut self) {
        self.calm();
        let pod = Cgroup::new("pod");
        let _task = pod.spin("--burst-us 1000");
        let share = json!({ "name": "shop/pod", "members": [{ "cgroups": ["pod"] }], "cpu": "300m", "cpu_floor": "100m" });
        lend(&[&share], "1h");
        wait_until("its share", || (0.15..=0.3).contains(&pod.cpu_limit()));
        lend(&[&share], "1s");
        wait_until("its floor", || pod.cpu_limit() <= 0.1);
        lend(&[], "0s");
        wait_until("its own limit", || pod.get("cpu.max").starts_with("max"));
    }

    fn harm_card(&mut self) {
        self.calm();
        let card = &self.world.card;
        let _mount = card.mount("docs");
        sh("cmp /mnt/docs/copyright /usr/share/doc/bash/copyright").ok();
        let line = "trimtab-load calls 127.0.0.1:50051 --rate 20 --seconds 3 >/dev/null 2>&1";
        let _client = Process::spawn(&card.enter(line));
        let served = || card.status()["services"][1]["sent_bytes"].as_u64();
        let before = served();
        wait_until("a call", || served() != before);
        self.card_agent = card.agent();
        wait_until("the mount to fail", || sh("cat /mnt/docs/copyright").code != Some(0));
    }

    fn complete(&mut self) {
        wait_until("the CPU", || pin(self.world.interrupted.pid(), &[1]).is_ok());
        let prefix = self.one_of(&["", SHIM]);
        let line = format!("{prefix} ibv_rc_pingpong -e -d rxe0 -g 1 -s 64 -n 50");
        assert!(Pair::listen(&line).run().contains("50 iters"));
    }
}
