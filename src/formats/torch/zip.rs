//! torch's zip: `data.pkl` and an entry `data/KEY` for each storage, all in one folder.

use std::collections::HashMap;

use super::legacy::Id;
use super::lower::{Lowering, Storages};
use super::normaliser::Normaliser;
use super::storage::element_of_dtype;
use crate::formats::archive::{self, Archive};
use crate::formats::env::Env;
use crate::formats::error::{Result, error};
use crate::formats::output::{Pieces, WriteJob};
use crate::formats::parallel::in_parallel;
use crate::pickle::{Piecewise, Value};
use crate::tensor::ElementType;

pub(in crate::formats) fn read(mut archive: Archive<'_>, env: &Env) -> Result<Value> {
    let names = archive.names();
    let folders = names.iter().filter_map(|name| name.strip_suffix("data.pkl"));
    let folder =
        folders.filter(|folder| folder.is_empty() || folder.ends_with('/')).min_by_key(|f| f.len());
    let folder = folder.ok_or_else(|| {
        error!(Unsupported, "it is a zip with no data.pkl, and so not one of torch's")
    })?;
    let mut find = |name: &str| archive.find(format!("{folder}{name}"), &env.budget);
    if find("constants.pkl")?.is_some() {
        let advice = "convert it with torch.save(torch.jit.load(old).state_dict(), new)";
        return Err(error!(Unsupported, "it is TorchScript, which is code; {advice}"));
    }
    let order = find("byteorder")?.map(|entry| entry.read(|input| input.rest())).transpose()?;
    let is_big = match order.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => return Err(error!(Damaged, "its byte order is neither little nor big")),
    };
    let lacks = |name: &str| error!(Damaged, "it lacks {name}");
    let pickle = find("data.pkl")?.ok_or_else(|| lacks("data.pkl"))?;
    let object = pickle.read(|input| Ok(Piecewise::read(input, &env.limits)?))?;

    let mut entries = Vec::new();
    let untyped = if is_big { untyped_elements(&object) } else { HashMap::new() };
    for (key, element, count) in Id::storages_in(&object)? {
        let entry =
            find(&format!("data/{key}"))?.ok_or_else(|| lacks(&format!("storage {key}")))?;
        if Some(entry.len) != (count as u64).checked_mul(element.size as u64) {
            return Err(error!(
                Damaged,
                "{} has {} bytes, for {count} of {}", entry.name, entry.len, element.name
            ));
        }
        entries.push((entry, is_big.then(|| untyped.get(&key).copied().unwrap_or(element)), key));
    }
    let storages = in_parallel(&entries, env.watch(), |(entry, swapped, key)| {
        Ok((
            key.clone(),
            entry.read(|input| input.storage((entry.len as usize, 1), *swapped, env))?,
        ))
    });
    let data = storages.into_iter().collect::<Result<_>>()?;
    Normaliser::loading(env, Some(&|id| Id::resolve(id, &data))).run(&object)
}

/// What the untyped storages hold, which only their tensors say.
fn untyped_elements(object: &Value) -> HashMap<String, &'static ElementType> {
    let typed = |tensor: Value| {
        let args =
            tensor.args().filter(|_| tensor.name() == Some("torch._utils._rebuild_tensor_v3"))?;
        let Id::Storage { key, .. } = Id::read(&args.item(0)?.persistent_id()?).ok()? else {
            return None;
        };
        Some((key, element_of_dtype(&args.item(6)?).ok()?))
    };
    object.objects().filter_map(typed).collect()
}

pub(in crate::formats) fn prepare(
    value: &Value,
    protocol: u8,
    keeps_arrays: bool,
    env: &Env,
) -> Result<WriteJob> {
    let mut lowering = Lowering::new(Storages::Zip, env);
    let pickle = Pieces::new(&lowering.run(value, keeps_arrays)?, protocol, env)?.to_vec();
    let storages = lowering.storages;
    Ok(Box::new(move |out| {
        let storages = storages.iter().enumerate();
        let entries = [("data.pkl".into(), &pickle[..]), ("byteorder".into(), b"little")]
            .into_iter()
            .chain(storages.map(|(key, it)| (format!("data/{key}"), &it.data[..it.byte_len()])))
            .chain([("version".into(), &b"3\n"[..])]);
        archive::write(out, entries.map(|(name, bytes)| (format!("archive/{name}"), [bytes])))
    }))
}
