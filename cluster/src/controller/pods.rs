//! The little that the controller keeps of each pod.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::api::{Bounds, CLASS, Each, Resource};
use crate::quantity;

/// A static pod's cgroup is named by this, and not by its mirror's uid.
const MIRROR: &str = "kubernetes.io/config.mirror";

/// One that is on a node and has not ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Placed {
    pub namespace: String,
    pub node: String,
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub class: Option<String>,
    pub bounds: Bounds,
}

fn amount(list: Option<&BTreeMap<String, Quantity>>, resource: Resource) -> Option<u64> {
    let (name, scale) = if resource == Resource::Cpu { ("cpu", 1000) } else { ("memory", 1) };
    quantity::parse(&list?.get(name)?.0, scale)
}

impl Placed {
    pub fn of(pod: Pod) -> Option<Self> {
        let (spec, mut annotations) = (pod.spec?, pod.metadata.annotations.unwrap_or_default());
        let status = pod.status.unwrap_or_default();
        if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        // The kubelet may defer a resize, so what it has applied counts. The pod's own entry in the
        // status is not read, since that can be a copy of the quota that we move.
        let applied = |container: &Container| {
            let lists = [&status.container_statuses, &status.init_container_statuses];
            let mut each = lists.into_iter().flatten().flatten();
            each.find(|it| it.name == container.name)?.resources.as_ref()
        };
        // As the kubelet sizes the pod's cgroup: sidecars run beside the containers, and others before.
        let inits = spec.init_containers.iter().flatten();
        let (sidecars, before): (Vec<&Container>, Vec<_>) =
            inits.partition(|container| container.restart_policy.as_deref() == Some("Always"));
        let total = |resource,
                     of: fn(&ResourceRequirements, Resource) -> Option<u64>,
                     absent: Option<u64>| {
            let own = |container: &Container| {
                applied(container)
                    .or(container.resources.as_ref())
                    .and_then(|it| of(it, resource))
                    .or(absent)
            };
            let mut running = spec.containers.iter().chain(sidecars.iter().copied());
            let summed =
                running.try_fold(0u64, |sum, container| Some(sum.saturating_add(own(container)?)));
            let most = summed
                .and_then(|sum| before.iter().try_fold(sum, |most, it| Some(most.max(own(it)?))));
            let overhead = amount(spec.overhead.as_ref(), resource).unwrap_or(0);
            spec.resources
                .as_ref()
                .and_then(|it| of(it, resource))
                .or(most)
                .map(|it| it.saturating_add(overhead))
        };
        let bounds = Bounds {
            floor: Each::from_fn(|resource| {
                total(resource, |it, resource| amount(it.requests.as_ref(), resource), Some(0))
                    .unwrap_or(0)
            }),
            ceiling: Each::from_fn(|resource| {
                total(resource, |it, resource| amount(it.limits.as_ref(), resource), None)
            }),
        };
        Some(Self {
            namespace: pod.metadata.namespace?,
            node: spec.node_name.clone()?,
            uid: annotations
                .remove(MIRROR)
                .filter(|_| {
                    pod.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "Node")
                })
                .or(pod.metadata.uid)?,
            labels: pod.metadata.labels.unwrap_or_default(),
            class: annotations.remove(CLASS),
            bounds,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_has_a_ceiling_only_where_every_container_has_a_limit() {
        let container = |requests, limits| json!({ "name": "c", "resources": { "requests": requests, "limits": limits } });
        let mut sidecar = container(json!({ "cpu": "50m" }), json!({ "memory": "1Mi" }));
        sidecar["restartPolicy"] = "Always".into();
        let mut pod = json!({
            "metadata": { "namespace": "shop", "uid": "u", "annotations": { MIRROR: "another" } },
            "spec": {
                "nodeName": "a",
                "containers": [container(json!({ "cpu": "0.1" }), json!({ "cpu": "1", "memory": "2Mi" }))],
                "initContainers": [sidecar, container(json!({ "memory": "1Mi" }), json!({ "memory": "2Mi" }))],
            },
        });
        let placed = Placed::of(serde_json::from_value(pod.clone()).unwrap()).unwrap();
        assert_eq!(placed.bounds.floor, Each { cpu: 150, memory: 1 << 20 });
        assert_eq!(
            (placed.bounds.ceiling, &*placed.uid),
            (Each { cpu: None, memory: Some(3 << 20) }, "u")
        );
        pod["spec"]["containers"][0]["name"] = "resized".into();
        pod["status"] = json!({
            "resources": { "limits": { "cpu": "15m" } },
            "containerStatuses": [{ "name": "resized", "resources": { "requests": { "cpu": "20m" } } }],
        });
        let deferred = Placed::of(serde_json::from_value(pod.clone()).unwrap()).unwrap().bounds;
        assert_eq!((deferred.floor.cpu, deferred.ceiling.cpu), (70, None));
        pod["status"] = json!({ "phase": "Succeeded" });
        assert_eq!(Placed::of(serde_json::from_value(pod).unwrap()), None);
    }
}
