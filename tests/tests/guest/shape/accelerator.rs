//! A crypto engine that two tunnels share.

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::wait_until;
use trimtab_tests::shape::flow_status;
use trimtab_tests::tunnel::{TENANTS, Tunnels};

/// The device's clock is the host's, so a window in which the guest was held up is tried again.
#[test(ACCELERATOR)]
fn tenants_of_a_crypto_engine_keep_their_rates_beside_a_greedy_one() {
    let tunnels = Tunnels::open();
    let _floods = tunnels.flood();
    wait_until("the engine to be what holds them back", || {
        (0.9..1.1).contains(&tunnels.rates(2)[3])
    });
    let daemon = Daemon::with_config(&Tunnels::config());
    wait_until("the promises to hold", || {
        let shaped = tunnels.rates(3);
        println!("shaped: {shaped:.2?}");
        shaped[3] > 0.85
            && (0..2).all(|index| (shaped[index] / TENANTS[index].3 - 1.0).abs() < 0.05)
    });
    assert_eq!(flow_status("small")["notes"].to_string(), "[]");
    daemon.stop();
}
