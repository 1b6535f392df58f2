//! Turns what was seen into a commented config.

use std::collections::BTreeSet;

use serde::Serialize;
use trimtab_policy::{Bytes, Cpus, Span};
use trimtab_subsystem::text::{json, plain, rough, size};

use super::survey::Evidence;

/// In seconds: what runs for longer than this at a time is not answering anyone.
const LONG_BURST: f64 = 0.004;
/// In CPUs: less than this is in nobody's way.
const BUSY: f64 = 0.05;
/// Of a service's own CPU time: if it waits longer than this for batch work, it should go first.
const HELD_UP: f64 = 0.05;
const CPU_MARGIN: f64 = 1.5;
const MEMORY_MARGIN: u64 = 2;
const MEMORY_STEP: u64 = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Service,
    Batch,
    Unclear,
}

/// JSON's lists of strings are TOML too, and ours spell out what would steer a terminal.
fn list(patterns: &[String]) -> String {
    json(&patterns).unwrap_or_default()
}

impl Evidence {
    /// Its CPU seconds from one sleep to the next.
    fn burst(&self) -> f64 {
        self.cpu_mean / self.wakeups_per_second
    }

    pub fn kind(&self) -> Kind {
        // A server that cannot keep up never sleeps, and a batch job may have a port for its metrics.
        let is_called =
            self.clients > 0 || (!self.ports.is_empty() && self.burst() < 25.0 * LONG_BURST);
        match self.burst() {
            _ if is_called => Kind::Service,
            // Docker and Kubernetes give small services low weights too.
            ..LONG_BURST if self.wakeups_per_second >= 5.0 => Kind::Service,
            _ if self.demoted => Kind::Batch,
            LONG_BURST.. if self.cpu_mean >= BUSY => Kind::Batch,
            _ => Kind::Unclear,
        }
    }

    /// A wildcard in a name can only be matched by another.
    fn pattern(&self) -> String {
        self.cgroup.trim_start_matches('/').replace('*', "?")
    }

    fn facts(&self) -> Vec<String> {
        let ports: Vec<String> = self.ports.iter().take(8).map(u16::to_string).collect();
        let culprits: Vec<String> = self
            .waited_for
            .iter()
            .take(3)
            .map(|it| format!("{} for {}", rough(Span((it.seconds * 1e9) as u64)), it.cgroup))
            .collect();
        let each = [
            (!ports.is_empty())
                .then(|| format!("listens on {}; connections: {}", ports.join(", "), self.clients)),
            self.demoted.then(|| "has been given a low cpu.weight".to_owned()),
            Some(match self.wakeups_per_second {
                ..2.0 => format!("used {:.2} CPUs, and hardly ever slept", self.cpu_mean),
                rate => format!(
                    "used {:.2} CPUs, and woke {rate:.0} times a second to run for {}",
                    self.cpu_mean,
                    rough(Span((self.burst() * 1e9) as u64))
                ),
            }),
            self.wait_p99_ns
                .map(|ns| format!("waited {} for a CPU at the 99th percentile", rough(Span(ns)))),
            (!culprits.is_empty()).then(|| format!("waited {}", culprits.join(", "))),
            self.throttled
                .then(|| "ran out of its cpu.max, so it may want more than it shows".to_owned()),
        ];
        each.into_iter().flatten().collect()
    }

    /// A login has a new cgroup each time, and pid 1 must not be squeezed.
    fn is_app(&self) -> bool {
        !self.cgroup.ends_with("/init.scope") && !self.cgroup.contains("/session-")
    }

    fn budget(&self, name: &str, cpus: f64) -> String {
        let cpu = Cpus::millis(
            ((self.cpu_peak_demand * CPU_MARGIN).clamp(0.5, cpus) * 10.0).ceil() as u64 * 100,
        );
        let memory = self.memory_peak.map(|peak| {
            let budget = Bytes((peak * MEMORY_MARGIN).max(1).next_multiple_of(MEMORY_STEP));
            format!("memory = \"{budget}\"  # it had {} at most\n", size(peak))
        });
        format!(
            "\n[[limits.app]]\nname = \"{name}\"\ncgroups = {}\ncpu = \"{cpu}\"  # it wanted {:.2} CPUs at most\n{}",
            list(&[self.pattern()]),
            self.cpu_peak_demand,
            memory.unwrap_or_default()
        )
    }

    /// From its cgroup's last name, and unlike those that are taken.
    fn name(&self, taken: &mut BTreeSet<String>) -> String {
        let last = self
            .cgroup
            .rsplit('/')
            .next()
            .unwrap_or_default()
            .trim_end_matches(".service")
            .trim_end_matches(".scope");
        let stem: String = last
            .chars()
            .take(32)
            .map(|c| if c.is_alphanumeric() || c == '.' { c } else { '-' })
            .collect();
        let mut names =
            [stem.clone()].into_iter().chain((2..).map(|count| format!("{stem}-{count}")));
        names.find(|name| !name.is_empty() && taken.insert(name.clone())).unwrap_or_default()
    }
}

