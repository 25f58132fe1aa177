//! torch's tar of 2016, in its three revisions. The third is the one that is written.
//!
//! ```text
//! sys_info   a pickle about the system
//! pickle     the object, with each tensor and storage as a persistent id
//! tensors    a count; for each: header, i32 axes, 4 junk bytes, i64 shape[], i64 strides[], i64 offset
//! storages   a count; for each: header, i64 count, elements; from revision 2, a list of windows
//! ```

use std::collections::HashMap;
use std::io::{self, Read};

use super::legacy::{about_the_system, key_of};
use super::lower::{Lowering, Storages};
use super::normaliser::Normaliser;
use super::storage::{Stored, element_of, storage_class, storage_element, window};
use crate::formats::arrays::View;
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::formats::input::{Input, Whole};
use crate::formats::output::{Pieces, WriteJob};
use crate::formats::parts::{malformed, number, parts};
use crate::pickle::{Buffer, Encoder, Kind, Piecewise, Value};

type Table = HashMap<String, Stored>;

pub(in crate::formats) fn read(whole: Whole<'_>, env: &Env) -> Result<Value> {
    let (mut archive, mut members) = (tar::Archive::new(whole.cursor(0)), HashMap::new());
    for member in archive.entries_with_seek()? {
        let member = member?;
        let name =
            String::from_utf8_lossy(&member.path_bytes()).trim_start_matches("./").to_owned();
        members.insert(name, (member.raw_file_position(), member.size()));
    }
    let with = |name: &str, read: &mut dyn FnMut(&mut Input<'_>) -> Result<Value>| {
        let lacks =
            || error!(Damaged, "it is a tar with no member {name:?}: not torch's, or cut short");
        let &(start, len) = members.get(name).ok_or_else(lacks)?;
        read(&mut whole.part(start, len))
            .map_err(|error| error.within(format_args!("its member {name}")))
    };
    let pickle = &mut |input: &mut Input<'_>| Ok(Piecewise::read(input, &env.limits)?);
    let about =
        if members.contains_key("sys_info") { with("sys_info", pickle)? } else { Value::none() };
    let is_big = about.get("little_endian") == Some(false.into());

    let mut table = Table::new();
    with("storages", &mut |input| {
        read_storages(input, is_big, &mut table, env).map(|()| Value::none())
    })?;
    with("tensors", &mut |input| {
        read_tensors(input, is_big, &mut table, env).map(|()| Value::none())
    })?;
    let resolve = |id: &Value| match id.item(0) {
        Some(class) if class.kind() == Kind::Global => Ok(Stored::Class(class)),
        _ => lookup(&table, id).cloned(),
    };
    Normaliser::loading(env, Some(&resolve)).run(&with("pickle", pickle)?)
}

fn lookup<'a>(table: &'a Table, key: &Value) -> Result<&'a Stored> {
    let key = key_of(key).ok_or_else(|| malformed("a persistent id"))?;
    table.get(&key).ok_or_else(|| error!(Damaged, "it lacks the tensor or storage {key}"))
}

fn storage<'a>(table: &'a Table, key: &Value) -> Result<&'a View> {
    if let Stored::Storage(view) = lookup(table, key)? {
        Ok(view)
    } else {
        Err(malformed("a header"))
    }
}

