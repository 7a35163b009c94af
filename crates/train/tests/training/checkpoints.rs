//! Saving and resuming.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use tokenmill_engine::AdapterWeights;
use tokenmill_train::{Loss, Trainer, read_config, save_weights};

use crate::{CONFIG, assert_refused, example, start, train, trained};

#[test]
fn a_resumed_run_continues_with_the_same_bits() {
    for name in ["phi3-partial-rotary", "qwen3-moe", "qwen3.5-moe", "gpt-oss"] {
        let root = tempfile::tempdir().unwrap();
        let (folder, mut trainer) = (root.path().join("run/last"), trained(&start(name)));
        trainer.save(&folder, "tiny").unwrap();
        train(&mut trainer, 1);
        trainer.forward_backward(&[example(2, 9)], Loss::CrossEntropy).unwrap();
        trainer.save(&folder, "tiny").unwrap();
        assert_eq!(fs::read_dir(root.path().join("run")).unwrap().count(), 1);
        assert_eq!(read_config(&folder).unwrap(), CONFIG);
        assert!(
            AdapterWeights::read(&start(name).model().open_adapter(&folder).unwrap()).unwrap() == trainer.weights()
        );

        let [mut resumed, mut afresh] = [true, false].map(|all| Trainer::load(&start(name), &folder, all).unwrap());
        assert!(afresh.weights() == trainer.weights());
        for trainer in [&mut trainer, &mut resumed, &mut afresh] {
            (3..5).for_each(|seed| train(trainer, seed));
        }
        assert!(resumed.weights() == trainer.weights() && afresh.weights() != trainer.weights());
    }
}

/// Runs itself as a child process, which saves two states in turn until it is killed.
#[test]
fn a_killed_save_loses_nothing() {
    const FOLDER: &str = "SAVE_UNTIL_KILLED";
    let engine = start("llama3");
    let states = [Trainer::new(&engine, &CONFIG).unwrap(), trained(&engine)];
    if let Some(folder) = std::env::var_os(FOLDER) {
        for state in states.iter().cycle() {
            state.save(&folder, "tiny").unwrap();
            eprintln!("saved");
        }
    }
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("last");
    for round in 0..30 {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "checkpoints::a_killed_save_loses_nothing", "--nocapture"]).env(FOLDER, &folder);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let first = lines.next();
        std::thread::sleep(Duration::from_micros(round * 370));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(first.unwrap().unwrap(), "saved");
        let found = Trainer::load(&engine, &folder, true).unwrap().weights();
        assert!(states.iter().any(|state| state.weights() == found));
    }
}

#[test]
fn damaged_checkpoints_are_refused() {
    let (root, engine) = (tempfile::tempdir().unwrap(), start("llama3"));
    let folder = root.path().join("last");
    trained(&engine).save(&folder, "tiny").unwrap();
    let load = || Trainer::load(&engine, &folder, true);
    for name in ["training.json", "adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors"] {
        let (path, intact) = (folder.join(name), fs::read(folder.join(name)).unwrap());
        let mut flipped = intact.clone();
        *flipped.last_mut().unwrap() ^= 1;
        for damaged in [&flipped[..], &intact[..intact.len() / 2]] {
            fs::write(&path, damaged).unwrap();
            assert_refused(load(), &format!("{name} is damaged"));
        }
        fs::remove_file(&path).unwrap();
        assert_refused(load(), &format!("cannot read {name}"));
        fs::write(&path, intact).unwrap();
    }
    let manifest = fs::read_to_string(folder.join("training.json")).unwrap();
    for (text, cause) in [
        (r#"{"format_version": 2}"#.to_owned(), "format version 2, and this release reads version 1"),
        (manifest.replace(r#""rank": 4"#, r#""rank": 5"#), "rank and alpha"),
    ] {
        fs::write(folder.join("training.json"), text).unwrap();
        assert_refused(load(), cause);
    }
}

#[test]
fn a_checkpoint_must_fit_the_model_and_have_what_is_asked_for() {
    let (root, engine) = (tempfile::tempdir().unwrap(), start("llama3"));
    let folder = root.path().join("last");
    save_weights(&folder, &trained(&engine).weights(), &CONFIG, Default::default()).unwrap();
    assert_refused(Trainer::load(&engine, &folder, true), "without optimizer state");
    for other in ["mistral-window", "phi3-longrope"] {
        assert_refused(Trainer::load(&start(other), &folder, false), "another model");
    }
}

#[test]
fn a_save_replaces_nothing_but_a_checkpoint() {
    let root = tempfile::tempdir().unwrap();
    let (notes, trainer) = (root.path().join("mine/notes.txt"), trained(&start("llama3")));
    fs::create_dir(root.path().join("mine")).unwrap();
    fs::write(&notes, "keep").unwrap();
    assert_refused(trainer.save(root.path().join("mine"), "tiny"), "not a checkpoint");
    assert_refused(trainer.save(&notes, "tiny"), "cannot save");
    assert_refused(trainer.save(root.path().join(".saving"), "tiny"), "cannot have that name");
    assert_eq!(fs::read_to_string(&notes).unwrap(), "keep");
}

/// PEFT looks for the decoder under `language_model`, and must leave the tower's own `q_proj` alone.
#[test]
fn a_first_release_checkpoint_of_a_model_with_a_tower_resumes_and_is_saved_under_pefts_names() {
    let stored = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/gemma3-vision-v1");
    let (root, engine) = (tempfile::tempdir().unwrap(), start("gemma3-vision"));
    let (folder, mut old) = (root.path().join("last"), Trainer::load(&engine, &stored, true).unwrap());
    old.save(&folder, "tiny").unwrap();
    let names = String::from_utf8_lossy(&fs::read(folder.join("adapter_model.safetensors")).unwrap()).into_owned();
    assert!(names.contains("base_model.model.model.language_model.layers.0."));
    assert!(fs::read_to_string(folder.join("adapter_config.json")).unwrap().contains("vision_tower"));

    let mut new = Trainer::load(&engine, &folder, true).unwrap();
    train(&mut old, 1);
    train(&mut new, 1);
    assert!(new.weights() == old.weights());
}
