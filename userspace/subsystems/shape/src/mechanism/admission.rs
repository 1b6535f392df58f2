//! Flows and resources as the config has them, and whether the promises fit.

use std::collections::BTreeMap;

use serde::Serialize;
use trimtab_policy::shape::Class;
use trimtab_policy::{Bytes, Pattern, Rate, Span};

use super::place::Place;
use super::profile::{Point, Profile};
use trimtab_machinery::{Error, Result};

/// One `[[shape.resource]]`. With neither of the first two amounts, its profile counts.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Resource {
    #[serde(flatten)]
    pub place: Place,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iops: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_iops: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_rate: Option<Rate>,
}

/// A flow's rate, in the unit in which it was promised.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Promise {
    /// Requests or packets a second.
    Iops(u64),
    /// Bytes a second.
    Rate(Rate),
}

/// One `[[shape.flow]]`.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Flow {
    pub name: String,
    /// All that it matches is one flow, but for what another flow matches more closely.
    pub cgroup: Pattern,
    #[serde(flatten)]
    pub place: Place,
    pub class: Class,
    #[serde(flatten)]
    pub promise: Option<Promise>,
    /// The requests that it is admitted for: their mean size, and the percentage that are reads.
    pub size: Bytes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reads: Option<u8>,
    /// For a burst flow, how many times its rate it may have, and for how long on a full credit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credit: Option<Span>,
}

impl Resource {
    pub(crate) fn is_stated(&self) -> bool {
        self.iops.is_some() || self.rate.is_some()
    }

    /// A request costs by its count or by its bytes, whichever is more.
    pub fn profile(&self) -> Profile {
        let point = |reads: u8, iops: Option<u64>, rate: Option<Rate>| {
            let size = match (iops, rate) {
                (Some(iops), Some(rate)) => (rate.0 / iops).max(1),
                (Some(_), None) => u32::MAX.into(),
                (None, _) => 1,
            };
            let per_second = iops
                .map(|iops| iops as f64)
                .into_iter()
                .chain(rate.map(|rate| rate.0 as f64 / size as f64));
            Point { size, reads, per_second: per_second.fold(f64::INFINITY, f64::min) }
        };
        let writes = point(0, self.write_iops.or(self.iops), self.write_rate.or(self.rate));
        Profile::new(vec![point(100, self.iops, self.rate), writes]).expect("the config is checked")
    }
}

impl Promise {
    /// In requests of this size.
    pub fn per_second(self, size: f64) -> f64 {
        match self {
            Self::Iops(iops) => iops as f64,
            Self::Rate(rate) => rate.0 as f64 / size,
        }
    }
}

impl Flow {
    pub(super) fn read_share(&self) -> f64 {
        f64::from(self.reads.unwrap_or(0)) / 100.0
    }

    /// The share of a resource that its promise costs, with the requests that it declares.
    pub fn cost(&self, profile: &Profile) -> f64 {
        let size = self.size.0 as f64;
        self.promise
            .map_or(0.0, |promise| promise.per_second(size) * profile.cost(size, self.read_share()))
    }

    fn refusal(&self, cost: f64, left: f64) -> String {
        let part = left.max(0.0) / cost;
        let (asked, amount) = match self.promise {
            Some(Promise::Rate(rate)) => {
                (rate.to_string(), format!("{}Kbit", (rate.0 as f64 * part / 125.0 + 1e-6).floor()))
            }
            Some(Promise::Iops(iops)) => {
                (format!("{iops} IOPS"), format!("{} IOPS", (iops as f64 * part + 1e-6).floor()))
            }
            None => Default::default(),
        };
        format!(
            "the flow `{}` is refused: {asked} at a size of {} takes {:.1}% of {}, and {:.1}% is left, which is {amount}",
            self.name,
            self.size,
            100.0 * cost,
            self.place,
            100.0 * left.max(0.0),
        )
    }
}

/// Checks one resource's flows. A failure has the flow that does not fit, with the reason.
pub fn admit<'a>(
    flows: &[&'a Flow],
    profile: Option<&Profile>,
) -> std::result::Result<(), (&'a Flow, String)> {
    for (index, flow) in flows.iter().enumerate() {
        if let Some(other) = flows[..index].iter().find(|other| other.cgroup == flow.cgroup) {
            return Err((
                flow,
                format!("the flows `{}` and `{}` overlap on {}", other.name, flow.name, flow.place),
            ));
        }
    }
    let Some(profile) = profile else { return Ok(()) };
    // Each on-demand flow must fit beside the guarantees, but they may overbook one another.
    let (guaranteed, others): (Vec<&Flow>, Vec<&Flow>) =
        flows.iter().partition(|flow| flow.class.is_guaranteed());
    let mut left = 1.0;
    for flow in guaranteed.into_iter().chain(others) {
        let cost = flow.cost(profile);
        if cost > left + 1e-9 {
            return Err((flow, flow.refusal(cost, left)));
        }
        left -= if flow.class.is_guaranteed() { cost } else { 0.0 };
    }
    Ok(())
}

/// A resource of this host with the flows that it has room for.
pub struct Admitted {
    pub(super) profile: Profile,
    pub(super) flows: Vec<Flow>,
}

/// Admits a config's flows on this host, by [`Place::canonical`].
pub fn admit_all(resources: &[Resource], flows: &[Flow]) -> Result<BTreeMap<Place, Admitted>> {
    let (mut canonical, mut by_place) = (BTreeMap::new(), BTreeMap::<Place, Vec<&Flow>>::new());
    for flow in flows {
        if !canonical.contains_key(&flow.place) {
            canonical.insert(&flow.place, flow.place.canonical()?);
        }
        by_place.entry(canonical[&flow.place].clone()).or_default().push(flow);
    }
    let declared: BTreeMap<Place, &Resource> = resources
        .iter()
        .filter(|resource| resource.is_stated())
        .filter_map(|resource| Some((resource.place.canonical().ok()?, resource)))
        .collect();
    let admit_on = |(place, flows): (Place, Vec<&Flow>)| {
        let named = &flows[0].place;
        let profile = match declared.get(&place) {
            Some(resource) => resource.profile(),
            None => Profile::read(&Profile::path(named)?)?.ok_or_else(|| {
                Error(format!(
                    "the capacity of {named} is not known; measure it with `trimtab profile {}`, or state it in a [[shape.resource]]",
                    named.interfaces().first().map_or(named.to_string(), |it| (*it).to_owned())
                ))
            })?,
        };
        admit(&flows, Some(&profile)).map_err(|(_, cause)| Error(cause))?;
        Ok((place, Admitted { profile, flows: flows.into_iter().cloned().collect() }))
    };
    by_place.into_iter().map(admit_on).collect()
}