/// Reads a count, and that many headers, each followed by what `read` reads.
fn each_header(
    input: &mut Input<'_>,
    table: &mut Table,
    env: &Env,
    mut read: impl FnMut(&mut Input<'_>, &Value, &Table) -> Result<Stored>,
) -> Result<()> {
    for _ in 0..number::<u64>(&Piecewise::read(input, &env.limits)?)
        .ok_or_else(|| malformed("the count"))?
    {
        let header = Piecewise::read(input, &env.limits)?;
        let key = header.item(0).as_ref().and_then(key_of).ok_or_else(|| malformed("a header"))?;
        table.insert(key, read(input, &header, table)?);
    }
    Ok(())
}

fn long(input: &mut Input<'_>, is_big: bool) -> Result<usize> {
    if !is_big {
        return input.count();
    }
    i64::from_be_bytes(input.array()?).try_into().map_err(|_| malformed("a count"))
}

fn read_storages(input: &mut Input<'_>, is_big: bool, table: &mut Table, env: &Env) -> Result<()> {
    each_header(input, table, env, |input, header, _| {
        // Revision 3 has the location before the class, and little-endian elements on any machine.
        let (class, is_swapped) =
            (header.items().last().unwrap_or_default(), is_big && header.items().len() == 2);
        let (element, count) = (storage_element(&class)?, long(input, is_big)?);
        let data = input.storage((count, element.size), is_swapped.then_some(element), env)?;
        View::dense(element, vec![count], false, data).map(Stored::Storage)
    })?;
    if input.peek(1)?.is_empty() {
        return Ok(());
    }
    for row in Piecewise::read(input, &env.limits)?.items() {
        let read = || {
            parts(&row).and_then(|[key, root, start, count]| {
                Some((key_of(&key)?, root, number(&start)?, number(&count)?))
            })
        };
        let (key, root, start, count) = read().ok_or_else(|| malformed("a window"))?;
        table.insert(key, Stored::Storage(window(storage(table, &root)?, start, count)?));
    }
    Ok(())
}

fn read_tensors(input: &mut Input<'_>, is_big: bool, table: &mut Table, env: &Env) -> Result<()> {
    each_header(input, table, env, |input, header, table| {
        let [_, second, third] = parts(header).ok_or_else(|| malformed("a header"))?;
        let (class, key) =
            if second.kind() == Kind::Global { (second, third) } else { (third, second) };
        let [axes, _junk] = [input.array()?, input.array()?];
        let axes = if is_big { u32::from_be_bytes(axes) } else { u32::from_le_bytes(axes) };
        if axes > 64 {
            return Err(error!(Damaged, "a tensor has {axes} axes"));
        }
        let mut longs = || (0..axes).map(|_| long(input, is_big)).collect::<Result<Vec<_>>>();
        let (shape, strides, offset) = (longs()?, longs()?, long(input, is_big)?);

        let storage = (key.kind() != Kind::None).then(|| storage(table, &key)).transpose()?;
        // No axes meant an empty tensor, before there were scalars.
        let Some(storage) = storage.filter(|storage| axes > 0 || offset < storage.shape[0]) else {
            let element = storage.map(|storage| storage.element).or(element_of(&class, "Tensor"));
            let element = element.ok_or_else(|| malformed("a header"))?;
            return View::dense(element, vec![0], false, Vec::new().into()).map(Stored::Tensor);
        };
        let layout =
            (shape, strides.into_iter().map(usize::cast_signed).collect(), offset + storage.offset);
        View::new(storage.element, layout, storage.data.clone()).map(Stored::Tensor)
    })
}

pub(in crate::formats) fn prepare(
    value: &Value,
    protocol: u8,
    keeps_arrays: bool,
    env: &Env,
) -> Result<WriteJob> {
    let mut lowering = Lowering::new(Storages::Tar, env);
    let object = Pieces::new(&lowering.run(value, keeps_arrays)?, protocol, env)?.to_vec();
    let pickle = |value: Value| Encoder::new().protocol(protocol).to_vec(&value);

    let mut tensors = pickle(lowering.tensors.len().into())?;
    for (place, (view, storage)) in lowering.tensors.iter().enumerate() {
        // torch has no such class for complex tensors, and reads none of them.
        let is_real = view.element.number_size() == view.element.size;
        let class = view.element.torch_class.filter(|_| is_real).unwrap_or_default();
        let class = Value::global(&format!("torch.{class}Tensor"));
        tensors.extend(pickle(Value::tuple([
            (2 * place + 1).into(),
            (2 * storage).into(),
            class,
        ]))?);
        let (shape, strides) =
            (view.shape.iter().copied(), view.strides.iter().map(|&stride| stride as usize));
        let longs = [view.shape.len()].into_iter().chain(shape).chain(strides).chain([view.offset]);
        tensors.extend(longs.flat_map(usize::to_le_bytes));
    }
    let mut storages: Vec<Buffer> = vec![pickle(lowering.storages.len().into())?.into()];
    for (place, view) in lowering.storages.iter().enumerate() {
        let mut header =
            pickle(Value::tuple([(2 * place).into(), "cpu".into(), storage_class(view.element)]))?;
        header.extend(view.shape[0].to_le_bytes());
        storages.extend([header.into(), view.compact(env)?.data]);
    }
    storages.push(pickle(Value::list::<Value>([]))?.into());

    let small =
        [("sys_info", pickle(about_the_system(1000))?), ("pickle", object), ("tensors", tensors)];
    let members = small
        .map(|(name, bytes)| (name, vec![bytes.into()]))
        .into_iter()
        .chain([("storages", storages)]);
    Ok(Box::new(move |out| {
        let mut archive = tar::Builder::new(out);
        for (name, parts) in members {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(parts.iter().map(|part| part.len() as u64).sum());
            archive.append_data(
                &mut header,
                name,
                Joined(parts.iter().rev().map(|part| &part[..]).collect()),
            )?;
        }
        archive.finish()
    }))
}

/// Slices that are read end to end, from the last to the first.
struct Joined<'a>(Vec<&'a [u8]>);

impl Read for Joined<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.0.pop_if(|part| part.is_empty()).is_some() {}
        self.0.last_mut().map_or(Ok(0), |part| part.read(out))
    }
}