/// The policy, and the `[sched]` section with the reason for it.
fn scheduling(all: &[Evidence], watched: Span) -> (&'static str, String) {
    let of = |kind| all.iter().filter(move |it| it.kind() == kind);
    let is_batch = |path: &str| {
        of(Kind::Batch).any(|it| format!("{path}/").starts_with(&format!("{}/", it.cgroup)))
    };
    let lost = |it: &Evidence| {
        it.waited_for.iter().filter(|it| is_batch(&it.cgroup)).map(|it| it.seconds).sum::<f64>()
    };
    let seconds = (watched.0 as f64 / 1e9).min(60.0);
    let victim = of(Kind::Service)
        .filter(|it| lost(it) > HELD_UP * it.cpu_mean * seconds)
        .max_by(|a, b| lost(a).total_cmp(&lost(b)));
    let Some(victim) = victim else {
        return ("fair", "# No service was held up by batch work, so the default policy will do.\n[sched]\npolicy = \"fair\"\n".to_owned());
    };
    let [latency, batch] = [Kind::Service, Kind::Batch]
        .map(|kind| of(kind).map(Evidence::pattern).collect::<Vec<_>>());
    let quote = |word: String| format!("'{}'", plain(&word).replace('\'', r"'\''"));
    let section = format!(
        "# {} waited {} for batch work, so this policy runs services first and batch work last.\n\
         # Each cgroup is still owed its cpu.weight, so lower that of batch work if it must give way altogether.\n\
         # To prove it first, with the daemon running:\n\
         #   trimtab trial slo {} {} --metric {}\n\
         [sched]\npolicy = \"slo\"\nparams = {{ latency = {}, batch = {} }}\n",
        plain(&victim.cgroup),
        rough(Span((lost(victim) * 1e9) as u64)),
        quote(format!("latency={}", latency.join(","))),
        quote(format!("batch={}", batch.join(","))),
        quote(format!("waits:{}", victim.cgroup)),
        list(&latency),
        list(&batch),
    );
    ("slo", section)
}

/// The policy, and the whole config.
pub fn write(all: &[Evidence], watched: Span, cpus: f64) -> (&'static str, String) {
    let mut text = format!(
        "# Drafted by `trimtab advise` from {} of watching. It knows only the load of that time.\nversion = 1\n\n",
        rough(watched)
    );
    for it in all {
        let kind = match it.kind() {
            Kind::Service => "looks like a service",
            Kind::Batch => "looks like batch work",
            Kind::Unclear => "could be either a service or batch work",
        };
        text += &format!("# {} {kind}. It\n", plain(&it.cgroup));
        text.extend(it.facts().iter().map(|fact| format!("#   - {}\n", plain(fact))));
    }
    text += if all.is_empty() { "# No cgroup below the root was busy.\n\n" } else { "\n" };
    let (policy, section) = scheduling(all, watched);
    text += &section;
    let mut taken = BTreeSet::new();
    let budgets: String = all
        .iter()
        .filter(|it| it.is_app())
        .map(|it| it.budget(&it.name(&mut taken), cpus))
        .collect();
    if !budgets.is_empty() {
        text += "\n# Each budget is 1.5 times the most CPU that was wanted, and twice the most memory that was used.\n\
                 # An app that outgrows its memory is killed, so raise or remove what your busiest day would not fit.\n[limits]\n";
    }
    (policy, text + &budgets)
}

#[cfg(test)]
mod tests {
    use trimtab_daemon::{Catalogue, Config};
    use trimtab_subsystem::control::WaitedFor;

    use super::*;

    fn seen(cgroup: &str, cpu_mean: f64, wakeups_per_second: f64) -> Evidence {
        let (cgroup, memory_peak) = (cgroup.to_owned(), Some(100 << 20));
        Evidence {
            cgroup,
            cpu_mean,
            cpu_peak_demand: cpu_mean,
            wakeups_per_second,
            memory_peak,
            ..Evidence::default()
        }
    }

    #[test]
    fn clients_count_for_more_than_bursts_and_a_port_alone_for_less() {
        let with = |ports: &[u16], clients| Evidence {
            ports: ports.iter().copied().collect(),
            clients,
            ..seen("/a", 1.0, 0.0)
        };
        assert_eq!(
            [with(&[80], 3), with(&[9100], 0), seen("/a", 0.1, 900.0), seen("/a", 0.01, 1.0)]
                .map(|it| it.kind()),
            [Kind::Service, Kind::Batch, Kind::Service, Kind::Unclear]
        );
    }

    #[test]
    fn the_draft_is_a_valid_config_whatever_the_names() {
        let odd = "/x/\"'\u{1b}\\x2d** #\u{202e}é.scope";
        let mut all = [
            seen("/a/web.service", 0.4, 2000.0),
            seen("/b/web", 2.0, 0.0),
            seen(odd, 9.0, 0.0),
            seen("/.scope", 0.1, 0.0),
        ];
        assert_eq!(write(&all, Span::secs(10), 4.0).0, "fair");
        all[0].waited_for.push(WaitedFor { cgroup: format!("{odd}/inner"), seconds: 3.0 });
        let (policy, text) = write(&all, Span::secs(10), 4.0);
        let config =
            serde_json::to_value(Config::of_text(&text, Catalogue::BUILT_IN).unwrap()).unwrap();
        assert_eq!(
            (policy, &config["sched"]["params"]["latency"]),
            ("slo", &["a/web.service"].into())
        );
        let apps = &config["limits"]["app"];
        assert_eq!([&apps[0]["memory"], &apps[1]["name"]], ["256MiB", "web-2"]);
        assert!(!text.contains(['\u{1b}', '\u{202e}']), "{text}");
    }
}
