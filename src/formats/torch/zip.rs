//! torch's zip: `data.pkl` and an entry `data/KEY` for each storage, all in one folder.

use std::collections::HashMap;
use std::io::{self, Write};

use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Normaliser;
use super::legacy::Id;
use super::{Lowering, Storages};
use crate::formats::arrays::element_named;
use crate::formats::error::{Error, Result, error};
use crate::formats::input::{Budget, Input, Whole};
use crate::formats::output::{Pieces, Snapshots, WriteJob};
use crate::formats::parallel::in_parallel;
use crate::pickle::{Buffer, Value};
use crate::tensor::ElementType;

impl From<ZipError> for Error {
    fn from(cause: ZipError) -> Self {
        match cause {
            ZipError::Io(cause) => cause.into(),
            ZipError::UnsupportedArchive(why) => {
                error!(Unsupported, "its zip cannot be read: {why}")
            }
            _ => error!(Damaged, "its zip is cut short or damaged: {cause}"),
        }
    }
}

/// Where an entry lies, so that any thread can read it.
struct Entry {
    name: String,
    start: u64,
    stored: u64,
    len: u64,
    is_deflated: bool,
    /// Zero if torch was told not to work it out.
    crc: u32,
}

impl Entry {
    fn find(
        archive: &mut ZipArchive<impl io::Read + io::Seek>,
        name: String,
        budget: &Budget,
    ) -> Result<Option<Self>> {
        let Some(index) = archive.index_for_name(&name) else { return Ok(None) };
        let file = archive.by_index_raw(index)?;
        let is_deflated = file.compression() == CompressionMethod::Deflated;
        if file.encrypted() || !(is_deflated || file.compression() == CompressionMethod::Stored) {
            return Err(error!(
                Unsupported,
                "{name} is encrypted, or compressed with other than deflate"
            ));
        }
        budget.spend(file.size())?;
        let (start, stored) = (file.data_start().unwrap_or(u64::MAX), file.compressed_size());
        Ok(Some(Self { name, start, stored, len: file.size(), is_deflated, crc: file.crc32() }))
    }

    fn open<'a>(&self, whole: Whole<'a>) -> Input<'a> {
        let stored = whole.part(self.start, self.stored);
        match self.is_deflated {
            true => Budget::new(self.len).cap(flate2::bufread::DeflateDecoder::new(stored)),
            false => stored,
        }
    }

    fn checked<T>(&self, read: Result<T>, crc: u32) -> Result<T> {
        let damaged = || error!(Damaged, "the checksum is wrong");
        let read =
            read.and_then(
                |read| if self.crc == crc || self.crc == 0 { Ok(read) } else { Err(damaged()) },
            );
        read.map_err(|error| error.within(&self.name))
    }

    fn bytes(&self, whole: Whole<'_>) -> Result<Vec<u8>> {
        let bytes = self.open(whole).rest();
        let crc = bytes.as_deref().map_or(0, crc32fast::hash);
        self.checked(bytes, crc)
    }

    fn storage(&self, whole: Whole<'_>, swapped: Option<&ElementType>) -> Result<Buffer> {
        let mut crc = crc32fast::Hasher::new();
        let storage = self.open(whole).storage((self.len as usize, 1), |part| {
            crc.update(part);
            swapped.into_iter().for_each(|element| element.swap(part));
        });
        self.checked(storage, crc.finalize())
    }
}

pub(in crate::formats) fn read(whole: Whole<'_>, budget: &Budget) -> Result<Value> {
    let mut archive = ZipArchive::new(whole.cursor(0))?;
    let names: Vec<String> =
        archive.file_names().filter_map(|name| Some(name.ok()?.into())).collect();
    let folders = names.iter().filter_map(|name| name.strip_suffix("data.pkl"));
    let folder =
        folders.filter(|folder| folder.is_empty() || folder.ends_with('/')).min_by_key(|f| f.len());
    let Some(folder) = folder else {
        return Err(match names.iter().any(|name| name.ends_with(".npy")) {
            true => error!(Unsupported, "it is a .npz file; use numpy.load"),
            false => error!(Unsupported, "it is a zip with no data.pkl, and so not one of torch's"),
        });
    };
    let mut find = |name: &str| Entry::find(&mut archive, format!("{folder}{name}"), budget);
    if find("constants.pkl")?.is_some() {
        let advice = "convert it with torch.save(torch.jit.load(old).state_dict(), new)";
        return Err(error!(Unsupported, "it is TorchScript, which is code; {advice}"));
    }
    let is_big = match find("byteorder")?.map(|entry| entry.bytes(whole)).transpose()?.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => return Err(error!(Damaged, "its byte order is neither little nor big")),
    };
    let lacks = |name: &str| error!(Damaged, "it lacks {name}");
    let pickle = find("data.pkl")?.ok_or_else(|| lacks("data.pkl"))?.bytes(whole)?;
    let object: Value = crate::pickle::from_slice(&pickle)
        .map_err(|cause| Error::from(cause).within("data.pkl"))?;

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
    let storages = in_parallel(&entries, |(entry, swapped, key)| {
        Ok((key.clone(), entry.storage(whole, *swapped)?))
    });
    let data = storages.into_iter().collect::<Result<_>>()?;
    Normaliser::loading(budget, Some(&|id| Id::resolve(id, &data))).run(&object)
}

/// What the untyped storages hold, which only their tensors say.
fn untyped_elements(object: &Value) -> HashMap<String, &'static ElementType> {
    let typed = |tensor: Value| {
        let args =
            tensor.args().filter(|_| tensor.name() == Some("torch._utils._rebuild_tensor_v3"))?;
        let Id::Storage { key, .. } = Id::read(&args.item(0)?.persistent_id()?).ok()? else {
            return None;
        };
        Some((key, element_named(args.item(6)?.name()?.strip_prefix("torch.")?).ok()?))
    };
    object.objects().filter_map(typed).collect()
}

pub(in crate::formats) fn prepare(
    value: &Value,
    protocol: u8,
    keeps_arrays: bool,
) -> Result<WriteJob> {
    let mut lowering = Lowering::new(Storages::Zip);
    let pickle = Pieces::new(&lowering.run(value, keeps_arrays)?, protocol)?.to_vec();
    Ok(Box::new(move |out| {
        let mut archive = Snapshots::new(ZipWriter::new_stream(out));
        let mut add = |name: &str, bytes: &[u8]| -> io::Result<()> {
            // Stored and aligned, so that `torch.load` can map it.
            let options =
                SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
            let options = options.with_alignment(64).large_file(bytes.len() >= u32::MAX as usize);
            archive.out.start_file(format!("archive/{name}"), options)?;
            archive.write_all(bytes)
        };
        add("data.pkl", &pickle)?;
        add("byteorder", b"little")?;
        for (key, storage) in lowering.storages.iter().enumerate() {
            add(&format!("data/{key}"), &storage.data[..storage.byte_len()])?;
        }
        add("version", b"3\n")?;
        Ok(archive.out.finish().map(drop)?)
    }))
}
