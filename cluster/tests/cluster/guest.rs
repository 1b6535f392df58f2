//! A node: a guest on the bridge that runs what the DaemonSet does. The test plays its kubelet.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use serde_json::json;

use crate::plane::{KUBE, Plane, Process, pod, wait_until};

/// Runs each line that comes through the port, and ends its output with a line of its status.
const SHELL: &str = r#"while read -r line; do eval "$line" </dev/null; printf "\n@%s\n" $?; done"#;
/// The `cpu.max` that a kubelet gives the test's pods.
pub const OWN_LIMIT: f64 = 0.9;

#[derive(Clone, Copy)]
pub enum Layout {
    Cgroupfs,
    Systemd,
}

pub struct Guest {
    pub name: &'static str,
    layout: Layout,
    port: UnixStream,
    _qemu: Process,
}

/// A guest that is still booting.
pub struct Booting(&'static str, u8, UnixListener, Process);

impl Booting {
    pub fn new(plane: &Plane, name: &'static str, number: u8) -> Self {
        let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } });
        plane.apply(&node).unwrap();
        let token = plane.folder.sh(&format!(
            "ip tuntap add mode tap name tap-{name} && ip link set tap-{name} master cluster up
             kubectl -n trimtab-system create token node --bound-object-kind Node --bound-object-name {name}"
        ));
        plane.write_config(name, &token);
        let listener = UnixListener::bind(plane.folder.path(&format!("{name}.sock"))).unwrap();
        let line = format!(
            "{}/../scripts/guest.sh --cpus 1 --memory 1G --timeout 1500 --bin {KUBE} --bin {name}.conf \
             --qemu -netdev --qemu tap,id=net,ifname=tap-{name},script=no,downscript=no \
             --device virtio-net-pci,netdev=net,romfile=,mac=02:00:00:00:00:{number:02x} \
             --qemu -chardev --qemu socket,id=port,path={name}.sock --device virtserialport,chardev=port \
             -- bash -c 'port=(/dev/vport*p1); {SHELL} <>$port >&0 2>&0'",
            env!("CARGO_MANIFEST_DIR")
        );
        Self(name, number, listener, plane.folder.spawn(name, &line))
    }

    /// Starts the DaemonSet's two programs, with the manifests' config and then `more`.
    pub fn join(self, plane: &Plane, layout: Layout, more: &str) -> Guest {
        let Self(name, number, listener, _qemu) = self;
        listener.set_nonblocking(true).unwrap();
        let mut port = None;
        wait_until("QEMU starts", || {
            port = listener.accept().ok();
            port.is_some()
        });
        let guest = Guest { name, layout, port: port.unwrap().0, _qemu };
        guest.port.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
        let config = plane.folder.sh(&format!(
            "{{ kubectl -n trimtab-system get configmap trimtab -o 'jsonpath={{.data.trimtab\\.toml}}'
                echo \"{more}\"; }} | base64 -w0"
        ));
        guest.sh(&format!(
            "base64 -d <<<{config} >/tmp/trimtab.toml && modprobe virtio_net && \
             ip address add 10.77.0.{number}/24 dev eth0 && ip link set eth0 up"
        ));
        guest.start_trimtab();
        guest
    }
}

