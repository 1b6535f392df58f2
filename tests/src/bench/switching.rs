//! What a context switch costs.

use super::{EEVDF, Table, field, load, under};

fn handoff(tasks: u32) -> f64 {
    load(&format!("handoff --tasks {tasks} --seconds {}", if tasks > 1000 { 1.0 } else { 0.2 }))
}

pub fn run() {
    let table = Table::new(
        "A futex hand-off between two threads, instruction-counted",
        &["Scheduler", "µs", "Against EEVDF"],
    );
    let kernel = handoff(2);
    for scheduler in field(&["fair", "shinjuku", "fifo"]) {
        table.row(
            scheduler,
            under(scheduler, || handoff(2))
                .map(|cost| vec![format!("{cost:.2}"), format!("{:.2}x", cost / kernel)]),
        );
    }

    let table = Table::new(
        "Pre-staging: hand-offs among 16 pairs under fifo, instruction-counted",
        &["Staged", "µs", "Throughput"],
    );
    let mut unstaged = None;
    for depth in [0, 1, 4] {
        let cost = under(&format!("fifo prestage={depth}"), || handoff(32));
        let gain = |cost: f64| 100.0 * (*unstaged.get_or_insert(cost) / cost - 1.0);
        table.row(
            &depth.to_string(),
            cost.zip(cost.map(gain))
                .map(|(cost, gain)| vec![format!("{cost:.2}"), format!("{gain:+.0}%")]),
        );
    }

    let table = Table::new(
        "A hand-off among many tasks, half of them runnable, instruction-counted",
        &["Scheduler", "100, µs", "10,000, µs", "Growth"],
    );
    for scheduler in [EEVDF, "fair", "shinjuku", "fifo"] {
        let costs = under(scheduler, || [handoff(100), handoff(10_000)]);
        table.row(
            scheduler,
            costs.map(|[few, many]| {
                vec![
                    format!("{few:.2}"),
                    format!("{many:.2}"),
                    format!("{:+.0}%", 100.0 * (many / few - 1.0)),
                ]
            }),
        );
    }
}
