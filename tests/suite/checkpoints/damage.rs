//! A damaged, foreign or newer file is refused for its cause.

use serde_json::json;

use super::editing::{arrays, edited, serialized, with_element, with_manifest};
use super::*;
use crate::support::on_both;

const VERSION_1: &[u8] = include_bytes!("../../fixtures/version-1.safetensors");
const CONVERTED_VERSION_1: &[u8] = include_bytes!("../../fixtures/version-1-converted.safetensors");

fn small() -> CpuOptimizer {
    trained(CpuOptimizer::new(describe(adamw(Precision::COMPACT), training())), 3)
}

#[test]
fn every_truncation_is_refused() {
    let (bytes, mut optimizer) = (saved(&small()), small());
    for len in 0..bytes.len() {
        let error = load_with(&mut optimizer, &bytes[..len], LoadOptions::default()).unwrap_err();
        assert!(error.to_string().contains("truncated"), "at {len}: {error}");
    }
    refused(&mut optimizer, &[&bytes[..], &[0; 3]].concat(), "3 bytes follow its end");
    assert!(saved(&optimizer) == bytes);
}

#[test]
fn a_change_to_any_byte_is_refused_or_changes_no_array() {
    let (bytes, mut optimizer) = (saved(&small()), small());
    assert!(bytes.len() > 1000);
    let mut random = fastrand::Rng::with_seed(5);
    for index in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[index] ^= if random.bool() { 1 << random.u8(..8) } else { random.u8(1..) };
        // The header's padding and metadata are free to change.
        if load_with(&mut optimizer, &flipped, LoadOptions::default()).is_ok() {
            assert!(arrays(&flipped) == arrays(&bytes), "at {index}");
        }
    }
    assert!(saved(&optimizer) == bytes);
}

#[test]
fn damage_is_named_before_what_it_looks_like() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut optimizer) = (folder.path().join("run"), small());
    let bytes = saved(&optimizer);
    let other_loop = with_manifest(&bytes, |file| file["options"]["zero_grads"] = json!(true));
    for damaged in [other_loop, with_element(&bytes, "weights/odd", 0, &[0xff; 2])] {
        let mut damaged = arrays(&damaged);
        damaged.insert("checksum".into(), arrays(&bytes).remove("checksum").unwrap());
        std::fs::write(&path, serialized(&damaged, None)).unwrap();
        let error = optimizer.load(&path).unwrap_err();
        assert!(error.to_string().contains("checksum"), "{error}");
    }
    assert!(saved(&optimizer) == bytes);
}

#[test]
fn a_file_that_another_program_saved_again_loads_but_not_with_arrays_swapped() {
    for bytes in [&saved(&small()), VERSION_1, CONVERTED_VERSION_1] {
        let checkpoint = Checkpoint::from_bytes(bytes).unwrap();
        let new = || CpuOptimizer::new(checkpoint.description().clone());
        let version = ("fusestep_checkpoint".into(), checkpoint.version().to_string());
        for metadata in [None, Some([version, ("format".into(), "pt".into())].into())] {
            let again = serialized(&arrays(bytes), metadata);
            assert!(saved(&loaded(new(), &again)) == saved(&loaded(new(), bytes)));
        }
        let mut swapped = arrays(bytes);
        let name = &checkpoint.tensors().next().unwrap().0.name;
        let first = swapped[&format!("exp_avg/{name}")].clone();
        let second = swapped.insert(format!("exp_avg_sq/{name}"), first).unwrap();
        swapped.insert(format!("exp_avg/{name}"), second);
        refused(&mut new().unwrap(), &serialized(&swapped, None), "checksum");
    }
}

#[test]
fn a_newer_version_is_refused() {
    let bytes = saved(&small());
    let metadata = [("fusestep_checkpoint".into(), "3".into())].into();
    let in_manifest = with_manifest(&bytes, |manifest| *manifest = json!({"version": 3, "x": 0}));
    for newer in [serialized(&arrays(&bytes), Some(metadata)), in_manifest] {
        let error = refused(&mut small(), &newer, "version 3");
        assert!(matches!(error, Error::NewerCheckpoint { version: 3, known: 2 }));
    }
}

