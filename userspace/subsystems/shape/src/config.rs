//! The `[shape]` section.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::mechanism::{
    Admitted, Flow, MAX_FLOWS, MAX_RESOURCES, Place, Promise, Resource, admit, admit_all,
};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::shape::{Class, Shape, Terms};
use trimtab_policy::{Bytes, Entry, Pattern, Rate, Span, did_you_mean};

use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, check_name, number, within};

const CLASSES: [(&str, Class); 5] = [
    ("guaranteed", Class::Guaranteed),
    ("reserved", Class::Reserved),
    ("on-demand", Class::OnDemand),
    ("burst", Class::Burst),
    ("opportunistic", Class::Opportunistic),
];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub choice: Choice,
    #[serde(rename = "resource", skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<WholeResource>,
    #[serde(rename = "flow", skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<WholeFlow>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct WholeResource {
    #[serde(flatten)]
    resource: Resource,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    interfaces: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct WholeFlow {
    #[serde(flatten)]
    pub flow: Flow,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    latency: Option<Span>,
}

impl Config {
    pub fn admit(&self) -> trimtab_machinery::Result<BTreeMap<Place, Admitted>> {
        let resources: Vec<Resource> =
            self.resources.iter().map(|it| it.resource.clone()).collect();
        admit_all(&resources, &Vec::from_iter(self.flows.iter().map(|it| it.flow.clone())))
    }

    /// By flow.
    pub fn terms(&self) -> BTreeMap<String, Terms> {
        let of = |it: &WholeFlow| {
            let mut terms = Terms::default();
            (terms.weight, terms.latency) = (it.weight.unwrap_or(terms.weight), it.latency);
            (it.flow.name.clone(), terms)
        };
        self.flows.iter().map(of).collect()
    }
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [shape] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    resource: Vec<Spanned<WrittenResource>>,
    #[serde(default)]
    flow: Vec<WrittenFlow>,
}

type Maybe<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[shape.resource]] section")]
struct WrittenResource {
    accelerator: Maybe<String>,
    interfaces: Maybe<Vec<String>>,
    device: Maybe<String>,
    interface: Maybe<String>,
    #[serde(default, deserialize_with = "number")]
    iops: Maybe<u64>,
    rate: Maybe<Rate>,
    #[serde(default, deserialize_with = "number")]
    write_iops: Maybe<u64>,
    write_rate: Maybe<Rate>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[shape.flow]] section")]
struct WrittenFlow {
    name: Spanned<String>,
    cgroup: Spanned<Pattern>,
    device: Maybe<String>,
    interface: Maybe<String>,
    #[serde(default, deserialize_with = "number")]
    iops: Maybe<u64>,
    rate: Maybe<Rate>,
    class: Maybe<String>,
    size: Maybe<Bytes>,
    #[serde(default, deserialize_with = "number")]
    reads: Maybe<u8>,
    #[serde(default, deserialize_with = "number")]
    peak: Maybe<f64>,
    credit: Maybe<Span>,
    accelerator: Maybe<String>,
    #[serde(default, deserialize_with = "number")]
    weight: Maybe<u32>,
    latency: Maybe<Span>,
}

fn iops(written: Maybe<u64>) -> Result<Option<u64>, Mistake> {
    within(written, 2..=1_000_000_000)
}

fn rate(written: Maybe<Rate>) -> Result<Option<Rate>, Mistake> {
    within(written, Rate(8000)..=Rate(1_250_000_000_000))
}

/// Fails if a key is there that should not be.
fn forbid<T>(key: &Maybe<T>, cause: &str) -> Result<(), Mistake> {
    key.as_ref().map_or(Ok(()), |key| Err(Mistake::at(key, cause)))
}

pub fn is_interface_name(name: &str) -> bool {
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || "/:".contains(c);
    (1..16).contains(&name.len()) && !name.contains(is_odd) && !matches!(name, "." | "..")
}

