//! The cache of packed weights changes speed, and never an answer.

use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokenmill_cpu::PACKING_VERSION;
use tokenmill_engine::{
    Checkpoint, CheckpointOptions, Engine, EngineOptions, Lifecycle, PauseMode, Precision, WeightCache,
};

use crate::support::{Fixture, WEIGHTS, changed, options, retrained, score};

const PROMPT: [u32; 4] = [5, 6, 7, 8];

struct Cache {
    folder: TempDir,
    max_bytes: u64,
}

impl Cache {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), max_bytes: u64::MAX }
    }

    fn settings(&self) -> WeightCache {
        WeightCache { folder: self.folder.path().join("weights"), max_bytes: self.max_bytes }
    }

    fn options(&self) -> EngineOptions {
        EngineOptions { weight_cache: Some(self.settings()), ..options() }
    }

    fn start(&self, folder: &Path) -> Engine {
        let engine = Engine::start(&Checkpoint::open(folder, &Default::default()).unwrap(), &self.options()).unwrap();
        engine.save_weights().unwrap();
        engine
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.settings().list().unwrap().into_iter().map(|entry| entry.path).collect()
    }

    /// The only entry, open for damage.
    fn entry(&self) -> File {
        let [path] = &self.paths()[..] else { panic!("{:?}", self.paths()) };
        std::fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        File::options().write(true).open(path).unwrap()
    }
}

/// The number of this process's mappings of a file.
fn mappings_of(path: &Path) -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    // An entry is mapped at the start of a huge page, with padding around it.
    let is_aligned =
        |line: &&str| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap().is_multiple_of(2 << 20);
    maps.lines().filter(|line| line.ends_with(path.to_str().unwrap())).filter(is_aligned).count()
}

