//! The `[[card]]` sections.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_link::services::Offer;
use trimtab_link::window::Spec;
use trimtab_policy::Span;
use trimtab_subsystem::config::{Mistake, address, check_name, number, within};

const MOST_CARDS: usize = 8;
const MOST_SERVICES: usize = 64;

/// A folder that a card may mount.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Export {
    pub name: String,
    pub folder: PathBuf,
    pub writable: bool,
    pub user: String,
}

/// A server on the card, as a backend of a steered service.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Server {
    pub service: String,
    pub address: SocketAddr,
}

/// An address on the card that leads to one which the host can reach.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Outbound {
    pub listen: SocketAddr,
    pub to: SocketAddr,
}

/// A port on the card whose gRPC calls go to workers on the host.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Calls {
    pub name: String,
    pub listen: SocketAddr,
    pub user: String,
    pub short: Span,
}

/// Any of those.
#[derive(Debug, Clone, PartialEq)]
pub enum Service {
    Export(Export),
    Server(Server),
    Outbound(Outbound),
    Calls(Calls),
}

impl Service {
    /// What its section is called, and what tells it from the others of its kind.
    pub fn label(&self) -> (&'static str, String) {
        match self {
            Self::Export(it) => ("export", it.name.clone()),
            Self::Server(it) => ("server", format!("{} at {}", it.service, it.address)),
            Self::Outbound(it) => ("outbound", it.listen.to_string()),
            Self::Calls(it) => ("calls", it.name.clone()),
        }
    }

    /// All that the card is told of it.
    pub fn offer(&self) -> Offer {
        match self {
            Self::Export(it) => Offer::Export(it.name.clone()),
            Self::Server(it) => Offer::Server(it.address),
            Self::Outbound(it) => Offer::Outbound(it.listen),
            Self::Calls(it) => Offer::Calls(it.listen, it.short),
        }
    }
}

/// One card, and what it is offered.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    pub(crate) name: String,
    /// With none, it is that of `[link]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) region: Option<Spec>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    export: Vec<Export>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    server: Vec<Server>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    outbound: Vec<Outbound>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    calls: Vec<Calls>,
}

impl Config {
    pub(crate) fn services(&self) -> Vec<Service> {
        (self.export.iter().cloned().map(Service::Export))
            .chain(self.server.iter().cloned().map(Service::Server))
            .chain(self.outbound.iter().cloned().map(Service::Outbound))
            .chain(self.calls.iter().cloned().map(Service::Calls))
            .collect()
    }
}

/// A section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[card]] section")]
pub struct Written {
    name: Spanned<String>,
    region: Option<Spec>,
    #[serde(default)]
    export: Vec<WrittenExport>,
    #[serde(default)]
    server: Vec<WrittenServer>,
    #[serde(default)]
    outbound: Vec<WrittenOutbound>,
    #[serde(default)]
    calls: Vec<WrittenCalls>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[card.export]] section")]
struct WrittenExport {
    name: Spanned<String>,
    folder: Spanned<PathBuf>,
    #[serde(default, deserialize_with = "number")]
    writable: Option<Spanned<bool>>,
    user: Option<Spanned<toml::Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[card.server]] section")]
struct WrittenServer {
    service: Spanned<String>,
    address: Spanned<toml::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[card.outbound]] section")]
struct WrittenOutbound {
    listen: Spanned<toml::Value>,
    to: Spanned<toml::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[card.calls]] section")]
struct WrittenCalls {
    name: Spanned<String>,
    listen: Spanned<toml::Value>,
    user: Option<Spanned<toml::Value>>,
    short: Option<Spanned<Span>>,
}

fn user(written: Option<Spanned<toml::Value>>, default: &str) -> Result<String, Mistake> {
    let Some(written) = written else { return Ok(default.to_owned()) };
    match written.get_ref() {
        toml::Value::String(name) if !name.trim().is_empty() => Ok(name.trim().to_owned()),
        toml::Value::Integer(id @ 0..) => Ok(id.to_string()),
        _ => Err(Mistake::at(&written, "give a user's name or number")),
    }
}

/// It becomes part of a socket's path, which is short.
fn socket_name<'a>(
    name: Spanned<String>,
    mut taken: impl Iterator<Item = &'a String>,
) -> Result<String, Mistake> {
    check_name(&name, "a section")?;
    match name.get_ref() {
        text if text.len() > 63 => Err(Mistake::at(&name, "this name is over 63 bytes long")),
        text if taken.any(|it| it == text) => {
            Err(Mistake::at(&name, "two sections have this name"))
        }
        _ => Ok(name.into_inner()),
    }
}

/// An address on the card that no other section has.
fn claim(
    written: &Spanned<toml::Value>,
    taken: &mut Vec<SocketAddr>,
) -> Result<SocketAddr, Mistake> {
    let address = address(written)?;
    if taken.contains(&address) {
        return Err(Mistake::at(written, "another section of this card has this address"));
    }
    taken.push(address);
    Ok(address)
}

