//! Exports, through the kernel's 9P client and through one that keeps to no rules.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use trimtab_tests::cards::{Card, export};
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until, write};

#[test(CARDS)]
fn ordinary_programs_use_an_export_and_what_they_synced_outlasts_the_card() {
    let card = Card::new("nic");
    let (shelf, desk) = (export("shelf", ""), export("desk", "writable = true"));
    sh("cp -a /usr/share/doc/bash /usr/bin/sleep /srv/shelf/ && head -c 3M /dev/urandom >/srv/shelf/noise && \
        ln -s noise /srv/shelf/link && echo é >'/srv/shelf/a b\u{e9}'")
        .ok();
    let (daemon, agent) = (Daemon::with_config(&card.config(&(shelf + &desk))), card.agent());
    card.await_ready();
    let _mounts = ["shelf", "desk"].map(|name| card.mount(name));
    sh("diff -r /srv/shelf /mnt/shelf && /mnt/shelf/sleep 0").ok();
    for change in ["touch new", "rm noise", "chmod 777 .", "mkdir new", "truncate -s 0 noise"] {
        assert_ne!(sh(&format!("cd /mnt/shelf && {change}")).code, Some(0), "{change}");
    }
    assert!(sh("touch /mnt/shelf/new").err.contains("Read-only file system"));

    sh("cd /mnt/desk && tar -C /mnt/shelf -c bash | tar -x --no-same-owner && mv bash moved && \
        sed -i s/GNU/gnu/ moved/copyright && dd if=/mnt/shelf/link of=kept bs=64K count=4 conv=fsync")
        .ok();
    let server = format!("[[card.server]]\nservice = 'none'\naddress = '127.0.0.1:1'\n{desk}");
    daemon.reload(&card.config(&server)).ok();
    sh("grep -q gnu /mnt/desk/moved/copyright").ok();
    sh("trimtab status").refused("no [[steer.service]] has that name");
    assert_ne!(sh("cat /mnt/shelf/link").code, Some(0), "the reload took that away");

    drop(agent);
    sh("head -c 256K /srv/shelf/noise | cmp - /srv/desk/kept").ok();
    wait_until("the servers to end", || sh("pgrep -f ^trimtab-export").code == Some(1));
    daemon.stop();
}

struct Client(UnixStream);

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}

impl Client {
    fn attach(socket: &str) -> Self {
        let mut client = Self(UnixStream::connect(socket).unwrap());
        client.ask(100, &[&8192u32.to_le_bytes(), &text("9P2000.L")]).unwrap();
        client.ask(104, &[&[0; 4], &[0xff; 4], &text("root"), &text("/"), &[0; 4]]).unwrap();
        client
    }

    /// The reply's fields, unless it is an error.
    fn ask(&mut self, kind: u8, fields: &[&[u8]]) -> Option<Vec<u8>> {
        let (fields, mut head) = (fields.concat(), [0; 7]);
        let length = (fields.len() as u32 + 7).to_le_bytes();
        self.0.write_all(&[&length[..], &[kind, 0, 0], &fields].concat()).unwrap();
        self.0.read_exact(&mut head).unwrap();
        let mut reply = vec![0; u32::from_le_bytes(*head.first_chunk().unwrap()) as usize - 7];
        self.0.read_exact(&mut reply).unwrap();
        (head[4] == kind + 1).then_some(reply)
    }

    fn walk(&mut self, from: u32, to: u32, names: &[&str]) {
        let steps: Vec<u8> = names.iter().flat_map(|name| text(name)).collect();
        let count = (names.len() as u16).to_le_bytes();
        self.ask(110, &[&from.to_le_bytes(), &to.to_le_bytes(), &count, &steps]);
    }

    fn read(&mut self, from: u32, names: &[&str]) -> Option<String> {
        let fid = 9u32.to_le_bytes();
        self.ask(120, &[&fid]);
        self.walk(from, 9, names);
        self.ask(12, &[&fid, &[0; 4]])?;
        let reply = self.ask(116, &[&fid, &[0; 8], &6u32.to_le_bytes()])?;
        Some(String::from_utf8_lossy(&reply[4..]).into_owned())
    }
}

