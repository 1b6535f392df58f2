//! The `[steer]` section.

use std::net::SocketAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::steer::Steer;
use trimtab_policy::{Entry, Patterns};
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, address, below_the_root, check_name, number, within};

use crate::abi::TT_MAX_SERVICES;

/// A port, and whose servers share it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Spec {
    pub name: String,
    pub listen: SocketAddr,
    pub cgroups: Patterns,
    /// Which of a backend's own ports is meant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    choice: Choice,
    #[serde(rename = "service", skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<Spec>,
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [steer] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    service: Vec<WrittenService>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[steer.service]] section")]
struct WrittenService {
    name: Spanned<String>,
    listen: Spanned<toml::Value>,
    cgroups: Spanned<Patterns>,
    #[serde(default, deserialize_with = "number")]
    port: Option<Spanned<i64>>,
}

impl WrittenService {
    fn check(self, earlier: &[Spec]) -> Result<Spec, Mistake> {
        check_name(&self.name, "a service")?;
        let listen = address(&self.listen)?;
        if earlier.len() == TT_MAX_SERVICES as usize {
            return Err(Mistake::at(
                &self.name,
                format!("there can be at most {TT_MAX_SERVICES} services"),
            ));
        }
        if earlier.iter().any(|it| it.name == *self.name.get_ref()) {
            return Err(Mistake::at(&self.name, "two services have this name"));
        }
        if let Some(other) = earlier.iter().find(|it| it.listen == listen) {
            return Err(Mistake::at(
                &self.listen,
                format!("the service `{}` has this address too", other.name),
            ));
        }
        let cgroups = below_the_root(self.cgroups, "servers", "web.slice/*")?;
        let port = within(self.port, 1..=65535)?.map(|port| port as u16);
        Ok(Spec { name: self.name.into_inner(), listen, cgroups, port })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Steer>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let mut services = Vec::new();
        for written in self.service {
            services.push(written.check(&services)?);
        }
        Ok(Config { choice, services })
    }
}

#[cfg(test)]
mod tests {
    use trimtab_subsystem::config::sample;

    use crate::Steering;

    fn service(name: &str, listen: &str, rest: &str) -> String {
        format!(
            "[[steer.service]]\nname = '{name}'\nlisten = {listen}\ncgroups = 'web/*'\n{rest}\n"
        )
    }

    #[test]
    fn an_address_of_either_kind_is_read() {
        let text =
            service("a", "' [::ffff:10.0.0.1]:80'", "port = '81'") + &service("b", "'[::]:80'", "");
        let services = sample::<Steering>(text).unwrap().services;
        let read = services.iter().map(|it| (it.listen.to_string(), it.port));
        assert!(read.eq([("10.0.0.1:80".to_owned(), Some(81)), ("[::]:80".to_owned(), None)]));
    }

    #[test]
    fn each_mistake_has_its_line_and_its_cause() {
        let web = service("web", "'0.0.0.0:80'", "");
        let many =
            (1..=65).map(|port| service(&port.to_string(), &format!("'0.0.0.0:{port}'"), ""));
        let mistyped =
            ["8080", "':80'", "'localhost:80'", "'0.0.0.0:0'", "'0.0.0.0:65536'", "'::1:80'"];
        let addresses = mistyped.map(|it| (service("a", it, ""), ":3: give an address and a port"));
        for (text, words) in addresses.into_iter().chain([
            (service("a", "'0.0.0.0:80'", "port = 70000"), ":5: 70000 is out of range"),
            (service("a", "'0.0.0.0:80'", "prot = 1"), ":5: unknown key `prot`"),
            (web.clone() + &service("web", "'0.0.0.0:81'", ""), ":7: two services have this name"),
            (
                web.clone() + &service("b", "'0.0.0.0:80'", ""),
                ":8: the service `web` has this address",
            ),
            (web.replace("'web/*'", "[]"), ":4: name the servers' cgroups"),
            (web.replace("web/*", "/"), ":4: name the servers' cgroups"),
            (many.collect(), "at most 64 services"),
        ]) {
            let message = sample::<Steering>(&text).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }
}
