//! A real etcd and kube-apiserver, on a bridge in the network namespace that scripts/cluster.sh makes.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use trimtab_kube::api::{Budget, BudgetStatus};

pub const KUBE: &str = env!("CARGO_BIN_EXE_trimtab-kube");
pub const MANIFESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests");
pub const CONTROLLER: &str = "system:serviceaccount:trimtab-system:controller";
const ADDRESS: &str = "10.77.0.1";
/// Only a failing test ever waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) -> Duration {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
    eprintln!("{:5.1} s: {what}", began.elapsed().as_secs_f64());
    began.elapsed()
}

/// A child that is stopped when dropped, with all that it has started.
pub struct Process(Child);

impl Process {
    pub fn signal(&self, name: &str) {
        let _ = Command::new("kill").args([name, "--", &format!("-{}", self.0.id())]).status();
    }

    /// A field of its /proc status, in MiB.
    pub fn mib(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn cpu_seconds(&self) -> f64 {
        let counts = fs::read_to_string(format!("/proc/{}/schedstat", self.0.id())).unwrap();
        counts.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal("-KILL");
        let _ = self.0.wait();
    }
}

/// The test's files. The logs among them are printed if it fails.
pub struct Folder(TempDir);

impl Folder {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-ec", line]).current_dir(&self.0).stdin(Stdio::null());
        command.env("KUBECONFIG", self.path("admin.conf"));
        command.env("KUBECACHEDIR", self.path("cache")).env("TMPDIR", self.0.path());
        command
    }

    /// What it printed, as an error if it failed.
    pub fn try_sh(&self, line: &str) -> Result<String, String> {
        let output = self.shell(line).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        self.try_sh(line).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    pub fn spawn(&self, name: &str, line: &str) -> Process {
        use std::os::unix::process::CommandExt;
        let log = File::create(self.path(&format!("{name}.log"))).unwrap();
        let mut command = self.shell(&format!("exec {line}"));
        command.process_group(0).stdout(log.try_clone().unwrap()).stderr(log);
        Process(command.spawn().unwrap())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.try_sh("tail -n 15 *.log").unwrap_or_default());
        }
    }
}

pub struct Plane {
    pub server: Option<Process>,
    _etcd: Process,
    pub runtime: Runtime,
    pub folder: Folder,
}

impl Plane {
    /// With the manifests applied. `audit` is how much of each request of ours is logged.
    pub fn start(audit: &str) -> Self {
        let folder = Folder(tempfile::tempdir().unwrap());
        assert!(
            std::env::var_os("TRIMTAB_NETNS").is_some()
                && folder.sh("ip -o link show up").is_empty(),
            "this needs a network namespace of its own; use `make test-cluster`"
        );
        folder.sh(&format!(
            "ip link set lo up
             ip link add cluster address 02:00:00:00:00:01 up type bridge
             ip address add {ADDRESS}/24 dev cluster
             openssl genrsa -out accounts.key 2048
             echo admin,admin,0,system:masters >tokens.csv
             echo simulated,simulated,1,system:masters >>tokens.csv"
        ));
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [{ "level": audit, "userGroups": ["system:serviceaccounts"] },
                      { "level": "Metadata", "users": ["simulated"] }],
        });
        fs::write(folder.path("audit.json"), policy.to_string()).unwrap();
        let _etcd = folder.spawn("etcd", "etcd --data-dir etcd");
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let mut plane = Self { server: None, _etcd, runtime, folder };
        plane.start_server();
        plane.folder.sh(&format!(
            "kubectl apply -k {MANIFESTS}
             kubectl wait --for condition=Established --timeout 2m crd --all
             kubectl create namespace shop"
        ));
        let token = plane.folder.sh("kubectl -n trimtab-system create token controller");
        plane.write_config("controller", &token);
        plane
    }

    pub fn start_server(&mut self) {
        // No controller manager runs, to give each namespace its service account.
        let line = format!(
            "kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs \
             --bind-address {ADDRESS} --advertise-address {ADDRESS} --allow-privileged \
             --service-cluster-ip-range 10.96.0.0/24 --authorization-mode RBAC \
             --token-auth-file tokens.csv --service-account-issuer https://{ADDRESS} \
             --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
             --disable-admission-plugins ServiceAccount \
             --audit-policy-file audit.json --audit-log-path audit --audit-log-maxsize 10000"
        );
        self.server = Some(self.folder.spawn("apiserver", &line));
        wait_until("the API server is ready", || {
            self.folder.path("certs/apiserver.key").exists() && {
                self.write_config("admin", "admin");
                self.folder.try_sh("kubectl get --raw /readyz").is_ok()
            }
        });
    }

    /// Writes NAME.conf.
    pub fn write_config(&self, name: &str, token: &str) {
        let authority = self.folder.sh("base64 -w0 certs/apiserver.crt");
        let server = format!("https://{ADDRESS}:6443");
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": server, "certificate-authority-data": authority } }],
            "users": [{ "name": "test", "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        fs::write(self.folder.path(&format!("{name}.conf")), config.to_string()).unwrap();
    }

    pub fn client(&self, name: &str) -> Client {
        let file = Kubeconfig::read_from(self.folder.path(&format!("{name}.conf"))).unwrap();
        self.runtime.block_on(async {
            let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            Client::try_from(config.unwrap()).unwrap()
        })
    }

    pub fn controller(&self, name: &str, args: &str) -> Process {
        self.folder.spawn(name, &format!("env KUBECONFIG=controller.conf {KUBE} controller {args}"))
    }

    /// Returns the object's uid.
    pub fn apply(&self, object: &Value) -> Result<String, String> {
        self.folder
            .try_sh(&format!("kubectl apply -o jsonpath={{.metadata.uid}} -f - <<<'{object}'"))
    }

    /// Applies the Budget shop/web.
    pub fn budget(&self, mut spec: Value) -> Result<String, String> {
        spec["selector"] = json!({ "matchLabels": { "app": "web" } });
        self.apply(&json!({
            "apiVersion": "trimtab.dev/v1", "kind": "Budget",
            "metadata": { "namespace": "shop", "name": "web" }, "spec": spec,
        }))
    }

    pub fn status(&self) -> BudgetStatus {
        let api = Api::<Budget>::namespaced(self.client("admin"), "shop");
        self.runtime.block_on(api.get("web")).unwrap().status.unwrap_or_default()
    }

    /// The requests that Trimtab has made, as the API server logged them.
    pub fn audit(&self) -> impl Iterator<Item = Value> {
        use std::io::BufRead;
        let lines = std::io::BufReader::new(File::open(self.folder.path("audit")).unwrap()).lines();
        lines.filter_map(|line| serde_json::from_str(&line.ok()?).ok())
    }
}

/// Whether a logged request is a write, and whether it is then a renewal of a lease of either kind.
pub fn is_renewal(request: &Value) -> Option<bool> {
    let object = &request["objectRef"];
    let of_node = object["resource"] == "budgetleases" && object["subresource"] == "status";
    let is_write = !["get", "list", "watch"].contains(&request["verb"].as_str()?);
    is_write.then_some(of_node || object["resource"] == "leases")
}

/// One that the Budget's selector matches.
pub fn pod(namespace: &str, name: &str, node: &str) -> Pod {
    let resources = json!({ "requests": { "cpu": "20m" }, "limits": { "cpu": "900m" } });
    serde_json::from_value(json!({
        "metadata": { "namespace": namespace, "name": name, "labels": { "app": "web" } },
        "spec": { "nodeName": node, "containers": [{ "name": "web", "image": "web", "resources": resources }] },
    }))
    .unwrap()
}
