use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use super::*;
use crate::common::kernels::{submit_and_read, zeroed};

#[track_caller]
fn assert_close(got: &[f32], recorded: &WeightsFile, key: &str, tolerance: f32) {
    let expected = recorded.read(key).unwrap();
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert_eq!(got.len(), expected.len());
    for (got, expected) in got.iter().zip(expected) {
        assert!((got - expected).abs() <= tolerance * largest, "{key}: {got} is not {expected}");
    }
}

/// `tests/cases/record_stages.py` has recorded the run, with `add_param_group` for each new stage.
#[test]
fn the_stages_end_where_pytorchs_do() -> Result<()> {
    const STEPS: u32 = 12;
    let recorded =
        WeightsFile::from_bytes(include_bytes!("../../tests/fixtures/stages.safetensors"))?;
    let (gpu, folder) = (Gpu::open()?, tempfile::tempdir()?);
    let mut optimizer = start(&gpu, &pretrained(folder.path())?, STEPS)?;
    for step in 0..STEPS {
        if step % (STEPS / 3) == 0 {
            begin_stage(&mut optimizer, step / (STEPS / 3))?;
        }
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        Network::new(&optimizer)?.record_gradients(&mut encoder);
        submit_and_read::<f32>(&gpu, encoder, &zeroed(&gpu, 4))?;
        // The kernels must agree with autograd. Then both optimizers get the very same gradients.
        for (id, tensor) in optimizer.description().clone().tensors() {
            let key = format!("grad/{step}/{}", tensor.name);
            assert_close(&optimizer.read_grads(id)?, &recorded, &key, 1e-4);
            optimizer.write_grads(id, &recorded.read(&key)?)?;
        }
        optimizer.step()?;
    }
    for name in tensors().map(|tensor| tensor.name) {
        let id = optimizer.find(&name).unwrap();
        assert_close(&optimizer.read_weights(id)?, &recorded, &format!("weights/{name}"), 1e-6);
        let state = optimizer.read_state(id)?;
        assert_close(&[state.step as f32], &recorded, &format!("step/{name}"), 0.0);
        for (array, values) in &state.arrays {
            assert_close(values, &recorded, &format!("{array}/{name}"), 1e-6);
        }
    }
    Ok(())
}

/// The test runs itself as the process to kill.
#[test]
fn a_killed_run_exports_what_an_unbroken_one_does() -> Result<()> {
    const VICTIMS_FOLDER: &str = "FUSESTEP_STAGES_FOLDER";
    let is_last =
        |line: &str| line.starts_with(&format!("step {}", STAGE_STEPS + STEPS_BETWEEN_SAVES));
    let gpu = Gpu::open()?;
    if let Some(folder) = std::env::var_os(VICTIMS_FOLDER) {
        return fine_tune(&gpu, folder.as_ref(), |line| {
            eprintln!("{line}");
            // It waits for its end, so that it cannot finish first.
            if is_last(&line) {
                std::io::stdin().lines().for_each(drop);
            }
        });
    }
    let [killed, unbroken] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let mut victim = Command::new(std::env::current_exe()?)
        .args(["a_killed_run", "--nocapture"])
        .env(VICTIMS_FOLDER, killed.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut output = BufReader::new(victim.stderr.take().unwrap()).lines();
    assert!(output.any(|line| is_last(&line.unwrap())));
    victim.kill()?;
    assert!(!victim.wait()?.success());

    let [resumed, whole] = [&killed, &unbroken].map(|folder| {
        let mut lines = Vec::new();
        fine_tune(&gpu, folder.path(), |line| lines.push(line)).unwrap();
        lines.pop();
        (lines, std::fs::read(folder.path().join("model.safetensors")).unwrap())
    });
    assert!(resumed.1 == whole.1);
    assert!(resumed.0.len() < whole.0.len() && whole.0.ends_with(&resumed.0));
    let losses: Vec<f32> =
        whole.0.iter().filter_map(|line| line.split_once("loss ")?.1.parse().ok()).collect();
    let ends: Vec<_> =
        losses.chunks(losses.len() / 3).map(|stage| stage[stage.len() - 1]).collect();
    assert!(ends[0] > ends[1] && ends[1] > ends[2], "the stages end at the losses {ends:?}");
    Ok(())
}
