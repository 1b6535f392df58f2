//! The host's files, sockets and workers, as cards use them.

mod calls;
mod files;
mod sockets;

use trimtab_tests::cards::{CALLS, Card, export};
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until};
use trimtab_tests::offload::await_engines;

#[test(CARDS)]
fn the_released_agent_runs_policies_and_status_says_what_it_cannot_serve() {
    let card = Card::new("nic");
    let link = "[limits]\n[link]\nregion = 'model:/dev/shm/nic'\n";
    let daemon = Daemon::with_config(&format!("{link}[[card]]\nname = 'nic'\n{CALLS}"));
    sh("trimtab status").refused("the card nic has no agent");
    let mut old = Process::spawn("released-agent --link file:/dev/shm/nic 2>/dev/null");
    await_engines("remote");
    wait_until("the cause", || sh("trimtab status").err.contains("it may be too old"));

    let _new = card.agent();
    assert!(old.wait().success());
    card.await_ready();
    assert!(sh("trimtab top --once").ok().contains("calls kv"));
    for (rest, words) in [
        (export("a", "user = 'root'"), "may not act as root"),
        (export("a", "user = 'nemo'"), "no user `nemo`"),
        (export("a", "").replace("/srv/a", "/srv/none"), "/srv/none is not a folder"),
    ] {
        daemon.reload(&format!("{link}{}", card.config(&rest))).refused(words);
    }
    assert!(sh("trimtab status").ok().contains("calls kv"));
    daemon.stop();
    assert_eq!(sh("ls /run/trimtab/calls-*").out, "");
}
