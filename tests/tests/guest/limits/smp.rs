//! With several CPUs.

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::wait_until;
use trimtab_tests::limits::{App, config};

use super::{is_untouched, use_of};
use crate::assert_near;

#[test(TWO)]
fn members_with_many_threads_share_the_budget() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    let daemon = Daemon::with_config(&config(1.2, 512, ""));
    let _tasks = [a.spin("--threads 4"), b.spin_within_limits("--threads 2")];
    wait_until("a fair split", || a.cpu_limit().min(b.cpu_limit()) > 0.5);
    let used = use_of(3.0, [a, b]);
    assert_near("both", used[0] + used[1], 1.15, 0.25);
    assert_near("one's share", used[0] / (used[0] + used[1]), 0.5, 0.1);
    daemon.stop();
    assert!(app.members.iter().all(is_untouched));
}
