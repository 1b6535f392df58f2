//! The layout of a value in postcard's encoding, unfolded from a schema that nobody has vouched for.

use serde_reflection::{ContainerFormat, Format, Named, Registry, VariantFormat};

/// Several times what a subsystem needs. They end a schema that is circular or that multiplies.
const DEEPEST: usize = 24;
const MOST_PARTS: usize = 4096;

/// A value that is copied as it is, once its length is known.
#[derive(Debug, Clone, PartialEq)]
pub enum Plain {
    Bool,
    Byte,
    /// Of any width, since they are all written alike.
    Unsigned,
    Signed,
    Float(usize),
    Text,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Shape {
    Plain(Plain),
    Optional(Box<Shape>),
    List(Box<Shape>),
    /// A tuple's fields are named by their numbers.
    Fields(Vec<(String, Shape)>),
    Variants(Vec<(String, Shape)>),
}

struct Unfolder<'a> {
    types: &'a Registry,
    parts: usize,
}

impl Unfolder<'_> {
    fn fields<'f>(
        &mut self,
        fields: impl Iterator<Item = (String, &'f Format)>,
        depth: usize,
    ) -> Option<Shape> {
        let each = fields.map(|(name, format)| Some((name, self.unfold(format, depth)?)));
        each.collect::<Option<_>>().map(Shape::Fields)
    }

    fn tuple<'f>(
        &mut self,
        formats: impl IntoIterator<Item = &'f Format>,
        depth: usize,
    ) -> Option<Shape> {
        self.fields((0..).map(|index: u32| index.to_string()).zip(formats), depth)
    }

    fn named(&mut self, fields: &[Named<Format>], depth: usize) -> Option<Shape> {
        self.fields(fields.iter().map(|field| (field.name.clone(), &field.value)), depth)
    }

    fn container(&mut self, container: &ContainerFormat, depth: usize) -> Option<Shape> {
        let variants = match container {
            ContainerFormat::UnitStruct => return None,
            ContainerFormat::NewTypeStruct(inner) => return self.unfold(inner, depth),
            ContainerFormat::TupleStruct(formats) => return self.tuple(formats, depth),
            ContainerFormat::Struct(fields) => return self.named(fields, depth),
            ContainerFormat::Enum(variants) => variants,
        };
        let each = (0..).zip(variants).map(|(place, (number, variant))| {
            self.parts = self.parts.checked_sub(1).filter(|_| place == *number)?;
            let payload = match &variant.value {
                VariantFormat::Variable(_) => None,
                VariantFormat::Unit => self.tuple([], depth),
                VariantFormat::NewType(inner) => self.tuple([&**inner], depth),
                VariantFormat::Tuple(formats) => self.tuple(formats, depth),
                VariantFormat::Struct(fields) => self.named(fields, depth),
            };
            Some((variant.name.clone(), payload?))
        });
        each.collect::<Option<_>>().map(Shape::Variants)
    }

    /// What it gives takes at least a byte, so the work on a message is bounded by its length.
    fn unfold(&mut self, format: &Format, depth: usize) -> Option<Shape> {
        let depth = depth.checked_sub(1)?;
        self.parts = self.parts.checked_sub(1)?;
        let shape = match format {
            Format::Variable(_) | Format::Unit => return None,
            Format::Bool => Shape::Plain(Plain::Bool),
            Format::I8 | Format::U8 => Shape::Plain(Plain::Byte),
            Format::U16 | Format::U32 | Format::U64 | Format::U128 => Shape::Plain(Plain::Unsigned),
            Format::I16 | Format::I32 | Format::I64 | Format::I128 => Shape::Plain(Plain::Signed),
            Format::F32 => Shape::Plain(Plain::Float(4)),
            Format::F64 => Shape::Plain(Plain::Float(8)),
            Format::Char | Format::Str | Format::Bytes => Shape::Plain(Plain::Text),
            Format::Option(inner) => Shape::Optional(self.unfold(inner, depth)?.into()),
            Format::Seq(inner) => Shape::List(self.unfold(inner, depth)?.into()),
            Format::Map { key, value } => Shape::List(self.tuple([&**key, value], depth)?.into()),
            Format::Tuple(formats) => self.tuple(formats, depth)?,
            Format::TupleArray { content, size } => {
                self.tuple(std::iter::repeat_n(&**content, *size), depth)?
            }
            Format::TypeName(name) => self.container(self.types.get(name)?, depth)?,
        };
        (shape != Shape::Fields(Vec::new())).then_some(shape)
    }
}

/// Takes a count, or the number of a variant.
pub fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    let number;
    (number, *bytes) = postcard::take_from_bytes(bytes).ok()?;
    Some(number)
}

impl Shape {
    /// `None` if it names a type that is not there, has a value of no size, or is past the limits.
    pub fn of(format: &Format, types: &Registry) -> Option<Self> {
        Unfolder { types, parts: MOST_PARTS }.unfold(format, DEEPEST)
    }

    /// Moves past one value. `None` if the bytes are not one.
    pub fn skip(&self, bytes: &mut &[u8]) -> Option<()> {
        let length = match self {
            Self::Plain(Plain::Bool | Plain::Byte) => 1,
            Self::Plain(Plain::Unsigned | Plain::Signed) => {
                bytes.iter().position(|byte| *byte < 0x80)? + 1
            }
            Self::Plain(Plain::Float(length)) => *length,
            Self::Plain(Plain::Text) => take_number(bytes)?,
            Self::Optional(inner) | Self::List(inner) => {
                return (0..take_number(bytes)?).try_for_each(|_| inner.skip(bytes));
            }
            Self::Fields(fields) => return fields.iter().try_for_each(|(_, it)| it.skip(bytes)),
            Self::Variants(variants) => return variants.get(take_number(bytes)?)?.1.skip(bytes),
        };
        bytes.split_off(..length).map(drop)
    }

    /// Appends the value that an absent field has: 0, false, empty, `None` or the first variant.
    pub fn put_zero(&self, out: &mut Vec<u8>) {
        match self {
            Self::Plain(Plain::Float(length)) => out.resize(out.len() + length, 0),
            Self::Plain(_) | Self::Optional(_) | Self::List(_) => out.push(0),
            Self::Fields(fields) => fields.iter().for_each(|(_, field)| field.put_zero(out)),
            Self::Variants(variants) => {
                out.push(0);
                variants.first().iter().for_each(|(_, first)| first.put_zero(out));
            }
        }
    }
}