impl Written {
    fn check(self, base: &Path, earlier: &[Config]) -> Result<Config, Mistake> {
        let Self { name, region, export, server, outbound, calls } = self;
        check_name(&name, "a card")?;
        let fault = match earlier
            .iter()
            .find(|it| it.name == *name.get_ref() || it.region == region)
        {
            Some(other) if other.name == *name.get_ref() => "two cards have this name".to_owned(),
            Some(other) => {
                format!("the card `{}` has the same region; give each its own", other.name)
            }
            None if earlier.len() == MOST_CARDS => {
                format!("there can be at most {MOST_CARDS} cards")
            }
            None if export.len() + server.len() + outbound.len() + calls.len() > MOST_SERVICES => {
                format!("a card can have at most {MOST_SERVICES} sections")
            }
            None => String::new(),
        };
        if !fault.is_empty() {
            return Err(Mistake::at(&name, fault));
        }
        let mut card = Config {
            name: name.into_inner(),
            region,
            export: Vec::new(),
            server: Vec::new(),
            outbound: Vec::new(),
            calls: Vec::new(),
        };
        for it in export {
            if it.folder.get_ref().as_os_str().is_empty() {
                return Err(Mistake::at(&it.folder, "name a folder"));
            }
            card.export.push(Export {
                name: socket_name(it.name, card.export.iter().map(|it| &it.name))?,
                folder: base.join(it.folder.into_inner()),
                writable: it.writable.is_some_and(Spanned::into_inner),
                user: user(it.user, "nobody")?,
            });
        }
        let mut taken = Vec::new();
        for it in outbound {
            card.outbound
                .push(Outbound { listen: claim(&it.listen, &mut taken)?, to: address(&it.to)? });
        }
        for it in calls {
            let all = earlier.iter().chain([&card]).flat_map(|card| &card.calls);
            let name = socket_name(it.name, all.map(|it| &it.name))?;
            let short =
                within(it.short, Span::micros(1)..=Span::secs(1))?.unwrap_or(Span::micros(500));
            let (listen, user) = (claim(&it.listen, &mut taken)?, user(it.user, "root")?);
            card.calls.push(Calls { name, listen, user, short });
        }
        for it in server {
            check_name(&it.service, "a service")?;
            let server =
                Server { address: address(&it.address)?, service: it.service.into_inner() };
            if card.server.contains(&server) {
                return Err(Mistake::at(&it.address, "this server is there twice"));
            }
            card.server.push(server);
        }
        Ok(card)
    }
}

/// Checks every section without looking at the host. `base` is where a relative path starts.
pub fn check(written: Vec<Written>, base: &Path) -> Result<Vec<Config>, Mistake> {
    let mut cards = Vec::new();
    for card in written {
        cards.push(card.check(base, &cards)?);
    }
    Ok(cards)
}

#[cfg(test)]
mod tests {
    use trimtab_subsystem::config::Document;

    use super::*;

    fn read(rest: &str) -> Result<Vec<Config>, String> {
        let text = format!("[[card]]\nname = 'nic'\n{rest}");
        let written = Document::parse(&text).and_then(|mut it| it.take("card"));
        let cards = written.and_then(|it| check(it.unwrap(), Path::new("/etc")));
        cards.map_err(|mistake| mistake.locate(Path::new("t"), text.as_bytes()).to_string())
    }

    #[test]
    fn an_export_is_read_only_and_nobodys_unless_it_says_otherwise() {
        let export = |rest: &str| {
            let cards =
                read(&format!("[[card.export]]\nname = 'a'\nfolder = 'b'\n{rest}")).unwrap();
            let Export { folder, writable, user, .. } = cards[0].export[0].clone();
            (folder, writable, user)
        };
        assert_eq!(export(""), ("/etc/b".into(), false, "nobody".into()));
        assert_eq!(export("writable = 'True'\nuser = 7"), ("/etc/b".into(), true, "7".into()));
    }

    #[test]
    fn each_mistake_has_its_line_and_its_cause() {
        let calls = "[[card.calls]]\nname = 'kv'\nlisten = '[::]:1'\n";
        let card = |index| format!("[[card]]\nname = '{index}'\nregion = 'file:{index}'\n");
        let server = |port| format!("[[card.server]]\nservice = 'a'\naddress = '[::1]:{port}'\n");
        for (rest, words) in [
            ("[[card.export]]\nname = '../a'\nfolder = 'b'".to_owned(), "t:4: a section's name is"),
            ("[[card.export]]\nname = 'a'\nfolder = ''".to_owned(), "t:5: name a folder"),
            ("[[card.exports]]".to_owned(), "unknown key `exports`; did you mean `export`"),
            (
                "[[card.outbound]]\nlisten = '[::1]:1'\nto = 'db:1'".to_owned(),
                "t:5: give an address",
            ),
            (format!("{calls}{}{calls}", card(1)), "t:10: two sections have this name"),
            (format!("{calls}{}", calls.replace("kv", "b")), "t:8: another section of this card"),
            ("[[card]]\nname = 'b'".to_owned(), "t:4: the card `nic` has the same region"),
            ((0..8).map(card).collect(), "at most 8 cards"),
            ((1..=65).map(server).collect(), "at most 64 sections"),
        ] {
            let message = read(&rest).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }
}