/// `None` if it has neither.
fn place(device: &Maybe<String>, interface: &Maybe<String>) -> Result<Option<Place>, Mistake> {
    match (device, interface) {
        (Some(_), Some(second)) => {
            Err(Mistake::at(second, "give a device or an interface, not both"))
        }
        (Some(path), None) if !path.get_ref().trim().starts_with('/') => {
            Err(Mistake::at(path, "give a device's whole path, as in \"/dev/nvme0n1\""))
        }
        (Some(path), None) => Ok(Some(Place::Device(path.get_ref().trim().into()))),
        (None, Some(name)) if !is_interface_name(name.get_ref().trim()) => {
            Err(Mistake::at(name, "this is no interface's name; `ip link` lists them"))
        }
        (None, name) => {
            Ok(name.as_ref().map(|name| Place::Interface(name.get_ref().trim().to_owned())))
        }
    }
}

impl WrittenResource {
    /// `None` if it is no accelerator.
    fn accelerator(&self) -> Result<Option<Place>, Mistake> {
        let Some(name) = &self.accelerator else {
            return forbid(&self.interfaces, "only an accelerator has `interfaces`").map(|()| None);
        };
        check_name(name, "an accelerator")?;
        forbid(&self.device, "give a device or an accelerator, not both")?;
        forbid(&self.interface, "an accelerator has a list, as in interfaces = [\"ipsec0\"]")?;
        let missing = || {
            Mistake::at(
                name,
                "an accelerator needs `interfaces`: the IPsec ones through which it is used",
            )
        };
        let list =
            self.interfaces.as_ref().filter(|it| !it.get_ref().is_empty()).ok_or_else(missing)?;
        let names: Vec<String> = list.get_ref().iter().map(|it| it.trim().to_owned()).collect();
        if names.len() > MAX_RESOURCES || BTreeSet::from_iter(&names).len() < names.len() {
            return Err(Mistake::at(
                list,
                format!("name each interface once, and at most {MAX_RESOURCES}"),
            ));
        }
        match names.iter().find(|it| !is_interface_name(it)) {
            Some(odd) => Err(Mistake::at(
                list,
                format!("{odd:?} is no interface's name; `ip link` lists them"),
            )),
            None => Ok(Some(Place::accelerator(name.get_ref(), &names))),
        }
    }

    fn check(written: Spanned<Self>, earlier: &[Resource]) -> Result<Resource, Mistake> {
        let (span, written) = (written.span(), written.into_inner());
        let wrong = |cause: &str| Mistake(span.clone(), cause.to_owned());
        let place = (written.accelerator()?.or(place(&written.device, &written.interface)?))
            .ok_or_else(|| {
                wrong("a resource needs a `device`, an `interface` or an `accelerator`")
            })?;
        if earlier.len() == MAX_RESOURCES {
            return Err(wrong(&format!("there can be at most {MAX_RESOURCES} resources")));
        }
        if earlier.iter().any(|other| {
            other.place == place
                || other.place.engine().is_some_and(|it| Some(it) == place.engine())
        }) {
            return Err(wrong(&format!("{place} is stated twice")));
        }
        if written.iops.is_none() && written.rate.is_none() && place.engine().is_none() {
            return Err(wrong(
                "a resource needs `iops`, `rate` or both; leave it out to use its profile",
            ));
        }
        if written.device.is_none() {
            forbid(&written.write_iops, "an interface has only `iops` and `rate`")?;
            forbid(&written.write_rate, "an interface has only `iops` and `rate`")?;
        }
        Ok(Resource {
            place,
            iops: iops(written.iops)?,
            rate: rate(written.rate)?,
            write_iops: iops(written.write_iops)?,
            write_rate: rate(written.write_rate)?,
        })
    }
}

impl WrittenFlow {
    fn class(&self) -> Result<Class, Mistake> {
        let Some(written) = &self.class else { return Ok(Class::Reserved) };
        let word = written.get_ref().trim().to_lowercase().replace(['_', ' '], "-");
        let found = CLASSES.iter().find(|(name, _)| *name == word);
        found.map(|(_, class)| *class).ok_or_else(|| {
            let advice = did_you_mean(written.get_ref(), &CLASSES.map(|(name, _)| name));
            Mistake::at(written, format!("there is no class `{}`; {advice}", written.get_ref()))
        })
    }

