use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;

struct Host {
    folder: TempDir,
    journal: Journal,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { journal: Journal::create(folder.path().join("journal/test")).unwrap(), folder }
    }

    fn cgroup(&self, name: &[u8], value: &str) -> Setting {
        let folder = self.folder.path().join(OsStr::from_bytes(name));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("cpu.max"), value).unwrap();
        Setting::new(&folder.join("cpu.max"), Some(folder.metadata().unwrap().ino()))
    }

    fn set(&mut self, setting: &Setting, value: &str) {
        self.journal.intend(setting, &setting.read().unwrap(), value).unwrap();
        setting.write(value, false).unwrap();
    }

    /// As when the daemon dies: the file is closed, and nothing is restored or removed.
    fn crash(mut self) -> (TempDir, PathBuf) {
        self.journal.records.clear();
        (self.folder, std::mem::take(&mut self.journal.path))
    }
}

#[test]
fn a_crash_restores_ours_and_leaves_the_operators_and_a_successors() {
    let mut host = Host::new();
    let [ours, theirs, reused] = [&b"caf\xe9"[..], b"b", b"c"].map(|name| host.cgroup(name, "max"));
    for value in 0..1500 {
        [&ours, &theirs, &reused].iter().for_each(|setting| host.set(setting, &value.to_string()));
    }
    theirs.write("77", false).unwrap();
    fs::rename(host.folder.path().join("c"), host.folder.path().join("old")).unwrap();
    host.cgroup(b"c", "1499");
    let (_folder, path) = host.crash();
    assert!(fs::read_to_string(&path).unwrap().lines().count() < 1100);
    assert_eq!(recover(&path, Whose::Any).unwrap(), 1);
    assert_eq!(
        [ours, theirs, reused].map(|setting| setting.read().unwrap()),
        ["max", "77", "1499"]
    );
    assert!(!path.exists());
}

#[test]
fn another_boot_owner_or_version_changes_nothing() {
    let mut host = Host::new();
    let setting = host.cgroup(b"a", "max");
    host.set(&setting, "5");
    let header = host.journal.header.clone();
    let (_folder, path) = host.crash();
    let text = fs::read_to_string(&path).unwrap();
    let with = |other| {
        fs::write(&path, text.replace(&format::line(&header), &format::line(&other))).unwrap()
    };

    assert_eq!(recover(&path, Whose::Dead(header.owner + 1)).unwrap(), 0);
    with(Header { version: 2, ..header.clone() });
    assert!(recover(&path, Whose::Any).unwrap_err().to_string().contains("version 2"));
    assert!(path.exists());
    with(Header { boot: "other".into(), ..header.clone() });
    assert_eq!(recover(&path, Whose::Any).unwrap(), 0);
    assert_eq!(setting.read().unwrap(), "5");
}

#[test]
fn version_1_stays_readable() {
    let contents = format::read(include_bytes!("version-1"));
    assert_eq!(contents.header.unwrap().owner, 7);
    let [record] = &contents.records[..] else { panic!("{:?}", contents.records) };
    assert_eq!(record.setting, Setting::new(Path::new("/sys/fs/cgroup/a/cpu.max"), Some(21)));
    assert_eq!((&*record.original, record.ours.len()), ("max 100000", 2));
}

#[test]
fn every_line_of_the_releases_journals_is_read_whole() {
    for name in ["limits", "memtier", "shape"] {
        let text =
            fs::read_to_string(format!("../../tests/released/dabb856/journals/{name}")).unwrap();
        let contents = format::read(text.as_bytes());
        assert!(contents.damage.is_empty() && contents.records.len() >= 2, "{name}");
        let mut lines = text.split_inclusive('\n');
        assert_eq!(format::line(&contents.header.unwrap()), lines.next().unwrap());
        for line in lines.filter(|line| !line.contains("\"ours\":[]")) {
            let alone = format::read(format!("\n{line}").as_bytes());
            assert_eq!(format::line(&alone.records[0]), line);
        }
    }
}

