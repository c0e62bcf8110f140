//! A damaged, foreign or newer file is refused for its cause.

use super::*;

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
fn a_change_to_any_byte_is_refused() {
    let (bytes, mut optimizer) = (saved(&small()), small());
    assert!(bytes.len() > 1000);
    let mut random = fastrand::Rng::with_seed(5);
    for index in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[index] ^= if random.bool() { 1 << random.u8(..8) } else { random.u8(1..) };
        assert!(load_with(&mut optimizer, &flipped, LoadOptions::default()).is_err(), "at {index}");
    }
    let mut flipped = bytes.clone();
    flipped[bytes.len() * 3 / 4] ^= 1;
    refused(&mut optimizer, &flipped, "checksum");
}

/// Replaces the last `old` by as many other bytes, as a faulty writer would: with a good checksum.
fn rewritten(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut body = bytes[..bytes.len() - 4].to_vec();
    let at = body.windows(old.len()).rposition(|window| window == old).unwrap();
    body[at..at + old.len()].copy_from_slice(new);
    let checksum = crc32fast::hash(&body).to_le_bytes();
    [body, checksum.to_vec()].concat()
}

#[test]
fn a_newer_version_is_refused() {
    let newer = rewritten(&saved(&small()), b"checkpoint\":\"1\"", b"checkpoint\":\"2\"");
    let error = refused(&mut small(), &newer, "version 2");
    assert!(matches!(error, Error::NewerCheckpoint { version: 2, known: 1 }));
}

#[test]
fn a_good_checksum_does_not_excuse_bad_contents() {
    let (bytes, mut optimizer) = (saved(&small()), small());
    for (old, new, cause) in [
        ("fusestep_checkpoint", "someone_elses_model", "without the `fusestep_checkpoint`"),
        ("exp_avg_sq/odd", "exp_avg_sq/old", "no array \"exp_avg_sq/odd\""),
        ("average/odd", "avenues/odd", "belong to no tensor"),
        ("\"shape\":[37],\"group\":0", "\"shape\":[36],\"group\":0", "must be BF16 [36]"),
        ("\"shape\":[37],\"group\":0", "\"shape\":[37],\"group\":1", "no group number 1"),
        ("\"lr\":0.01", "\"lr\":-1.0", "`lr` is -1.0"),
        ("\"loss_scale\":32.0", "\"loss_scale\":-2.0", "`loss_scale` is -2.0"),
        ("\"good_steps\"", "\"best_steps\"", "unknown field `best_steps`"),
    ] {
        refused(&mut optimizer, &rewritten(&bytes, old.as_bytes(), new.as_bytes()), cause);
    }

    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let scales = &file.tensor("scales/odd").unwrap().data()[..4];
    for (bad, cause) in [(0x7f0f_ffff_u32, "exp_avg["), (0xfe07_f000, "exp_avg_sq[")] {
        refused(&mut optimizer, &rewritten(&bytes, scales, &bad.to_le_bytes()), cause);
    }

    let mut wide = trained(CpuOptimizer::new(describe(adamw(MASTER), training())), 3);
    let square = wide.read_state(id(&wide, "odd")).unwrap().arrays["exp_avg_sq"][7];
    for bad in [f32::NAN, -1.0] {
        let bytes = rewritten(&saved(&wide), &square.to_le_bytes(), &bad.to_le_bytes());
        refused(&mut wide, &bytes, "exp_avg_sq[7]");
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
