//! Trimtab's daemon on this node, through its control socket: one line of JSON each way.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::Instant;

use super::cgroups::{self, Reading};
use super::{Host, Usage};
use crate::api::{Bounds, BudgetLeaseSpec, Each, Share};

const PATIENCE: Duration = Duration::from_secs(5);
/// An unchanged lease is handed over this often, in case the daemon has restarted or reloaded.
const REPEAT: Duration = Duration::from_secs(1);

/// The real host.
pub struct Daemon {
    socket: PathBuf,
    root: PathBuf,
    paths: BTreeMap<String, String>,
    readings: BTreeMap<String, (Reading, Instant)>,
    handed: Option<(Value, Instant)>,
    /// What each leased app's limits came to then.
    limits: BTreeMap<String, Each<u64>>,
    /// Whether the scheduler may have classes of ours.
    has_classes: bool,
    class_problem: Option<String>,
}

fn cpus(thousandths: u64) -> String {
    format!("{thousandths}m")
}

fn bytes(count: u64) -> String {
    format!("{count}B")
}

impl Daemon {
    /// Nothing is looked at yet.
    pub fn new(socket: PathBuf, root: PathBuf) -> Self {
        let (paths, readings, limits) = Default::default();
        Self {
            socket,
            root,
            paths,
            readings,
            handed: None,
            limits,
            has_classes: true,
            class_problem: None,
        }
    }

    async fn ask(&self, request: Value) -> Result<Value> {
        let exchange = async {
            let mut socket = UnixStream::connect(&self.socket).await?;
            socket.write_all(format!("{request}\n").as_bytes()).await?;
            let mut line = String::new();
            BufReader::new(socket).read_line(&mut line).await?;
            anyhow::Ok(serde_json::from_str::<Result<Value, String>>(&line)?)
        };
        let reply = tokio::time::timeout(PATIENCE, exchange)
            .await
            .map_err(Into::into)
            .and_then(|reply| reply);
        reply
            .with_context(|| format!("cannot reach Trimtab's daemon at {}", self.socket.display()))?
            .map_err(|cause| anyhow!(cause))
    }

    fn app(&self, name: &str, share: &Share) -> Value {
        let member = |(uid, Bounds { floor, ceiling }): (&String, &Bounds)| {
            Some(json!({
                "cgroups": [self.paths.get(uid)?],
                "cpu_floor": cpus(floor.cpu),
                "cpu_ceiling": ceiling.cpu.map(cpus),
                "memory_floor": bytes(floor.memory),
                "memory_ceiling": ceiling.memory.map(bytes),
            }))
        };
        let Each { cpu, memory } = share.grants;
        json!({
            "name": name,
            "members": share.pods.iter().filter_map(member).collect::<Vec<_>>(),
            "cpu": cpu.map(|grant| cpus(grant.share)),
            "cpu_floor": cpu.map(|grant| cpus(grant.floor)),
            "memory": memory.map(|grant| bytes(grant.share)),
            "exhausted": memory.is_some_and(|grant| grant.exhausted),
        })
    }

    /// Puts pods in the lists of the `slo` policy, beside whatever the operator has there.
    async fn set_classes(&mut self, classes: &BTreeMap<String, String>) -> Result<()> {
        let sched = self.ask(json!({ "request": "status" })).await?["sched"].take();
        if sched["policy"] != "slo" || !sched["program"].is_null() {
            self.has_classes = false;
            ensure!(
                classes.is_empty(),
                "pods' classes do nothing, since its scheduling policy is not slo"
            );
            return Ok(());
        }
        let (mut params, mut changed) =
            (sched["params"].as_object().cloned().unwrap_or_default(), false);
        for class in ["latency", "batch"] {
            let had: Vec<String> = match params.get(class) {
                Some(Value::String(list)) => list.split(',').map(str::to_owned).collect(),
                list => {
                    serde_json::from_value(list.cloned().unwrap_or_default()).unwrap_or_default()
                }
            };
            let is_operators =
                |path: &&String| path.rsplit('/').next().and_then(cgroups::uid_in).is_none();
            let ours = classes
                .iter()
                .filter(|(_, its)| *its == class)
                .filter_map(|(uid, _)| self.paths.get(uid));
            let list: Vec<&String> = had.iter().filter(is_operators).chain(ours).collect();
            changed |= !list.iter().copied().eq(&had);
            params.insert(class.to_owned(), json!(list));
        }
        if changed {
            self.ask(json!({ "request": "swap", "subsystem": "sched", "choice": { "policy": "slo", "params": params } })).await?;
        }
        self.has_classes = !classes.is_empty();
        Ok(())
    }
}

impl Host for Daemon {
    async fn enforce(&mut self, spec: &BudgetLeaseSpec, until: Instant) -> Result<Option<String>> {
        self.paths = cgroups::find_pods(&self.root);
        let enforced = spec.shares.iter().filter(|(_, share)| !share.observe);
        let apps: Vec<Value> = enforced.map(|(name, share)| self.app(name, share)).collect();
        let wanted = json!([apps, spec.classes]);
        if self
            .handed
            .as_ref()
            .is_none_or(|(handed, at)| *handed != wanted || at.elapsed() >= REPEAT)
        {
            self.handed = None;
            let valid_for =
                format!("{}ms", until.saturating_duration_since(Instant::now()).as_millis());
            let reply = self
                .ask(json!({ "request": "lease", "apps": apps, "valid_for": valid_for }))
                .await?;
            let limit = |app: &Value, resource: &str, scale: f64| {
                (app[resource]["limit"].as_f64().unwrap_or(0.0) * scale) as u64
            };
            let limits = |app: &Value| {
                Some((
                    app["name"].as_str()?.to_owned(),
                    Each { cpu: limit(app, "cpu", 1e3), memory: limit(app, "memory", 1.0) },
                ))
            };
            self.limits = reply.as_array().into_iter().flatten().filter_map(limits).collect();
            if self.has_classes || !spec.classes.is_empty() {
                self.class_problem =
                    self.set_classes(&spec.classes).await.err().map(|error| format!("{error:#}"));
            }
            // Limits fall a moment after their budget does, so until they have it is asked again.
            let is_over = |(name, limit): (&String, &Each<u64>)| {
                let grants = spec.shares.get(name).map(|share| share.grants).unwrap_or_default();
                grants.cpu.is_some_and(|it| limit.cpu > it.share)
                    || grants.memory.is_some_and(|it| limit.memory > it.share)
            };
            self.handed = (!self.limits.iter().any(is_over)).then(|| (wanted, Instant::now()));
        }
        Ok(self.class_problem.clone())
    }

    fn measure(&mut self, name: &str, share: &Share) -> Usage {
        let (mut usage, now) = (
            Usage {
                limits: self.limits.get(name).copied().unwrap_or_default(),
                ..Usage::default()
            },
            Instant::now(),
        );
        self.readings.retain(|uid, _| self.paths.contains_key(uid));
        for uid in share.pods.keys() {
            let Some(reading) =
                self.paths.get(uid).and_then(|path| cgroups::read(&self.root.join(path)))
            else {
                continue;
            };
            if let Some((before, at)) = self.readings.insert(uid.clone(), (reading, now)) {
                usage.cpu += reading.cpu_micros.saturating_sub(before.cpu_micros) * 1000
                    / ((now - at).as_micros() as u64).max(1);
            }
            usage.memory += reading.memory;
            usage.working_set += reading.working_set;
            usage.pinned += reading.pinned;
        }
        usage
    }
}