    fn place(&self, resources: &[Resource]) -> Result<Place, Mistake> {
        let usual = place(&self.device, &self.interface)?;
        let Some(name) = &self.accelerator else {
            let missing = || {
                Mistake::at(
                    &self.name,
                    "a flow needs a `device`, an `interface` or an `accelerator`",
                )
            };
            let usual = usual.ok_or_else(missing)?;
            let is_its = |it: &&Resource| {
                usual.interfaces().iter().any(|name| it.place.interfaces().contains(name))
            };
            return match resources.iter().filter(is_its).find_map(|it| it.place.engine()) {
                Some(engine) => Err(Mistake::at(
                    &self.name,
                    format!("{usual} is the accelerator {engine}'s; name that"),
                )),
                None => Ok(usual),
            };
        };
        if usual.is_some() {
            return Err(Mistake::at(
                name,
                "give only one of `device`, `interface` and `accelerator`",
            ));
        }
        let found = resources.iter().find(|it| it.place.engine() == Some(name.get_ref()));
        let cause = format!("no [[shape.resource]] has the accelerator `{}`", name.get_ref());
        found.map(|it| it.place.clone()).ok_or_else(|| Mistake::at(name, cause))
    }

    fn check(self, resources: &[Resource]) -> Result<WholeFlow, Mistake> {
        check_name(&self.name, "a flow")?;
        let (class, place) = (self.class()?, self.place(resources)?);
        if ![Class::Guaranteed, Class::Opportunistic].contains(&class) {
            forbid(&self.weight, "only a guaranteed or an opportunistic flow has a weight")?;
        }
        let is_disk = self.device.is_some();
        if !is_disk {
            forbid(&self.reads, "only a disk has reads")?;
        }
        if class != Class::Burst {
            forbid(&self.peak, "only a burst flow has a peak; add class = \"burst\"")?;
            forbid(&self.credit, "only a burst flow has credit; add class = \"burst\"")?;
        }
        if self.iops.is_some() {
            forbid(
                &self.rate,
                "give `iops` or `rate`, not both; `size` says how large the requests are",
            )?;
        }
        let promise = iops(self.iops)?.map(Promise::Iops).or(rate(self.rate)?.map(Promise::Rate));
        if promise.is_none() && class != Class::Opportunistic {
            return Err(Mistake::at(
                &self.name,
                "a flow needs `iops` or `rate`, unless its class is \"opportunistic\"",
            ));
        }
        let usual = match promise {
            _ if !is_disk => Bytes(1514),
            Some(Promise::Rate(_)) => Bytes::kib(64),
            _ => Bytes::kib(4),
        };
        let is_burst = class == Class::Burst;
        let flow = Flow {
            name: self.name.into_inner(),
            cgroup: self.cgroup.into_inner(),
            place,
            class,
            promise,
            size: within(self.size, Bytes(64)..=Bytes::mib(64))?.unwrap_or(usual),
            reads: within(self.reads, 0..=100)?.or(is_disk.then_some(100)),
            peak: within(self.peak, 1.1..=100.0)?.or(is_burst.then_some(2.0)),
            credit: within(self.credit, Span::millis(500)..=Span::secs(86400))?
                .or(is_burst.then_some(Span::secs(60))),
        };
        let latency = within(self.latency, Span::micros(10)..=Span::secs(4))?;
        Ok(WholeFlow { flow, weight: within(self.weight, 1..=10_000)?, latency })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Shape>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let mut resources = Vec::new();
        for resource in self.resource {
            let (span, resource) = (resource.span(), WrittenResource::check(resource, &resources)?);
            let is_taken = |name: &&str| {
                resources.iter().any(|it: &Resource| it.place.interfaces().contains(name))
            };
            if let Some(name) = resource.place.interfaces().into_iter().find(is_taken) {
                return Err(Mistake(span, format!("{name} is in another resource already")));
            }
            resources.push(resource);
        }
        let (mut flows, mut spans, mut places) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for written in self.flow {
            let (span, whole) = (written.name.span(), written.check(&resources)?);
            let flow = &whole.flow;
            places.insert(flow.place.clone());
            if spans.insert(flow.name.clone(), span.clone()).is_some() {
                return Err(Mistake(span, format!("another flow is named `{}`", flow.name)));
            }
            if flows.len() == MAX_FLOWS || places.len() > MAX_RESOURCES {
                return Err(Mistake(
                    span,
                    format!("there can be at most {MAX_FLOWS} flows, on {MAX_RESOURCES} resources"),
                ));
            }
            flows.push(whole);
        }
        // Where a capacity is in a profile, admission waits for the host.
        for place in &places {
            let stated = resources
                .iter()
                .find(|resource| resource.place == *place && resource.is_stated())
                .map(Resource::profile);
            let there: Vec<&Flow> =
                flows.iter().map(|it| &it.flow).filter(|flow| flow.place == *place).collect();
            admit(&there, stated.as_ref())
                .map_err(|(flow, cause)| Mistake(spans[&flow.name].clone(), cause))?;
        }
        let whole = |resource: Resource| {
            let names =
                resource.place.engine().into_iter().flat_map(|_| resource.place.interfaces());
            WholeResource { interfaces: names.map(str::to_owned).collect(), resource }
        };
        Ok(Config { choice, resources: resources.into_iter().map(whole).collect(), flows })
    }
}

