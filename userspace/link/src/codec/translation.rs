//! Rewrites a value from one release's shape to another's, matching fields and variants by name.

use super::shape::{Shape, take_number};

/// What to do with the next value. It is worked out once for a pair of shapes.
pub enum Translation {
    Copy(Shape),
    /// A field that the reader lacks.
    Drop(Shape),
    /// One that the writer lacks.
    Insert(Vec<u8>),
    Fields(Vec<Translation>),
    /// For each of the writer's variants, the reader's number for it, if it has one.
    Variants(Vec<(Option<usize>, Translation)>),
    /// A list, or an option, which is written as a list of at most one.
    Each(Box<Translation>),
    /// The events or the decisions of a step. One with a variant that the reader lacks, however deep
    /// inside, is left out whole: a plan without one of its classes would be another plan.
    Items(Box<Translation>),
}

/// What one run of a translation writes.
#[derive(Default)]
pub struct Output {
    pub bytes: Vec<u8>,
    /// How many items it has left out.
    pub skipped: u64,
    unknown: bool,
}

fn put_number(number: usize, out: &mut Vec<u8>) {
    // Writing to a vector cannot fail.
    let _ = postcard::to_io(&number, out);
}

fn fields(
    from: &[(String, Shape)],
    to: &[(String, Shape)],
    in_item: bool,
) -> Result<Translation, String> {
    let (mut steps, mut rest) = (Vec::new(), from);
    let dropped = |(_, shape): &(String, Shape)| Translation::Drop(shape.clone());
    for (name, shape) in to {
        if let Some(at) = rest.iter().position(|(other, _)| other == name) {
            steps.extend(rest[..at].iter().map(dropped));
            steps.push(Translation::between(&rest[at].1, shape, name, in_item)?);
            rest = &rest[at + 1..];
        } else if from.iter().any(|(other, _)| other == name) {
            return Err(format!("its field `{name}` has moved"));
        } else {
            let mut zero = Vec::new();
            shape.put_zero(&mut zero);
            steps.push(Translation::Insert(zero));
        }
    }
    steps.extend(rest.iter().map(dropped));
    Ok(Translation::Fields(steps))
}

impl Translation {
    /// `None` if the shapes are the same. It fails if a name has changed its type or its order.
    pub fn new(from: &Shape, to: &Shape, name: &str) -> Result<Option<Self>, String> {
        (from != to).then(|| Self::between(from, to, name, false)).transpose()
    }

    fn between(from: &Shape, to: &Shape, name: &str, in_item: bool) -> Result<Self, String> {
        Ok(match (from, to) {
            _ if from == to => Self::Copy(from.clone()),
            (Shape::List(from), Shape::List(to)) if !in_item => {
                Self::Items(Self::between(from, to, name, true)?.into())
            }
            (Shape::List(from), Shape::List(to)) | (Shape::Optional(from), Shape::Optional(to)) => {
                Self::Each(Self::between(from, to, name, in_item)?.into())
            }
            (Shape::Fields(from), Shape::Fields(to)) => {
                fields(from, to, in_item).map_err(|cause| format!("in `{name}`, {cause}"))?
            }
            (Shape::Variants(from), Shape::Variants(to)) => {
                let each = from.iter().map(|(name, payload)| {
                    Ok(match to.iter().position(|(other, _)| other == name) {
                        Some(at) => (Some(at), Self::between(payload, &to[at].1, name, in_item)?),
                        None => (None, Self::Drop(payload.clone())),
                    })
                });
                Self::Variants(each.collect::<Result<_, String>>()?)
            }
            _ => return Err(format!("`{name}` has another type")),
        })
    }

    /// Takes one value from the bytes. `None` if they are not one.
    pub fn run(&self, bytes: &mut &[u8], out: &mut Output) -> Option<()> {
        match self {
            Self::Copy(shape) => {
                let start = *bytes;
                shape.skip(bytes)?;
                out.bytes.extend(&start[..start.len() - bytes.len()]);
            }
            Self::Drop(shape) => shape.skip(bytes)?,
            Self::Insert(zero) => out.bytes.extend(zero),
            Self::Fields(steps) => steps.iter().try_for_each(|step| step.run(bytes, out))?,
            Self::Variants(variants) => {
                let (number, payload) = variants.get(take_number(bytes)?)?;
                match number {
                    Some(number) => put_number(*number, &mut out.bytes),
                    None => out.unknown = true,
                }
                payload.run(bytes, out)?;
            }
            Self::Each(inner) => {
                let count = take_number(bytes)?;
                put_number(count, &mut out.bytes);
                (0..count).try_for_each(|_| inner.run(bytes, out))?;
            }
            Self::Items(item) => {
                let (start, mut kept) = (out.bytes.len(), 0);
                for _ in 0..take_number(bytes)? {
                    let before = out.bytes.len();
                    item.run(bytes, out)?;
                    if std::mem::take(&mut out.unknown) {
                        out.bytes.truncate(before);
                        out.skipped += 1;
                    } else {
                        kept += 1;
                    }
                }
                let items = out.bytes.len() - start;
                put_number(kept, &mut out.bytes);
                out.bytes[start..].rotate_left(items);
            }
        }
        Some(())
    }
}