#[test]
fn a_good_checksum_does_not_excuse_bad_contents() {
    let (bytes, mut optimizer) = (saved(&small()), small());
    for (old, new, cause) in [
        ("manifest", "someone_elses_model", "without a `manifest`"),
        ("exp_avg_sq/odd", "exp_avg_sq/old", "no array \"exp_avg_sq/odd\""),
        ("average/odd", "avenues/odd", "\"avenues/odd\" belongs to no tensor"),
    ] {
        let renamed = edited(&bytes, |arrays| {
            let array = arrays.remove(old).unwrap();
            arrays.insert(new.into(), array);
        });
        refused(&mut optimizer, &renamed, cause);
    }
    for (object, key, value, cause) in [
        ("/tensors/1", "shape", json!([36]), "must be BF16 [36]"),
        ("/tensors/1", "group", json!(1), "no group number 1"),
        ("/groups/0/rule", "lr", json!(-1), "`lr` is -1.0"),
        ("/groups/0", "initial_lr", json!(-1), "`initial_lr` is -1.0"),
        ("/progress", "loss_scale", json!(-2), "`loss_scale` is -2.0"),
        ("/progress", "best_steps", json!(0), "unknown field `best_steps`"),
    ] {
        let bad = with_manifest(&bytes, |file| file.pointer_mut(object).unwrap()[key] = value);
        refused(&mut optimizer, &bad, cause);
    }
    for (bad, cause) in [(0x7f0f_ffff_u32, "exp_avg["), (0xfe07_f000, "exp_avg_sq[")] {
        refused(&mut optimizer, &with_element(&bytes, "scales/odd", 0, &bad.to_le_bytes()), cause);
    }
}

on_both! {
    fn values_that_could_never_train_are_refused(new) {
        for precision in [Precision::default(), MASTER] {
            let mut description = describe(adamw(precision), training());
            description.add_tensor(Tensor::new("long", [70_000]));
            let mut optimizer = trained(new(description), 1);
            let bytes = saved(&optimizer);
            for bad in [f32::NAN, f32::INFINITY] {
                for kind in ["weights", "master", "average", "exp_avg", "exp_avg_sq"] {
                    let bad = match (kind, precision == MASTER) {
                        ("master", false) => continue,
                        ("weights", true) => &bad.to_le_bytes()[2..],
                        _ => &bad.to_le_bytes(),
                    };
                    let file = with_element(&bytes, &format!("{kind}/long"), 69_999, bad);
                    let error = refused(&mut optimizer, &file, "[69999] is");
                    assert!(error.to_string().contains(kind), "{error}");
                    if kind == "weights" {
                        let read = Checkpoint::from_bytes(&file).unwrap().read_weights("long");
                        assert!(read.unwrap_err().to_string().contains("[69999] is"));
                    }
                    // The state can be rescued for other weights.
                    let state_only = LoadOptions { weights: Weights::None, ..Default::default() };
                    let rescued = load_with(&mut optimizer, &file, state_only);
                    assert_eq!(rescued.is_ok(), ["weights", "master"].contains(&kind));
                }
            }
            let negative = with_element(&bytes, "exp_avg_sq/odd", 7, &(-1_f32).to_le_bytes());
            refused(&mut optimizer, &negative, "exp_avg_sq[7]");
        }
    }
}

#[test]
fn claims_of_terabytes_are_refused() {
    let with_length =
        |length: u64, header: &str| [&length.to_le_bytes(), header.as_bytes()].concat();
    let error = refused(&mut small(), &with_length(1 << 42, "{}"), "header of 4398046511104 bytes");
    assert!(matches!(error, Error::TooLarge { .. }));
    let header = r#"{"__metadata__":{"fusestep_checkpoint":"1"},
        "manifest":{"dtype":"U8","shape":[4398046511104],"data_offsets":[0,4398046511104]}}"#;
    refused(&mut small(), &with_length(header.len() as u64, header), "truncated");
    refused(&mut small(), b"PK\x03\x04 a zip archive, as torch.save writes", "not a safetensors");
}

#[test]
fn it_is_a_plain_safetensors_file_with_pytorchs_names() {
    let optimizer = trained(CpuOptimizer::new(describe(adamw(MASTER), training())), 3);
    let bytes = saved(&optimizer);
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let state = optimizer.read_state(id(&optimizer, "matrix")).unwrap();
    assert_eq!(file.tensor("step/matrix").unwrap().data(), 2_u32.to_le_bytes());
    for name in ["exp_avg", "exp_avg_sq"] {
        let array = file.tensor(&format!("{name}/matrix")).unwrap();
        assert_eq!(array.shape(), [3, 32]);
        assert_eq!(array.data(), bytemuck::cast_slice::<f32, u8>(&state.arrays[name]));
    }
}
