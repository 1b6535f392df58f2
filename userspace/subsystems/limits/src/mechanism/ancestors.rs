//! Limits above the members, which can bind before any of ours does.

use std::collections::BTreeMap;

use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::files::{self, finite};
use trimtab_machinery::cgroups::Cgroup;

/// Use within this share of a limit counts as being held by it. `cpu.stat` cannot say, since its
/// count of throttled periods stops under sched_ext.
const AT_LIMIT: f64 = 0.9;

struct Ancestor {
    cgroup: Cgroup,
    cpu_time: Option<(Time, Span)>,
    binding: Vec<String>,
}

#[derive(Default)]
pub struct Ancestors(BTreeMap<String, Ancestor>);

impl Ancestors {
    pub fn follow<'a>(&mut self, members: impl Iterator<Item = &'a Cgroup>) {
        let mut earlier = std::mem::take(&mut self.0);
        for member in members {
            if member.path.rsplit_once('/').is_none_or(|(parent, _)| self.0.contains_key(parent)) {
                continue;
            }
            for cgroup in member.lineage().into_iter().skip(1) {
                let known = earlier.remove(&cgroup.path).filter(|known| known.cgroup == cgroup);
                let path = cgroup.path.clone();
                let new = Ancestor { cgroup, cpu_time: None, binding: Vec::new() };
                self.0.entry(path).or_insert(known.unwrap_or(new));
            }
        }
    }

    pub fn measure(&mut self, now: Time) {
        for (path, Ancestor { cgroup, cpu_time, binding }) in &mut self.0 {
            binding.clear();
            let (quota, period) = files::cpu_max(cgroup);
            let limit = finite(quota).map(|quota| Cpus::of(Span(quota), Span(period)));
            let total = limit.and_then(|_| cgroup.usage_usec()).map(Span::micros);
            let before = std::mem::replace(cpu_time, total.map(|total| (now, total)));
            if let (Some(limit), Some(total), Some((at, before))) = (limit, total, before)
                && Cpus::of(total - before, now - at) >= limit * AT_LIMIT
            {
                binding.push(format!(
                    "cpu.max of {path} binds first: it allows {limit:.2} CPU in all"
                ));
            }
            for file in ["memory.high", "memory.max"] {
                if let Some(limit) = finite(files::bytes_in(cgroup, file)).map(Bytes)
                    && finite(files::bytes_in(cgroup, "memory.current"))
                        .is_some_and(|used| Bytes(used) >= limit * AT_LIMIT)
                {
                    binding
                        .push(format!("{file} of {path} binds first: it allows {limit:.1} in all"));
                }
            }
        }
    }

    /// Those that bind now, above this path or anywhere.
    pub fn binding(&self, above: Option<&str>) -> impl Iterator<Item = &String> {
        let relevant =
            move |ancestor: &&Ancestor| above.is_none_or(|path| ancestor.cgroup.holds(path));
        self.0.values().filter(relevant).flat_map(|ancestor| &ancestor.binding)
    }
}
