//! Checkpoint files as other programs and threads leave them.

use burn::module::{Module, ParamGroup};
use fusestep_burn::fusestep::{
    AdamW, Checkpoint, CpuOptimizer, Description, Sgd, StepOptions, Tensor, Weights,
};
use fusestep_burn::{FusedConfig, FusedOptimizer};

use crate::editing::{arrays, serialized, with_element, with_manifest};
use crate::support::*;

const SHAPES: [[usize; 2]; 2] = [[40, 40], [1, 5]];

fn trained() -> (FusedOptimizer, Vec<u8>) {
    let mut optimizer = adamw(StepOptions { ema_decay: Some(0.5), ..Default::default() });
    train(&mut optimizer, model(&SHAPES), 0..1);
    let bytes = optimizer.to_bytes().unwrap();
    (optimizer, bytes)
}

#[test]
fn a_damaged_file_changes_nothing() {
    let ((mut optimizer, bytes), file) = (trained(), tempfile::NamedTempFile::new().unwrap());
    let with_nan = |key| (with_element(&bytes, key, 3, &f32::NAN.to_le_bytes()), "[3] is NaN");
    let cut = (bytes[..bytes.len() - 1].to_vec(), "truncated");
    for (damaged, cause) in [cut, with_nan("average/0"), with_nan("exp_avg/1")] {
        std::fs::write(&file, damaged).unwrap();
        let error = optimizer.load(&file).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(optimizer.to_bytes().unwrap() == bytes);
    }
}

#[test]
fn saved_weights_that_are_not_finite_are_not_handed_to_the_module() {
    let mut description = Description::new(AdamW::default());
    description.add_tensor(Tensor::new("0", [4]));
    let mut bytes = Vec::new();
    CpuOptimizer::new(description).unwrap().save_to(&mut bytes, Weights::Owned).unwrap();
    let checkpoint =
        Checkpoint::from_bytes(with_element(&bytes, "weights/0", 3, &f32::NAN.to_le_bytes()));
    assert!(checkpoint.unwrap().read_weights("0").unwrap_err().to_string().contains("[3] is NaN"));
}

#[test]
fn a_file_that_is_copied_over_during_a_load_gives_an_error() {
    let ((mut optimizer, bytes), file) = (trained(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, &bytes).unwrap();
    let open = Checkpoint::open(&file).unwrap();
    std::fs::write(&file, b"").unwrap();
    optimizer.load_from(&open).unwrap_err();
    assert!(optimizer.to_bytes().unwrap() == bytes);
}

#[test]
fn two_threads_can_save_to_a_path_that_is_open() {
    let (folder, (mut optimizer, bytes)) = (tempfile::tempdir().unwrap(), trained());
    let path = &folder.path().join("optimizer");
    optimizer.save(path).unwrap();
    let open = Checkpoint::open(path).unwrap();
    std::thread::scope(|scope| {
        for (saver, _) in [trained(), trained()] {
            scope.spawn(move || (0..20).for_each(|_| saver.save(path).unwrap()));
        }
    });
    optimizer.load_from(&open).unwrap();
    assert!(std::fs::read(path).unwrap() == bytes);
}

#[test]
fn a_file_that_safetensors_has_saved_again_loads() {
    let (mut optimizer, bytes) = trained();
    let [from_original, from_copy] =
        [bytes.clone(), serialized(&arrays(&bytes), None)].map(|file| {
            optimizer.load_from(&Checkpoint::from_bytes(file).unwrap()).unwrap();
            optimizer.to_bytes().unwrap()
        });
    assert!(from_copy == from_original);
    assert_eq!(state(&optimizer, "0").step, 1);
}

#[test]
fn a_converted_file_leaves_frozen_parameters_and_rate_factors_alone() {
    let config = FusedConfig::new(Sgd::default());
    let mut saved = optimizer(config.clone());
    let mut start = train(&mut saved, model(&[[2, 2]; 2]), 0..1);
    let converted =
        with_manifest(&saved.to_bytes().unwrap(), |manifest| drop(manifest["options"].take()));

    start[0] = start[0].clone().no_grad();
    let mut resumed = loaded(config.with_lr_scale(ParamGroup::from_path("1"), 0.5), &converted);
    let model = train(&mut resumed, start.clone(), 1..2);
    assert_eq!(values(&model[0]), values(&start[0]));
    assert_close(
        &values(&model[1]),
        &values(&(start[1].val() - gradient(1, 1, [2, 2]) * (LR / 2.0))),
        1e-6,
    );
}

#[test]
fn equal_paths_that_version_1_numbered_are_claimed_in_order() {
    let mut description = Description::new(Sgd::default());
    let ids = ["0", "0#2"].map(|name| description.add_tensor(Tensor::new(name, [2, 2])));
    let (mut saved, mut bytes) = (CpuOptimizer::new(description).unwrap(), Vec::new());
    saved.set_frozen(ids[0], true).unwrap();
    saved.step().unwrap();
    saved.save_to(&mut bytes, Weights::None).unwrap();

    let mut resumed = loaded(FusedConfig::new(Sgd::default()), &bytes);
    let models = [(); 2].map(|()| train(&mut resumed, model(&[[2, 2]]), 0..1));
    assert_eq!(
        models.map(|model| state(&resumed, &format!("0@{}", model[0].id.val())).step),
        [1, 2]
    );
}