#[test]
fn every_format_gives_the_same_bits_when_mapped_and_packs_as_its_version_says() {
    let mut all_bytes = blake3::Hasher::new();
    for fixture in Fixture::all() {
        let cache = Cache::new();
        let packed = fixture.start(&cache.options());
        let expected = score(&packed, &PROMPT);
        packed.save_weights().unwrap();
        let mapped = fixture.start(&cache.options());
        assert_eq!(mappings_of(&cache.paths()[0]), 2, "{}", fixture.name);
        packed.reset_prefix_cache().unwrap();
        assert!(score(&packed, &PROMPT) == expected && score(&mapped, &PROMPT) == expected, "{}", fixture.name);

        let bytes = std::fs::read(&cache.paths()[0]).unwrap();
        all_bytes.update(&bytes[..bytes.windows(9).rposition(|start| start == br#"{"label":"#).unwrap()]);
    }
    let found = (PACKING_VERSION, &all_bytes.finalize().to_hex()[..16]);
    assert_eq!(found, (6, "94f778aa7a9defea"), "unless the fixtures changed, raise PACKING_VERSION");
}

#[test]
fn other_weights_or_another_form_of_them_get_another_entry() {
    let (fixture, cache) = (Fixture::named("mistral-window"), Cache::new());
    let (copy, new) = (changed(&fixture, |bits| bits), retrained(&fixture));
    cache.start(copy.path());
    cache.start(copy.path());
    assert_eq!(cache.paths().len(), 1);

    let path = copy.path().join(WEIGHTS);
    let written = path.metadata().unwrap().modified().unwrap();
    std::fs::copy(new.path().join(WEIGHTS), &path).unwrap();
    File::open(&path).unwrap().set_modified(written).unwrap();
    for (int8, precision) in [(false, Precision::Int16), (true, Precision::Int16), (false, Precision::F32)] {
        let checkpoint = Checkpoint::open(
            copy.path(),
            &CheckpointOptions { quantizer: int8.then_some(tokenmill_engine::Quantizer::Int8), ..Default::default() },
        )
        .unwrap();
        let [plain, cached] = [options(), cache.options()]
            .map(|options| Engine::start(&checkpoint, &EngineOptions { precision, ..options }).unwrap());
        cached.save_weights().unwrap();
        assert!(score(&cached, &PROMPT) == score(&plain, &PROMPT));
    }
    assert_eq!(cache.paths().len(), 4);
}

#[test]
fn an_entry_that_is_damaged_at_any_time_is_made_again() {
    let (fixture, mut rng) = (Fixture::named("llama3"), fastrand::Rng::with_seed(3));
    let expected = score(&fixture.start(&options()), &PROMPT);
    for round in 0..24 {
        let cache = Cache::new();
        let mut engine = cache.start(&fixture.folder());
        let (file, whole) = (cache.entry(), std::fs::read(&cache.paths()[0]).unwrap());
        let (at, when) = (rng.usize(..whole.len()), ["stopped", "asleep", "awake"][round % 3]);
        if when == "asleep" {
            engine.sleep(PauseMode::Abort).unwrap();
        }
        match round % 2 {
            0 => file.set_len(at as u64).unwrap(),
            _ => file.write_all_at(&[!whole[at]], at as u64).unwrap(),
        }
        // Some kernels keep file times only to the tick, and nobody else damages a file so soon.
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        match when {
            "stopped" => engine = cache.start(&fixture.folder()),
            _ => engine.wake().unwrap(),
        }
        assert!(score(&engine, &PROMPT) == expected, "{when}, at {at}");
        engine.save_weights().unwrap();
        assert!(std::fs::read(&cache.paths()[0]).unwrap() == whole, "{when}, at {at}");
    }
}

#[test]
fn a_wake_finds_damage_that_left_no_sign_on_the_file() {
    let (fixture, cache) = (Fixture::named("llama3"), Cache::new());
    let engine = cache.start(&fixture.folder());
    let expected = score(&engine, &PROMPT);
    engine.sleep(PauseMode::Abort).unwrap();
    let file = cache.entry();
    let written = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[0x11; 4096], 0).unwrap();
    file.set_modified(written).unwrap();
    engine.wake().unwrap();
    assert!(score(&engine, &PROMPT) == expected);
}

#[test]
fn replicas_that_start_together_end_up_with_one_file() {
    let (fixture, cache) = (Fixture::named("llama3"), Cache::new());
    let replicas = [(); 3].map(|()| fixture.start(&cache.options()));
    std::thread::scope(|scope| replicas.iter().for_each(|engine| drop(scope.spawn(|| engine.save_weights().unwrap()))));
    assert_eq!(mappings_of(&cache.paths()[0]), 3);
}

#[test]
fn the_entry_used_longest_ago_is_evicted_unless_it_is_in_use() {
    let (fixture, mut cache) = (Fixture::named("mistral-window"), Cache::new());
    let copies = [(); 3].map(|()| changed(&fixture, |bits| bits));
    let engines = [0, 1].map(|index| cache.start(copies[index].path()));
    cache.max_bytes = cache.paths()[0].metadata().unwrap().size() * 5 / 2;
    let models = || Vec::from_iter(cache.settings().list().unwrap().into_iter().map(|entry| entry.about.unwrap().0));
    let paths = |indices: [usize; 2]| indices.map(|index| copies[index].path().to_str().unwrap());
    engines[1].sleep(PauseMode::Abort).unwrap();
    engines[0].sleep(PauseMode::Abort).unwrap();
    engines[0].wake().unwrap();
    assert_eq!(models(), paths([1, 0]));

    let third =
        Engine::start(&Checkpoint::open(copies[2].path(), &Default::default()).unwrap(), &cache.options()).unwrap();
    assert!(format!("{:#}", third.save_weights().unwrap_err()).contains("running servers use"));
    assert_eq!(models(), paths([1, 0]));
    drop((engines, third));
    cache.start(copies[2].path());
    assert_eq!(models(), paths([0, 2]));
}

#[test]
fn a_cache_that_cannot_be_written_changes_no_answer() {
    let (fixture, blocked, small) = (Fixture::named("llama3"), Cache::new(), Cache { max_bytes: 99, ..Cache::new() });
    std::fs::write(blocked.settings().folder, "a file").unwrap();
    let busy = Cache::new();
    std::fs::create_dir(busy.settings().folder).unwrap();
    let lock = File::create(busy.settings().folder.join("writing.lock")).unwrap();
    lock.lock().unwrap();
    for (cache, cause) in [(blocked, Some("cannot write to")), (small, Some("the cache may have")), (busy, None)] {
        let engine = fixture.start(&cache.options());
        let expected = score(&engine, &PROMPT);
        assert!(cause.is_none_or(|cause| format!("{:#}", engine.save_weights().unwrap_err()).contains(cause)));
        engine.sleep(PauseMode::Abort).unwrap();
        engine.wake().unwrap();
        assert!(score(&engine, &PROMPT) == expected);
    }
}

#[test]
fn updated_weights_outlast_their_folder_and_leave_no_entry() {
    let (fixture, cache) = (Fixture::named("mistral-window"), Cache::new());
    let (engine, new) = (cache.start(&fixture.folder()), retrained(&fixture));
    engine.update_weights(new.path()).unwrap();
    let expected = score(&engine, &PROMPT);
    engine.sleep(PauseMode::Abort).unwrap();
    std::fs::write(new.path().join(WEIGHTS), "the next step's").unwrap();
    engine.wake().unwrap();
    assert!(score(&engine, &PROMPT) == expected);
    assert_eq!(cache.paths().len(), 1);
}

#[test]
fn clearing_removes_a_dead_writers_file_and_nothing_of_anyone_else() {
    let cache = Cache::new();
    cache.start(&Fixture::named("llama3").folder());
    let folder = cache.settings().folder;
    ["writing.partial", "mine.packed"].iter().for_each(|name| std::fs::write(folder.join(name), "x").unwrap());
    assert_eq!(cache.settings().clear(|_| true).unwrap().len(), 1);
    let mut left: Vec<_> = std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["mine.packed", "writing.lock"]);
}
