//! Two releases of one subsystem, of which the later has gained fields and variants at every depth.

use proptest::prelude::*;
use trimtab_link::codec::{Codec, schema};
use trimtab_policy::{Decisions, Nested, Subsystem, Time};

macro_rules! release {
    ($name:ident, $version_1:expr, { $($types:item)+ }) => {
        mod $name {
            $(#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)] $types)+

            pub struct Words;

            impl super::Subsystem for Words {
                const NAME: &str = "words";
                type Event = Event;
                type Decision = Event;
                const ENUMS: &[super::Nested] = &[super::Nested::of::<Kind>()];
                const VERSION_1: &str = $version_1;
            }
        }
    };
}

const EARLY: &str = r#"{"events":{"SEQ":{"TYPENAME":"Event"}},"decisions":{"TYPENAME":"Decisions"},"types":{"Decisions":{"STRUCT":[{"items":{"SEQ":{"TYPENAME":"Event"}}},{"wake":{"OPTION":{"TYPENAME":"Time"}}}]},"Event":{"ENUM":{"0":{"Start":{"NEWTYPE":{"SEQ":{"TYPENAME":"Part"}}}},"1":{"Gone":{"NEWTYPE":"U32"}}}},"Kind":{"ENUM":{"0":{"Plain":"UNIT"}}},"Part":{"STRUCT":[{"id":"U32"},{"kind":{"TYPENAME":"Kind"}}]},"Time":{"NEWTYPESTRUCT":"U64"}}}"#;

release!(early, "", {
    pub enum Kind {
        Plain,
    }
    pub struct Part {
        pub id: u32,
        pub kind: Kind,
    }
    pub enum Event {
        Start(Vec<Part>),
        Gone(u32),
    }
});

release!(late, super::EARLY, {
    pub enum Kind {
        Plain,
        Novel(f64),
    }
    pub struct Part {
        pub name: String,
        pub id: u64,
        pub kind: Kind,
        pub extra: (Option<u8>, f64, Kind),
    }
    pub enum Event {
        Start(Vec<Part>),
        Named { name: String },
        Gone(u32, bool),
    }
});

fn late_events() -> Vec<late::Event> {
    use late::{Event, Kind, Part};

    let part =
        |id, kind| Part { name: "é".into(), id, kind, extra: (Some(1), 0.5, Kind::Novel(2.0)) };
    vec![
        Event::Named { name: "a".into() },
        Event::Start(vec![part(300, Kind::Plain), part(2, Kind::Plain)]),
        Event::Start(vec![part(3, Kind::Novel(1.0)), part(4, Kind::Plain)]),
        Event::Gone(70_000, true),
    ]
}

fn early_events() -> Vec<early::Event> {
    let part = |id| early::Part { id, kind: early::Kind::Plain };
    vec![early::Event::Start(vec![part(300), part(2)]), early::Event::Gone(70_000)]
}

fn events_of<S: Subsystem>(mut codec: Codec<S>, events: &[S::Event]) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec.put_events(events, &mut bytes);
    bytes
}

#[test]
fn an_earlier_reader_skips_what_it_lacks_and_counts_it() {
    let mut reader = Codec::<early::Words>::new(Some(&schema::<late::Words>())).unwrap();
    let mut bytes = events_of(Codec::<late::Words>::default(), &late_events());
    let mut decisions = Decisions::<late::Words>::default();
    late_events().into_iter().for_each(|event| decisions.push(event));
    decisions.wake_at(Time(9));
    Codec::default().put_decisions(&decisions, &mut bytes);

    let rest = &mut &bytes[..];
    assert_eq!(reader.take_events(rest), Some(early_events()));
    let decisions = reader.take_decisions(rest).unwrap();
    assert_eq!((decisions.items(), decisions.wake()), (&early_events()[..], Some(Time(9))));
    assert_eq!((rest.len(), reader.skipped()), (0, 4));
}

#[test]
fn a_later_reader_gives_what_is_absent_its_zero_whether_or_not_a_schema_is_stated() {
    use late::{Event, Kind, Part};

    let bytes = events_of(Codec::<early::Words>::default(), &early_events());
    let part =
        |id| Part { name: String::new(), id, kind: Kind::Plain, extra: (None, 0.0, Kind::Plain) };
    let expected = vec![Event::Start(vec![part(300), part(2)]), Event::Gone(70_000, false)];
    for stated in [Some(&*schema::<early::Words>()), None] {
        let mut reader = Codec::<late::Words>::new(stated).unwrap();
        assert_eq!(reader.take_events(&mut &bytes[..]).as_ref(), Some(&expected));
    }
}

#[test]
fn version_1_is_sent_only_what_it_has() {
    assert_eq!(&*schema::<early::Words>(), EARLY);
    assert_eq!(
        events_of(Codec::<late::Words>::new(None).unwrap(), &late_events()),
        postcard::to_stdvec(&early_events()).unwrap()
    );
}

#[test]
fn a_schema_that_cannot_be_followed_is_refused_with_the_cause() {
    let refusal =
        |schema: &str| Codec::<early::Words>::new(Some(schema)).err().unwrap().to_string();
    let with_id = |format: &str| EARLY.replace(r#"{"id":"U32"}"#, &format!(r#"{{"id":{format}}}"#));
    assert!(refusal(&with_id(r#""STR""#)).ends_with("`id` has another type"));
    let moved =
        EARLY.replace(r#"{"id":"U32"},"#, "").replace(r#""Kind"}}]"#, r#""Kind"}},{"id":"U32"}]"#);
    assert!(refusal(&moved).ends_with("its field `kind` has moved"));
    assert!(refusal(&" ".repeat(1 << 20)).ends_with("over the limit of 256 KiB"));
    for format in [
        r#"{"TYPENAME":"Part"}"#,
        r#"{"TYPENAME":"Nobody"}"#,
        r#"{"SEQ":"UNIT"}"#,
        r#"{"SEQ":{"TUPLE":[]}}"#,
        r#"{"TUPLEARRAY":{"CONTENT":"U8","SIZE":4000000000}}"#,
        &r#"{"SEQ":"#.repeat(9999),
    ] {
        assert!(refusal(&with_id(format)).ends_with("their schema is damaged"), "{format}");
    }
}

proptest! {
    #[test]
    fn a_damaged_message_is_refused_or_reads_as_its_writer_would_read_it(at: usize, byte: u8, cut: bool) {
        let mut bytes = events_of(Codec::<early::Words>::default(), &early_events());
        let at = at % bytes.len();
        if cut { bytes.truncate(at) } else { bytes[at] = byte }
        let theirs = Codec::<early::Words>::default().take_events(&mut &bytes[..]);
        let ours = Codec::<late::Words>::new(None).unwrap().take_events(&mut &bytes[..]);
        if let Some(theirs) = theirs {
            let again = events_of(Codec::<late::Words>::new(None).unwrap(), &ours.unwrap());
            prop_assert_eq!(again, postcard::to_stdvec(&theirs).unwrap());
        } else if cut {
            prop_assert!(ours.is_none());
        }
    }
}