#[cfg(test)]
mod tests {
    fn read(text: impl AsRef<str>) -> Result<super::Config, String> {
        trimtab_subsystem::config::sample::<crate::Shaping>(text)
    }

    const DISK: &str = "[[shape.resource]]\ndevice = '/dev/a'\niops = 1000\nrate = '16MiB'\n";

    fn flow(name: &str, rest: &str) -> String {
        format!("[[shape.flow]]\nname = '{name}'\ncgroup = '{name}'\ndevice = '/dev/a'\n{rest}\n")
    }

    #[test]
    fn admission_weighs_requests_by_size_and_says_what_is_left() {
        let beside =
            |rest: &str| read(format!("{DISK}{}{}", flow("a", "iops = 600"), flow("b", rest)));
        assert!(beside("iops = 400").is_ok() && beside("class = 'opportunistic'").is_ok());
        let error = beside("iops = 401").unwrap_err();
        assert!(
            error.starts_with("t.toml:11: the flow `b` is refused")
                && error.contains("40.0% is left, which is 400 IOPS"),
            "{error}"
        );
        assert!(beside("iops = 400\nsize = '64KiB'").unwrap_err().contains("which is 102 IOPS"));
        let overbooked = flow("c", "iops = 400\nclass = 'on-demand'");
        assert!(beside(&format!("iops = 400\nclass = 'on-demand'\n{overbooked}")).is_ok());
        assert!(
            beside(&format!("iops = 100\n{overbooked}")).unwrap_err().contains("`c` is refused")
        );
    }

    #[test]
    fn each_mistake_has_its_line_and_the_way_out() {
        for (text, expected) in [
            (flow("a", ""), "2: a flow needs `iops` or `rate`"),
            (flow("a", "rate = '10G'"), "5: \"10G\" is no rate"),
            (flow("a", "iops = 0"), "5: 0 is out of range"),
            (flow("a", "iops = 9\nrate = '1MB'"), "6: give `iops` or `rate`, not both"),
            (
                flow("a", "class = 'ondemand'"),
                "5: there is no class `ondemand`; did you mean `on-demand`?",
            ),
            (flow("a", "iops = 9\npeak = 2"), "6: only a burst flow has a peak"),
            (flow("a", "interface = 'eth0'"), "5: give a device or an interface, not both"),
            (flow("a", "iops = 9").replace("/dev/", ""), "4: give a device's whole path"),
            (flow("a", "iops = 9\nweight = 5"), "6: only a guaranteed or an opportunistic flow"),
            (flow("a", "iops = 9\nlatency = '1ns'"), "6: 1ns is out of range"),
            (
                flow("a", "iops = 9").replace("device", "accelerator"),
                "4: no [[shape.resource]] has",
            ),
            (
                "[[shape.resource]]\naccelerator = 'qat'".into(),
                "2: an accelerator needs `interfaces`",
            ),
            (flow("a", "iops = 9").repeat(2), "7: another flow is named `a`"),
            (
                flow("a", "iops = 9")
                    + &flow("b", "iops = 9").replace("cgroup = 'b", "cgroup = 'a"),
                "7: the flows `a` and `b` overlap",
            ),
            (DISK.repeat(2), "5: /dev/a is stated twice"),
            (
                (0..1025).map(|n| flow(&format!("f{n}"), "iops = 9")).collect(),
                "5122: there can be at most 1024 flows",
            ),
        ] {
            let error = read(&text).unwrap_err();
            assert!(
                error.starts_with(&format!("t.toml:{expected}")),
                "{expected} is not in {error}"
            );
        }
    }
}
