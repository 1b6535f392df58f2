//! The `[shape]` section.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::mechanism::{Flow, MAX_FLOWS, MAX_RESOURCES, Place, Promise, Resource, admit};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::shape::{Class, Shape};
use trimtab_policy::{Bytes, Entry, Pattern, Rate, Span, did_you_mean};

use trimtab_subsystem::Section;
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, check_name, number, within};

const CLASSES: [(&str, Class); 4] = [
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
    pub resources: Vec<Resource>,
    #[serde(rename = "flow", skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<Flow>,
}

impl Section for Config {
    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn choice_mut(&mut self, _: usize) -> &mut Choice {
        &mut self.choice
    }
}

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
    fn check(written: Spanned<Self>, earlier: &[Resource]) -> Result<Resource, Mistake> {
        let (span, written) = (written.span(), written.into_inner());
        let wrong = |cause: &str| Mistake(span.clone(), cause.to_owned());
        let place = place(&written.device, &written.interface)?
            .ok_or_else(|| wrong("a resource needs a `device` or an `interface`"))?;
        if earlier.len() == MAX_RESOURCES {
            return Err(wrong(&format!("there can be at most {MAX_RESOURCES} resources")));
        }
        if earlier.iter().any(|other| other.place == place) {
            return Err(wrong(&format!("{place} is stated twice")));
        }
        if written.iops.is_none() && written.rate.is_none() {
            return Err(wrong(
                "a resource needs `iops`, `rate` or both; leave it out to use its profile",
            ));
        }
        if written.interface.is_some() {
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

    fn check(self) -> Result<Flow, Mistake> {
        check_name(&self.name, "a flow")?;
        let (class, cgroup) = (self.class()?, self.cgroup.get_ref());
        if cgroup.is_root() || cgroup.to_string().contains(['*', '?']) {
            return Err(Mistake::at(
                &self.cgroup,
                "a flow is one cgroup below the root, with all that is in it",
            ));
        }
        let place = place(&self.device, &self.interface)?
            .ok_or_else(|| Mistake::at(&self.name, "a flow needs a `device` or an `interface`"))?;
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
        Ok(Flow {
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
        })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Shape>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let mut resources = Vec::new();
        for resource in self.resource {
            resources.push(WrittenResource::check(resource, &resources)?);
        }
        let (mut flows, mut spans, mut places) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for written in self.flow {
            let (span, flow) = (written.name.span(), written.check()?);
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
            flows.push(flow);
        }
        // Where a capacity is in a profile, admission waits for the host.
        for place in &places {
            let stated =
                resources.iter().find(|resource| resource.place == *place).map(Resource::profile);
            let there: Vec<&Flow> = flows.iter().filter(|flow| flow.place == *place).collect();
            admit(&there, stated.as_ref())
                .map_err(|(flow, cause)| Mistake(spans[&flow.name].clone(), cause))?;
        }
        Ok(Config { choice, resources, flows })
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
            (
                flow("a", "iops = 9").replace("cgroup = 'a", "cgroup = 'a/*"),
                "3: a flow is one cgroup",
            ),
            (flow("a", "iops = 9").repeat(2), "7: another flow is named `a`"),
            (
                flow("a", "iops = 9")
                    + &flow("b", "iops = 9").replace("cgroup = '", "cgroup = 'a/"),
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
