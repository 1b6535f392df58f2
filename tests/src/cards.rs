//! Cards that are agents in the same guest, each with a network of its own.

use serde_json::Value;

use crate::guest::{Process, sh, wait_until};

pub struct Card {
    name: &'static str,
}

impl Card {
    pub fn new(name: &'static str) -> Self {
        sh(&format!("rm -f /dev/shm/{name}; ip netns add {name}; ip -n {name} link set lo up"))
            .ok();
        Self { name }
    }

    /// Its section, with these below it.
    pub fn config(&self, rest: &str) -> String {
        format!("[[card]]\nname = '{0}'\nregion = 'model:/dev/shm/{0}'\n{rest}\n", self.name)
    }

    /// A shell line that runs a command in its network.
    pub fn enter(&self, command: &str) -> String {
        format!("nsenter --net=/run/netns/{} {command}", self.name)
    }

    pub fn agent(&self) -> Process {
        let line = format!("trimtab-agent --link file:/dev/shm/{0} --folder /run/{0}", self.name);
        Process::spawn(&format!("{} 2>/dev/null", self.enter(&line)))
    }

    pub fn status(&self) -> Value {
        let all = crate::offload::status()["cards"].take();
        let ours = all.as_array().into_iter().flatten().find(|it| it["name"] == self.name);
        ours.cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn await_ready(&self) {
        wait_until("the card's services", || {
            let services = self.status()["services"].take();
            services.as_array().is_some_and(|all| all.iter().all(|it| it["state"] == "ready"))
        });
    }

    pub fn socket(&self, export: &str) -> String {
        format!("/run/{}/{export}.sock", self.name)
    }

    /// At `/mnt/EXPORT`.
    pub fn mount(&self, export: &str) -> Mount {
        Mount::new(&format!("trans=unix {}", self.socket(export)), export)
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        sh(&format!("ip netns delete {}", self.name));
    }
}

/// A mount by the kernel's 9P client.
pub struct Mount(String);

impl Mount {
    /// `how` is further options, and the server's address.
    pub fn new(how: &str, name: &str) -> Self {
        let place = format!("/mnt/{name}");
        sh(&format!("mkdir -p {place} && mount -t 9p -o msize=1048576,{how} {place}")).ok();
        Self(place)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        sh(&format!("umount -l {}", self.0));
    }
}

/// A section that exports `/srv/NAME`, which this makes empty and gives to nobody.
pub fn export(name: &str, rest: &str) -> String {
    sh(&format!("rm -rf /srv/{name}; install -d -o nobody /srv/{name}")).ok();
    format!("[[card.export]]\nname = '{name}'\nfolder = '/srv/{name}'\n{rest}\n")
}

pub const CALLS: &str = "[[card.calls]]\nname = 'kv'\nlisten = '127.0.0.1:50051'\n";