#[test]
fn a_file_past_the_limit_is_refused_unread() {
    let (_folder, path) = Host::new().crash();
    File::create(&path).unwrap().set_len(1 << 40).unwrap();
    assert!(recover(&path, Whose::Any).unwrap_err().to_string().contains("256 MiB"));
}

#[test]
fn a_damaged_line_is_named_until_someone_has_seen_to_it() {
    let mut host = Host::new();
    let [whole, lost] = [b"a", b"b"].map(|name| host.cgroup(name, "max"));
    [&whole, &lost].iter().for_each(|setting| host.set(setting, "5"));
    let (_folder, path) = host.crash();
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("\"order\":2", "\"order\":3"))
        .unwrap();
    for value in ["max", "77"] {
        let error = recover(&path, Whose::Any).unwrap_err().to_string();
        assert!(error.contains("b/cpu.max") && !error.contains("a/cpu.max"), "{error}");
        assert_eq!(whole.read().unwrap(), value);
        whole.write("77", false).unwrap();
    }
    drop(Journal::create(path.clone()).unwrap());
    assert!(fs::read_to_string(path.with_extension("damaged")).unwrap().contains("b/cpu.max"));
}

#[test]
fn a_journal_that_is_removed_is_written_again() {
    let mut host = Host::new();
    let setting = host.cgroup(b"a", "max");
    host.set(&setting, "5");
    fs::remove_dir_all(host.folder.path().join("journal")).unwrap();
    host.journal.beat(crate::now() + LOOK).unwrap();
    let (_folder, path) = host.crash();
    assert_eq!(recover(&path, Whose::Any).unwrap(), 1);
}

proptest! {
    #[test]
    fn lines_of_nonsense_with_true_checksums_lose_nothing(
        noise in prop::collection::vec(r#"\{("(path|cgroup|order|original|ours|part|witness)":(-?[0-9]{1,21}|null|"z?"|\[("z"|300)?\]|\{\}),){0,7}"z":0\}|\PC*"#, 1..6),
    ) {
        let mut host = Host::new();
        let setting = host.cgroup(b"a", "max");
        host.set(&setting, "5");
        let (_folder, path) = host.crash();
        let seal = |line: &String| format!("{:08x} {line}\n", crc32fast::hash(line.as_bytes()));
        let text = fs::read_to_string(&path).unwrap() + &noise.iter().map(seal).collect::<String>();
        fs::write(&path, text).unwrap();
        recover(&path, Whose::Inherited).unwrap();
        prop_assert_eq!(setting.read().unwrap(), "max");
    }

    #[test]
    fn a_torn_last_line_loses_nothing(cut in 1..100usize) {
        let mut host = Host::new();
        let setting = host.cgroup(b"a", "max");
        host.set(&setting, "5");
        host.journal.intend(&setting, "5", "6").unwrap();
        let (_folder, path) = host.crash();
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() - cut]).unwrap();
        prop_assert!(recover(&path, Whose::Any).is_err() && path.exists());
        prop_assert_eq!(setting.read().unwrap(), "max");
    }

    #[test]
    fn a_damaged_line_loses_nothing_that_another_has(at: usize, flip in 1..=255u8) {
        let mut host = Host::new();
        let setting = host.cgroup(b"a", "max");
        ["4", "5", "6"].iter().for_each(|value| host.set(&setting, value));
        let (_folder, path) = host.crash();
        let mut bytes = fs::read(&path).unwrap();
        let at = at % (bytes.len() - 1);
        let start = bytes[..at].iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let sum = |bytes: &[u8]| u32::from_str_radix(str::from_utf8(&bytes[start..start + 8]).ok()?, 16).ok();
        let before = sum(&bytes);
        bytes[at] ^= flip;
        // A checksum that is only spelt another way, as with a capital, is no damage.
        prop_assume!(at >= start + 8 || sum(&bytes) != before);
        fs::write(&path, bytes).unwrap();
        prop_assert!(recover(&path, Whose::Any).is_err() && path.exists());
        prop_assert_eq!(setting.read().unwrap(), "max");
    }
}