#[test(CARDS)]
fn nothing_outside_an_export_can_be_reached() {
    let card = Card::new("nic");
    let config = card.config(&export("desk", "writable = true"));
    write("/srv/secret", "secret");
    sh("cd /srv/desk && echo inside >file && mkdir moved && ln -s /srv/secret absolute && \
        ln -s ../secret relative && ln -s .. up && mknod -m 666 zero c 1 5 && install -m 600 file roots")
        .ok();
    let (daemon, _agent) = (Daemon::with_config(&config), card.agent());
    card.await_ready();
    let mut client = Client::attach(&card.socket("desk"));
    client.walk(0, 1, &["moved"]);
    sh("rm -rf /srv/moved; mv /srv/desk/moved /srv/").ok();
    assert_eq!(client.read(0, &["file"]).as_deref(), Some("inside"));
    assert_eq!(client.read(1, &["..", "secret"]), None);
    for path in [
        &["..", "secret"][..],
        &["../secret"],
        &["/srv/secret"],
        &["absolute"],
        &["relative"],
        &["up", "secret"],
        &["up/secret"],
        &["zero"],
        &["roots"],
    ] {
        assert_eq!(client.read(0, path), None, "{path:?}");
    }
    client.ask(72, &[&[0; 4], &text("../made"), &0o777u32.to_le_bytes(), &[0; 4]]);
    sh("test ! -e /srv/made").ok();

    // Nor can it leave a program that gives its user's rights away.
    client.walk(0, 2, &[]);
    let mode = 0o6755u32.to_le_bytes();
    client.ask(14, &[&2u32.to_le_bytes(), &text("fresh"), &[0; 4], &mode, &[0; 4]]).unwrap();
    let _mount = card.mount("desk");
    sh("touch /mnt/desk/changed && chmod 6750 /mnt/desk/changed").ok();
    assert_eq!(sh("cd /srv/desk && stat -c %a fresh changed").ok().trim(), "755\n750");
    daemon.stop();
}

#[test(CARDS)]
fn a_ninth_mount_is_refused_with_the_cause_and_works_once_another_has_gone() {
    let card = Card::new("nic");
    let config = card.config(&export("shelf", ""));
    write("/srv/shelf/file", "served");
    let (daemon, _agent) = (Daemon::with_config(&config), card.agent());
    card.await_ready();
    let socket = card.socket("shelf");
    let mut clients: Vec<Client> = (0..8).map(|_| Client::attach(&socket)).collect();
    let mount =
        || sh(&format!("mkdir -p /mnt/ninth && mount -t 9p -o trans=unix {socket} /mnt/ninth"));
    assert_ne!(mount().code, Some(0));
    sh("trimtab status").refused("it can be mounted at most 8 times");
    assert_eq!(clients[7].read(0, &["file"]).as_deref(), Some("served"));

    clients.pop();
    wait_until("a free place", || mount().code == Some(0));
    assert_eq!(sh("cat /mnt/ninth/file && umount /mnt/ninth").ok(), "served");
    sh("trimtab status").ok();
    daemon.stop();
}

#[test(SYSTEMD)]
fn the_unit_may_confine_a_file_server() {
    let card = Card::new("nic");
    let config = card.config(&export("shelf", "")).replace("model:/dev/shm", "file:/run/trimtab");
    write("/srv/shelf/file", "served");
    crate::systemd::start_with(1, &config);
    let _agent = Process::spawn("trimtab-agent --link file:/run/trimtab/nic --folder /run/nic");
    card.await_ready();
    let _mount = card.mount("shelf");
    assert_eq!(sh("cat /mnt/shelf/file").ok(), "served");
    sh("dpkg --purge trimtab && rm /run/trimtab/nic /etc/trimtab/trimtab.toml").ok();
}

#[test(CARDS)]
fn a_mount_fails_and_does_not_hang_when_the_daemon_goes_silent_and_works_again_when_it_is_back() {
    let card = Card::new("nic");
    let config = card.config(&export("shelf", ""));
    write("/srv/shelf/file", "served");
    let (daemon, _agent) = (Daemon::with_config(&config), card.agent());
    card.await_ready();
    let mount = card.mount("shelf");
    daemon.process.signal(Signal::STOP);
    // 137 would say that it had to be killed.
    assert_eq!(sh("timeout -s KILL 60 cat /mnt/shelf/file").code, Some(1));
    drop(mount);
    daemon.process.signal(Signal::CONT);
    wait_until("the loss", || card.status()["last_loss"].is_string());
    wait_until("a new session", || card.status()["connected"] == true);
    card.await_ready();
    let mount = card.mount("shelf");
    assert_eq!(sh("cat /mnt/shelf/file").ok(), "served");
    drop(mount);
    daemon.stop();
}