impl Guest {
    fn try_sh(&self, line: &str) -> std::io::Result<(bool, String)> {
        writeln!(&self.port, "{line}")?;
        let mut said = String::new();
        for line in BufReader::new(&self.port).lines() {
            match line?.as_str() {
                status if status.starts_with('@') => return Ok((status == "@0", said)),
                line => said += &format!("{line}\n"),
            }
        }
        Err(std::io::ErrorKind::UnexpectedEof.into())
    }

    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        let (worked, said) = self.try_sh(line).expect("the guest's answer");
        assert!(worked, "{}: {line}: {said}", self.name);
        said.trim().to_owned()
    }

    pub fn start_trimtab(&self) {
        self.sh(&format!(
            "trimtab run --config /tmp/trimtab.toml >>/tmp/log 2>&1 & daemon=$!; \
             KUBECONFIG=/usr/local/bin/{0}.conf trimtab-kube node --name {0} >>/tmp/log 2>&1 & node=$!",
            self.name
        ));
    }

    pub fn stop_trimtab(&self) {
        self.sh("kill $daemon $node && wait $daemon && wait $node");
    }

    /// Makes the pod, its cgroup and its container's, with a spinner that is paused.
    pub fn start_pod(&self, plane: &Plane, namespace: &str, name: &str) -> Pod<'_> {
        let uid = plane.apply(&json!(pod(namespace, name, self.name))).unwrap();
        let path = match self.layout {
            Layout::Cgroupfs => format!("kubepods/burstable/pod{uid}"),
            Layout::Systemd => format!(
                "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
                uid.replace('-', "_")
            ),
        };
        self.sh(&format!(
            "at=/sys/fs/cgroup; for name in {} container; do \
             echo +cpu +memory >$at/cgroup.subtree_control; at+=/$name; [ -d $at ] || mkdir $at; done",
            path.replace('/', " ")
        ));
        let mut pod = Pod { guest: self, folder: format!("/sys/fs/cgroup/{path}"), spinner: 0 };
        pod.write_own_limit(OWN_LIMIT);
        pod.spinner = pod.start("spin");
        pod.set_busy(false);
        pod
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let said = self.try_sh("tail -n 30 /tmp/log; trimtab status").unwrap_or_default();
            eprintln!("--- {} ---\n{}", self.name, said.1);
        }
    }
}

/// A pod, as its node's kernel sees it.
pub struct Pod<'a> {
    guest: &'a Guest,
    folder: String,
    spinner: u32,
}

impl Pod<'_> {
    /// Starts a workload of `trimtab-load`, and waits until it is ready.
    fn start(&self, args: &str) -> u32 {
        let pid = self.guest.sh(&format!(
            ": >/tmp/said; (echo $BASHPID >{}/container/cgroup.procs; exec trimtab-load {args}) >/tmp/said 2>&1 & \
             disown; until [ -s /tmp/said ]; do sleep 0.1; done; echo $!",
            self.folder
        ));
        pid.parse().unwrap()
    }

    /// As the kubelet does at the start, and at a resize.
    pub fn write_own_limit(&self, cpus: f64) {
        let (quota, folder) = ((cpus * 1e5).round(), &self.folder);
        self.guest.sh(&format!("echo {quota} | tee {folder}/{{container/,}}cpu.max"));
    }

    pub fn set_busy(&self, busy: bool) {
        self.guest.sh(&format!("kill -{} {}", if busy { "CONT" } else { "STOP" }, self.spinner));
    }

    /// Touches this much memory at full speed, and then frees it.
    pub fn allocate(&self, mib: u32) {
        let pid = self.start(&format!("allocate {mib}"));
        self.guest.sh(&format!("kill -USR1 {pid}"));
        wait_until("an allocation finishes", || {
            self.guest.sh(&format!("kill -0 {pid} && cat /tmp/said")).contains("total_ms")
        });
        self.guest.sh(&format!("kill {pid}"));
    }

    pub fn get(&self, file: &str) -> String {
        self.guest.sh(&format!("echo \"$(<{}/{file})\"", self.folder))
    }

    pub fn cpu_limit(&self) -> f64 {
        let text = self.get("cpu.max");
        let (quota, period) = text.split_once(' ').unwrap();
        quota.parse().unwrap_or(f64::INFINITY) / period.parse::<f64>().unwrap()
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.get("cpu.stat").split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1e6
    }

    pub fn has_own_limits(&self) -> bool {
        self.cpu_limit() == OWN_LIMIT && self.get("memory.high") == "max"
    }

    #[track_caller]
    pub fn assert_unharmed(&self) {
        assert!(self.get("memory.events").contains("oom_kill 0"));
        self.guest.sh(&format!("kill -0 {}", self.spinner));
    }

    pub fn remove(self, plane: &Plane, name: &str) {
        self.assert_unharmed();
        self.guest.sh(&format!(
            "echo 1 >{0}/cgroup.kill; until rmdir {0}/container; do sleep 0.1; done; rmdir {0}",
            self.folder
        ));
        plane.folder.sh(&format!("kubectl -n shop delete pod {name} --force"));
    }
}
