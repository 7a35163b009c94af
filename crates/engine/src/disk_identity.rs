//! Digests of everything that decides a block's bytes besides its key. Names and paths play no part.

use std::hint::black_box;
use std::time::SystemTime;

use anyhow::{Context, Result};
use blake3::{Hash, Hasher};
use bytemuck::cast_slice;
use tokenmill_model::files::DataFile;

use crate::disk::{DIGESTS, DiskCache, Folder, Store};
use crate::weights::Weights;
use crate::{AdapterModules, Pool, SharedModel};

const PIECE_BYTES: u64 = 1 << 20;

/// For `weights` as `model` runs them. It reads in full each of their files that the folder does not know.
pub fn open_store(options: &DiskCache, model: &SharedModel, weights: &Weights) -> Result<Store> {
    let device = &model.devices.serving;
    let device_identity = device.cache_identity().with_context(|| {
        format!("--kv-cache-dir cannot be used on {device}: it needs the CPU or CUDA, without --tensor-parallel-size")
    })?;
    options.prepare()?;
    let identity = of_model(model, weights, &device_identity, &mut options.open())?;
    Store::open(options, identity, device.block_bytes(&model.layout), model.layout.state.blocks)
}

/// `device` is its cache identity.
fn of_model(model: &SharedModel, weights: &Weights, device: &str, folder: &mut Folder) -> Result<Hash> {
    let tower = weights.tower.as_ref().map(|tower| &tower.checkpoint);
    let mut hasher = Hasher::new();
    let settings = (
        [env!("TOKENMILL_SOURCES"), device, &weights.checkpoint.reading(), weights.cpu.matrices()],
        &model.layout,
        Vec::from_iter(model.spec.rotations(model.stated_context)),
        tower.map(|tower| &tower.spec),
    );
    hasher.update(format!("{settings:?}").as_bytes()).update(cast_slice(&system_mathematics()));
    for file in weights.checkpoint.files().into_iter().chain(tower.iter().flat_map(|tower| tower.files())) {
        hasher.update(&of_file(file, folder, &model.devices.cpu.machine.pool)?);
    }
    Ok(hasher.finalize())
}

/// The same in whichever order the modules are stored.
pub fn adapter_digest(adapter: &dyn AdapterModules) -> Result<[u8; 32]> {
    let mut digests = Vec::<[u8; 32]>::new();
    adapter.for_each_module(&mut |name, module| {
        let mut hasher = Hasher::new();
        hasher.update(format!("{:?}", (name, module.rank, module.scale, module.a.len(), module.b.len())).as_bytes());
        hasher.update(cast_slice(&module.a)).update(cast_slice(&module.b));
        digests.push(hasher.finalize().into());
        Ok(())
    })?;
    digests.sort_unstable();
    Ok(blake3::hash(digests.as_flattened()).into())
}

/// Samples of the C library's functions that RoPE and routing call, which differ between its releases.
fn system_mathematics() -> Vec<f64> {
    let samples = |step: u16| {
        let narrow = black_box(f32::from(step) * 0.731);
        let wide = f64::from(narrow);
        let of_narrow = [narrow.sin(), narrow.cos(), narrow.ln(), (narrow / -200.0).exp(), narrow.powf(0.37)];
        of_narrow.map(f64::from).into_iter().chain([wide.sin(), wide.cos(), wide.ln(), wide.powf(0.37)])
    };
    (1..4096).flat_map(samples).collect()
}

/// A file is read in full only once, since its digest is cached under its inode and times.
fn of_file(file: &DataFile, folder: &mut Folder, pool: &Pool) -> Result<Vec<u8>> {
    let name = format!("{DIGESTS}/{}", blake3::hash(&file.identity()?));
    if let Some(digest) = folder.read(&name, blake3::OUT_LEN) {
        return Ok(digest);
    }
    let mut hasher = Hasher::new();
    let starts = Vec::from_iter((0..file.len).step_by(PIECE_BYTES as usize));
    // In short regions, since other engines may share the pool.
    for starts in starts.chunks(4 * pool.threads()) {
        let mut digests = Vec::from_iter(starts.iter().map(|_| Ok(Hash::from([0; 32]))));
        pool.for_each(&mut digests, |index, digest| {
            let start = starts[index];
            let mut piece = Vec::new();
            *digest =
                file.read(start, PIECE_BYTES.min(file.len - start) as usize, &mut piece).map(|()| blake3::hash(&piece));
        });
        for digest in digests {
            hasher.update(digest?.as_bytes());
        }
    }
    file.require_unchanged()?;
    let digest = hasher.finalize().as_bytes().to_vec();
    if file.is_untouched() {
        // Failing to keep it only slows the next start.
        let _ = folder.write(&name, &digest, SystemTime::now());
    }
    Ok(digest)
}
