//! Downloads and the cache, against a mock of the Hub.

mod mirrors;
mod mock;
mod refresh;

use std::fs;
use std::path::{Path, PathBuf};

use mock::{Fault, Files, Mock, REPO, TOKEN, digest};
use tempfile::TempDir;
use tokenmill_hub::{Hub, Refresh};

const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const LAST: &str = SHARDS[1];
const UNNEEDED: [&str; 3] = ["README.md", "consolidated.safetensors", "onnx/model.safetensors"];

fn files(names: &[&str]) -> Files {
    names.iter().map(|&name| (name.to_owned(), name.bytes().cycle().take(50_000).collect())).collect()
}

fn model() -> Files {
    let small = ["config.json", "tokenizer.json", "tokenizer_config.json", "additional_chat_templates/tool_use.jinja"];
    let mut model = files(&[&small[..], &SHARDS, &UNNEEDED].concat());
    let index = serde_json::json!({"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}});
    model.insert("model.safetensors.index.json".into(), index.to_string().into());
    model
}

/// A Hub with a model on its main branch, and an empty cache.
struct World {
    mock: Mock,
    hub: Hub,
    commit: String,
    _cache: TempDir,
}

impl World {
    fn with(files: &Files) -> Self {
        let (mock, cache) = (Mock::start(), tempfile::tempdir().unwrap());
        let hub = Hub {
            endpoint: mock.endpoint.clone(),
            cache: cache.path().into(),
            token: None,
            offline: false,
            refresh: Refresh::Quick,
        };
        Self { commit: mock.publish("main", files), mock, hub, _cache: cache }
    }

    fn repo(&self) -> PathBuf {
        self.hub.cache.join("models--mill--tiny")
    }

    fn resolve(&self) -> anyhow::Result<PathBuf> {
        self.hub.resolve(REPO, None, true)
    }

    fn refreshing(&self, refresh: Refresh) -> anyhow::Result<PathBuf> {
        Hub { refresh, ..self.hub.clone() }.resolve(REPO, None, true)
    }

    /// Leaves these files in the cache as Python's tools do, with no listing.
    fn cache_as_python(&self, files: &Files) -> PathBuf {
        let snapshot = self.repo().join("snapshots").join(&self.commit);
        let ref_file = (self.repo().join("refs/main"), self.commit.as_bytes());
        for (path, bytes) in files.iter().map(|(name, bytes)| (snapshot.join(name), &bytes[..])).chain([ref_file]) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        snapshot
    }

    fn offline(&self) -> Hub {
        Hub { offline: true, ..self.hub.clone() }
    }

    /// Where each request for a file began, since the last call.
    fn offsets(&self, file: &str) -> Vec<usize> {
        let files = self.mock.take_seen().into_iter().filter(|seen| seen.path.starts_with("/files/"));
        files.filter(|seen| seen.path.ends_with(file)).map(|seen| seen.offset).collect()
    }
}

#[track_caller]
fn assert_whole(snapshot: &Path) {
    for (name, bytes) in model() {
        let expected = (!UNNEEDED.contains(&name.as_str())).then_some(bytes);
        assert!(fs::read(snapshot.join(&name)).ok() == expected, "{name}");
    }
}

#[track_caller]
fn assert_says(result: anyhow::Result<PathBuf>, phrases: &[&str]) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{phrases:?} are not all in: {message}");
}

#[test]
fn a_download_takes_the_standard_layout() {
    let world = World::with(&model());
    let snapshot = world.resolve().unwrap();
    assert_eq!(snapshot, world.repo().join("snapshots").join(&world.commit));
    assert_whole(&snapshot);
    assert_eq!(fs::read_to_string(world.repo().join("refs/main")).unwrap(), world.commit);
    for name in ["config.json", LAST] {
        let blob = Path::new("../../blobs").join(digest(name, &model()[name]));
        assert_eq!(fs::read_link(snapshot.join(name)).unwrap(), blob);
    }
}

#[test]
fn a_cached_branch_costs_one_request_and_a_cached_commit_none() {
    let mut without_tokenizer = model();
    without_tokenizer.remove("tokenizer.json");
    for files in [model(), without_tokenizer, files(&["tiny.gguf"])] {
        let world = World::with(&files);
        let path = world.resolve().unwrap();
        world.mock.take_seen();
        assert_eq!(world.resolve().unwrap(), path);
        assert_eq!(world.mock.take_seen().len(), 1);
        assert_eq!(world.refreshing(Refresh::Never).unwrap(), path);
        assert_eq!(world.hub.resolve(REPO, Some(&world.commit), true).unwrap(), path);
        assert_eq!(world.offline().resolve(REPO, None, true).unwrap(), path);
        assert_eq!(world.mock.take_seen().len(), 0);
    }
}

#[test]
fn shards_are_not_needed_beside_the_whole_weights() {
    let mut both = model();
    both.extend(files(&["model.safetensors"]));
    let mut stale_index = both.clone();
    stale_index.retain(|name, _| !SHARDS.contains(&name.as_str()));
    for files in [both, stale_index] {
        let world = World::with(&files);
        let path = world.resolve().unwrap();
        assert!(path.join("model.safetensors").exists() && !path.join(LAST).exists());
        assert_eq!(world.offline().resolve(REPO, None, true).unwrap(), path);
        fs::remove_dir_all(world.repo().join("listings")).unwrap();
        assert_eq!(world.offline().resolve(REPO, None, true).unwrap(), path);
    }
}

#[test]
fn a_listing_that_goes_round_is_given_up_on() {
    let world = World::with(&model());
    world.mock.state().circular = true;
    assert_says(world.resolve(), &[REPO, "never ends"]);
}

#[test]
fn an_embedder_gets_its_modules_even_if_transformers_cached_it_without_them() {
    let modules = ["modules.json", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"];
    let mut model = files(
        &[&["model.safetensors", "vocab.txt", "tokenizer_config.json", "onnx/config.json"][..], &modules].concat(),
    );
    model.insert("config.json".into(), br#"{"architectures": ["BertModel"]}"#.into());
    let world = World::with(&model);
    let path = world.resolve().unwrap();
    assert!(path.join("vocab.txt").exists() && !path.join("onnx").exists());
    fs::remove_dir_all(world.repo().join("listings")).unwrap();
    assert_eq!(world.offline().resolve(REPO, None, true).unwrap(), path);

    modules.iter().for_each(|name| fs::remove_file(path.join(name)).unwrap());
    assert_says(world.offline().resolve(REPO, None, true), &["not wholly"]);
    world.resolve().unwrap();
    assert!(modules.iter().all(|name| path.join(name).exists()));
}

#[test]
fn offline_mode_asks_for_nothing() {
    let world = World::with(&model());
    assert_says(world.offline().resolve(REPO, None, true), &[REPO, "HF_HUB_OFFLINE"]);
    assert_eq!(world.mock.take_seen().len(), 0);
}

#[test]
fn a_broken_connection_resumes_where_it_stopped() {
    let world = World::with(&model());
    world.mock.fail(LAST, &[Fault::Cut(1000), Fault::Status(503), Fault::Cut(20_000)]);
    assert_whole(&world.resolve().unwrap());
    assert_eq!(world.offsets(LAST), [0, 1000, 1000, 21_000]);
}

#[test]
fn a_server_that_ignores_ranges_starts_the_file_again() {
    let world = World::with(&model());
    world.mock.fail(LAST, &[Fault::Cut(1000), Fault::IgnoreRange]);
    assert_whole(&world.resolve().unwrap());
    assert_eq!(world.offsets(LAST), [0, 1000]);
}

#[test]
fn an_interrupted_run_is_never_taken_for_a_whole_one_and_the_next_resumes() {
    for (file, weights) in [(LAST, true), ("tokenizer_config.json", false)] {
        let world = World::with(&model());
        // A commit needs no ref, so only the files can tell that the run was cut short.
        let resolve = |hub: &Hub| hub.resolve(REPO, Some(&world.commit), weights);
        world.mock.fail(file, &[Fault::Cut(7000), Fault::Status(400)]);
        assert_says(resolve(&world.hub), &["cannot download", file]);
        assert!(!world.repo().join("snapshots").join(&world.commit).join(file).exists());
        assert_says(resolve(&world.offline()), &["is not wholly in"]);

        world.mock.take_seen();
        assert!(fs::read(resolve(&world.hub).unwrap().join(file)).unwrap() == model()[file]);
        assert_eq!(world.offsets(""), [7000]);
    }
}

#[test]
fn a_hub_that_stays_down_is_given_up_on() {
    let world = World::with(&model());
    world.mock.fail(LAST, &[Fault::Status(503); 20]);
    assert_says(world.resolve(), &[LAST, "HTTP 503", "run again to resume"]);
}

#[test]
fn wrong_bytes_never_enter_the_cache() {
    for file in ["config.json", LAST] {
        let world = World::with(&model());
        world.mock.fail(file, &[Fault::FlipBit]);
        assert_says(world.resolve(), &[file, "checksum"]);
        assert!(!world.repo().join("blobs").join(digest(file, &model()[file])).exists());
        assert_whole(&world.resolve().unwrap());
    }
}

#[test]
fn a_damaged_partial_file_is_fetched_afresh() {
    for len in [300, 50_000, 60_000] {
        let world = World::with(&model());
        let blobs = world.repo().join("blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(digest(LAST, &model()[LAST]) + ".incomplete"), vec![0; len]).unwrap();
        assert_whole(&world.resolve().unwrap());
    }
}

#[test]
fn a_snapshot_that_another_tool_left_is_used_or_completed() {
    let world = World::with(&model());
    let mut needed = model();
    needed.retain(|name, _| !UNNEEDED.contains(&name.as_str()));
    let snapshot = world.cache_as_python(&needed);
    assert_eq!(world.offline().resolve(REPO, None, true).unwrap(), snapshot);

    fs::remove_file(snapshot.join(LAST)).unwrap();
    assert_says(world.offline().resolve(REPO, None, true), &["is not wholly in"]);
    assert_whole(&world.resolve().unwrap());
    assert_eq!(world.offsets(".safetensors"), [0]);
}

#[test]
fn without_weights_only_the_small_files_come() {
    let world = World::with(&model());
    assert!(world.hub.resolve(REPO, None, false).unwrap().join("tokenizer.json").exists());
    assert_eq!(world.offsets(".safetensors"), [0; 0]);
    assert_whole(&world.resolve().unwrap());
}

#[test]
fn two_downloads_at_once_fetch_each_file_once() {
    let world = World::with(&model());
    std::thread::scope(|scope| {
        let other = scope.spawn(|| world.resolve().unwrap());
        assert_whole(&world.resolve().unwrap());
        assert_whole(&other.join().unwrap());
    });
    assert_eq!(world.offsets(".safetensors"), [0, 0]);
}

#[test]
fn revisions_live_side_by_side_and_share_their_files() {
    let world = World::with(&model());
    let mut changed = model();
    changed.insert("config.json".into(), b"{}".into());
    let commit = world.mock.publish("refs/pr/7", &changed);
    let main = world.resolve().unwrap();
    world.mock.take_seen();

    let other = world.hub.resolve(REPO, Some("refs/pr/7"), true).unwrap();
    assert_eq!(fs::read(other.join("config.json")).unwrap(), b"{}");
    assert_eq!(fs::read_to_string(world.repo().join("refs/refs/pr/7")).unwrap(), commit);
    assert_eq!(world.offsets(".safetensors"), [0; 0]);
    assert_whole(&main);
    assert_says(world.hub.resolve(REPO, Some("v9"), true), &["no such revision", "v9"]);
    assert_says(world.hub.resolve(REPO, Some("../main"), true), &["not a branch, tag or commit"]);
}

#[test]
fn a_snapshot_without_its_saved_prompts_serves_offline_and_gains_them_online() {
    const PROMPTS: &str = "config_sentence_transformers.json";
    let world = World::with(&model().into_iter().chain(files(&[PROMPTS])).collect());
    let snapshot = world.resolve().unwrap();
    fs::remove_file(snapshot.join(PROMPTS)).unwrap();
    assert_eq!(world.offline().resolve(REPO, None, true).unwrap(), snapshot);
    assert!(world.resolve().unwrap().join(PROMPTS).exists());
}

#[test]
fn a_gated_model_names_the_token() {
    for files in [model(), files(&["tiny.gguf"])] {
        let world = World::with(&files);
        world.mock.state().gated = true;
        let with = |token: &str| Hub { token: Some(token.into()), ..world.hub.clone() }.resolve(REPO, None, true);
        assert_says(world.resolve(), &["`mill/tiny` is gated", "set HF_TOKEN"]);
        assert_says(with("hf_other"), &["`mill/tiny` is gated", "check that HF_TOKEN is valid"]);
        assert!(with(TOKEN).unwrap().exists());
    }
}

#[test]
fn a_redirect_to_storage_resumes_and_carries_no_token() {
    let (mut world, storage) = (World::with(&model()), Mock::start());
    storage.publish("main", &model());
    storage.fail(LAST, &[Fault::Cut(1000)]);
    world.mock.state().storage = Some(storage.endpoint.clone());
    world.hub.token = Some(TOKEN.into());
    assert_whole(&world.resolve().unwrap());
    let seen: Vec<_> = storage.take_seen().iter().map(|seen| (seen.offset, seen.authorized)).collect();
    assert_eq!(seen, [(0, false), (0, false), (1000, false)]);
}

#[test]
fn one_gguf_file_is_chosen_by_its_quantisation() {
    let parts = ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"];
    let world = World::with(&files(&["tiny-BF16.gguf", "tiny-F16.gguf", "mmproj-F16.gguf", parts[0], parts[1]]));
    let resolve = |variant: &str| world.hub.resolve(&format!("{REPO}:{variant}"), None, true);
    assert!(resolve("f16").unwrap().ends_with("tiny-F16.gguf"));
    assert_eq!(world.offsets(".gguf").len(), 2, "the model and its mmproj file");
    assert!(resolve("Q8_0").unwrap().ends_with(parts[0]));
    assert_eq!(world.offsets(".gguf").len(), 2);
    assert_says(resolve("Q2_K"), &["name one GGUF file", "tiny-BF16.gguf"]);
    assert_says(world.resolve(), &["name one GGUF file"]);
}

#[test]
fn other_names_are_used_as_they_are_or_refused_with_their_cause() {
    let world = World::with(&files(&["config.json", "pytorch_model.bin"]));
    let resolve = |name: &str| world.hub.resolve(name, None, true);
    assert_eq!(resolve(world.hub.cache.to_str().unwrap()).unwrap(), world.hub.cache);
    for name in ["./no-such-folder", "/no/such/folder", "missing.gguf", "two words"] {
        assert_says(resolve(name), &[name, "does not exist here"]);
    }
    assert_eq!(world.mock.take_seen().len(), 0);
    assert_says(resolve("mill/absent"), &["cannot find `mill/absent` at `main` here or on the Hub", "HF_TOKEN"]);
    assert_says(resolve(REPO), &["no safetensors or GGUF weights"]);
}
