//! The leader's copy of the cluster, kept by watches and by the answers to its own writes.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use tokio::time::Instant;

use super::plan::Seen;
use super::pods::Placed;
use crate::api::{Budget, BudgetLease};

/// A listing replaces the copy only once it is whole.
struct Listing<T> {
    items: BTreeMap<String, T>,
    next: BTreeMap<String, T>,
    is_whole: bool,
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), next: BTreeMap::new(), is_whole: false }
    }
}

pub fn key_of(object: &impl ResourceExt) -> String {
    object
        .namespace()
        .map_or(object.name_any(), |namespace| format!("{namespace}/{}", object.name_any()))
}

impl<T> Listing<T> {
    /// `keep` has the earlier copy too. Says whether `is_same` found a difference.
    fn hear<K: ResourceExt>(
        &mut self,
        event: Event<K>,
        keep: impl Fn(K, Option<&T>) -> Option<T>,
        is_same: impl Fn(&T, &T) -> bool,
    ) -> bool {
        match event {
            Event::Init => self.next.clear(),
            Event::InitApply(object) => {
                let key = key_of(&object);
                self.next.extend(keep(object, self.items.get(&key)).map(|item| (key, item)));
            }
            Event::InitDone => {
                (self.items, self.is_whole) = (std::mem::take(&mut self.next), true);
                return true;
            }
            Event::Apply(object) => {
                let key = key_of(&object);
                let Some(item) = keep(object, self.items.get(&key)) else {
                    return self.items.remove(&key).is_some();
                };
                let is_new = !self.items.get(&key).is_some_and(|old| is_same(old, &item));
                self.items.insert(key, item);
                return is_new;
            }
            Event::Delete(object) => return self.items.remove(&key_of(&object)).is_some(),
        }
        false
    }
}

#[derive(Clone)]
struct Tracked {
    lease: BudgetLease,
    renewed_at: Instant,
}

#[derive(Default)]
pub struct View {
    pods: Listing<Placed>,
    budgets: Listing<Budget>,
    leases: Listing<Tracked>,
    /// A pod or a budget's spec has changed.
    pub reshuffled: bool,
}

fn track(mut lease: BudgetLease, old: Option<&Tracked>) -> Option<Tracked> {
    lease.metadata.managed_fields = None;
    let old = old.filter(|old| old.lease.uid() == lease.uid());
    // The watch can be behind the answer to a write of ours.
    if let Some(newer) = old.filter(|old| old.lease.metadata.generation > lease.metadata.generation)
    {
        return Some(newer.clone());
    }
    let renewal = |lease: &BudgetLease| lease.status.as_ref().map(|status| status.renewal);
    let unrenewed = old.filter(|old| renewal(&old.lease) == renewal(&lease));
    Some(Tracked { renewed_at: unrenewed.map_or_else(Instant::now, |old| old.renewed_at), lease })
}

impl View {
    pub fn is_whole(&self) -> bool {
        self.pods.is_whole && self.budgets.is_whole && self.leases.is_whole
    }

    pub fn hear_pod(&mut self, event: Event<Pod>) {
        self.reshuffled |= self.pods.hear(event, |pod, _| Placed::of(pod), PartialEq::eq);
    }

    pub fn hear_budget(&mut self, event: Event<Budget>) {
        self.reshuffled |=
            self.budgets.hear(event, |budget, _| Some(budget), |old, new| old.spec == new.spec);
    }

    pub fn hear_lease(&mut self, event: Event<BudgetLease>) {
        self.leases.hear(event, track, |_, _| true);
    }

    pub fn pods(&self) -> impl Iterator<Item = &Placed> {
        self.pods.items.values()
    }

    pub fn budgets(&self) -> &BTreeMap<String, Budget> {
        &self.budgets.items
    }

    /// A node times its lease from before it asked, and this from after it was answered. The tenth on
    /// top is for clocks that run at different rates, and for the node to lower its limits.
    pub fn leases(&self) -> BTreeMap<String, Seen<'_>> {
        let seen = |Tracked { lease, renewed_at }: &Tracked| {
            let duration = Duration::from_secs(lease.spec.duration_seconds.into());
            renewed_at.elapsed() > duration + duration / 10 + Duration::from_secs(1)
        };
        self.leases
            .items
            .iter()
            .map(|(node, it)| (node.clone(), Seen::new(&it.lease, seen(it))))
            .collect()
    }
}
