//! Saving to a path never costs the previous file.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use super::*;

/// Set for a copy of this program that is to save there for ever.
const SAVER_PATH: &str = "FUSESTEP_TEST_SAVER_PATH";
const SAVER: [&str; 3] =
    ["checkpoints::files::a_hundred_kills_lose_nothing", "--exact", "--nocapture"];
const ELEMENTS: usize = 1 << 16;

/// After `n` steps every weight is `n`.
fn counter() -> CpuOptimizer {
    let mut description = Description::new(Momentum { lr: 1.0, beta: 0.0, maximize: true });
    let id = description.add_tensor(Tensor::new("w", [ELEMENTS]));
    let mut optimizer = CpuOptimizer::new(description).unwrap();
    optimizer.write_grads(id, &[1.0; ELEMENTS]).unwrap();
    optimizer
}

fn count_at(path: &Path) -> u32 {
    let mut optimizer = counter();
    optimizer.load(path).unwrap();
    let steps = optimizer.report().unwrap().applied_steps;
    assert!(optimizer.read_weights(id(&optimizer, "w")).unwrap() == [steps as f32; ELEMENTS]);
    steps
}

fn keep_saving(path: &Path) -> ! {
    let mut optimizer = counter();
    optimizer.load(path).unwrap();
    loop {
        println!("\nsaved {}", optimizer.report().unwrap().applied_steps);
        optimizer.step().unwrap();
        optimizer.save(path).unwrap_or_else(|error| panic!("{error}"));
    }
}

fn files_in(folder: &tempfile::TempDir) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_hundred_kills_lose_nothing() {
    if let Some(path) = env::var_os(SAVER_PATH) {
        keep_saving(path.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    counter().save(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let mut killed_while_writing = 0;
    while killed_while_writing < 100 {
        let mut command = Command::new(env::current_exe().unwrap());
        let command = command.args(SAVER).env(SAVER_PATH, &path).stdout(Stdio::piped());
        let mut saver = command.spawn().unwrap();
        let lines = BufReader::new(saver.stdout.take().unwrap()).lines();
        let mut saves = lines.filter_map(|line| line.ok()?.strip_prefix("saved ")?.parse().ok());
        // By the second line a save has finished, and has cleared what the last kill left.
        let second: u32 = saves.nth(1).unwrap();
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..8000)));
        saver.kill().unwrap();
        saver.wait().unwrap();
        let confirmed = saves.last().unwrap_or(second);
        assert!((confirmed..=confirmed + 1).contains(&count_at(&path)));
        assert!(files_in(&folder) <= 2, "abandoned files pile up");
        killed_while_writing += files_in(&folder) - 1;
    }
}

#[test]
#[cfg(unix)]
fn running_out_of_space_leaves_the_previous_file_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    counter().save(&path).unwrap();
    let output =
        crate::support::limited("trap '' XFSZ; ulimit -f 100", env::current_exe().unwrap())
            .args(SAVER)
            .env(SAVER_PATH, &path)
            .output()
            .unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(&format!("cannot write {path:?}: File too large")), "{message}");
    assert_eq!((count_at(&path), files_in(&folder)), (0, 1));
}

#[test]
fn a_writer_that_fills_up_gives_an_error() {
    let optimizer = counter();
    let len = saved(&optimizer).len();
    for room in [0, 100, len / 2, len - 1] {
        let error = optimizer.save_to(&mut vec![0; room][..], Weights::Owned).unwrap_err();
        assert!(matches!(error, Error::Io { .. }), "{error}");
    }
}

#[test]
fn a_path_that_is_no_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for path in [folder.path().to_owned(), folder.path().join("missing/run")] {
        for error in [counter().save(&path).unwrap_err(), counter().load(&path).unwrap_err()] {
            assert!(error.to_string().contains(&format!("{path:?}")), "{error}");
        }
    }
    assert_eq!(files_in(&folder), 0);
}

#[test]
#[cfg(unix)]
fn links_and_permissions_survive_and_an_open_checkpoint_is_undisturbed() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let [link, file, plain] =
        ["latest", &"long".repeat(63), "plain"].map(|name| folder.path().join(name));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    symlink(file.file_name().unwrap(), &link).unwrap();
    fs::write(&plain, "").unwrap();
    let mut optimizer = counter();
    optimizer.save(&link).unwrap();
    assert_eq!(mode(&file), mode(&plain));

    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    let open = Checkpoint::open(&link).unwrap();
    optimizer.step().unwrap();
    optimizer.save(&link).unwrap();
    assert!(link.is_symlink());
    assert_eq!((count_at(&file), mode(&file)), (1, 0o640));
    optimizer.load_from(&open, LoadOptions::default()).unwrap();
    assert!(saved(&optimizer) == saved(&counter()));
}

#[test]
fn a_file_that_is_rewritten_while_it_is_open_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut optimizer) = (folder.path().join("run"), counter());
    optimizer.step().unwrap();
    let other = saved(&optimizer);
    for rewritten in [&other[..0], &other[..other.len() / 2], &other] {
        counter().save(&path).unwrap();
        let open = Checkpoint::open(&path).unwrap();
        fs::write(&path, rewritten).unwrap();
        let loading = optimizer.load_from(&open, LoadOptions::default());
        for error in [loading.unwrap_err(), open.read_weights("w").unwrap_err()] {
            assert!(error.to_string().contains("has changed since it was opened"), "{error}");
        }
        assert!(saved(&optimizer) == other);
    }
}

#[test]
fn threads_can_save_to_one_path_and_load_from_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let keep_saving = || {
        let mut optimizer = CpuOptimizer::new(Description::new(Sgd::default())).unwrap();
        for _ in 0..150 {
            optimizer.save(&path).unwrap();
            optimizer.load(&path).unwrap();
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(keep_saving))));
    assert_eq!(files_in(&folder), 1);
}
