//! Files, shards and folders, as they are really saved, moved and damaged.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::*;

const INDEX: &str = "model.safetensors.index.json";

fn optimizer() -> CpuOptimizer {
    CpuOptimizer::new(describe(Precision::default(), &SHAPES)).unwrap()
}

/// The weights after a load of `file`.
fn loaded(file: Result<WeightsFile>) -> Arrays {
    let mut optimizer = optimizer();
    optimizer.load_weights_from(&file.unwrap()).unwrap();
    exported(&optimizer, ExportOptions::default()).unwrap()
}

fn write(folder: &Path, name: &str, arrays: &Arrays) {
    fs::write(folder.join(name), serialized(arrays, None)).unwrap();
}

#[test]
fn shards_load_through_their_index_or_as_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, whole) = (folder.path(), model(Dtype::F32, &SHAPES));
    let [mut first, mut second] = [&SHAPES[..1], &SHAPES[1..]].map(|part| model(Dtype::F32, part));
    let bytes =
        |shards: [&Arrays; 2]| WeightsFile::from_shards(shards.map(|one| serialized(one, None)));
    assert_eq!(loaded(bytes([&second, &first])), whole);

    first.insert("scalar".into(), (Dtype::F32, vec![], vec![0; 4]));
    assert_fails(bytes([&first, &second]), "two of its shards hold the tensor \"scalar\"");
    write(folder, "1.safetensors", &first);
    write(folder, "2.safetensors", &second);
    assert_fails(WeightsFile::open(folder), "name one");
    // The index decides between two copies, and need not list every tensor.
    let index = json!({"weight_map": {"layer.weight": "1.safetensors", "scalar": "2.safetensors"}});
    let from_notepad = format!("\u{feff}{index:#}").replace('\n', "\r\n");
    for (text, path) in [(index.to_string(), &*folder.join(INDEX)), (from_notepad, folder)] {
        fs::write(folder.join(INDEX), text).unwrap();
        assert_eq!(loaded(WeightsFile::open(path)), whole);
    }

    second.remove("scalar");
    write(folder, "2.safetensors", &second);
    assert_fails(WeightsFile::open(folder), "\"2.safetensors\" lacks the tensor \"scalar\"");
    fs::write(folder.join("2.safetensors"), "").unwrap();
    assert_fails(WeightsFile::open(folder), "2.safetensors\": it is truncated");
    fs::remove_file(folder.join("2.safetensors")).unwrap();
    assert_fails(WeightsFile::open(folder), "2.safetensors");

    // An export to the folder takes the place of the shards, as it does for `transformers`.
    optimizer().export_weights(folder, ExportOptions::default()).unwrap();
    assert_eq!(WeightsFile::open(folder).unwrap().read("scalar").unwrap(), [0.0]);
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "other.safetensors", &model(Dtype::F32, &SHAPES));
    let inner = folder.path().join("inner");
    fs::create_dir(&inner).unwrap();
    for shard in [Path::new("../other.safetensors"), &folder.path().join("other.safetensors")] {
        fs::write(inner.join(INDEX), json!({"weight_map": {"scalar": shard}}).to_string()).unwrap();
        assert_fails(WeightsFile::open(&inner), "outside its folder");
    }
}

#[test]
#[cfg(unix)]
fn a_folder_of_links_opens_as_in_the_cache_of_hugging_face() {
    let [blobs, snapshot] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let whole = model(Dtype::F32, &SHAPES);
    write(blobs.path(), "0a", &whole);
    let index = json!({"weight_map": {"scalar": "1.safetensors"}});
    fs::write(blobs.path().join("1b"), index.to_string()).unwrap();
    for (blob, link) in [("0a", "1.safetensors"), ("1b", INDEX)] {
        std::os::unix::fs::symlink(blobs.path().join(blob), snapshot.path().join(link)).unwrap();
    }
    assert_eq!(loaded(WeightsFile::open(&snapshot)), whole);
}

#[test]
fn what_is_not_a_model_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_fails(optimizer().load_weights(&folder), "without a safetensors file");
    let whole = serialized(&model(Dtype::F32, &SHAPES), None);
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";
    for (name, bytes, cause) in [
        ("model.safetensors", &pointer[..], "git lfs pull"),
        (INDEX, pointer, "git lfs pull"),
        ("config.json", br#"{"model_type": "gpt2"}"#, "not the index of a sharded model"),
        ("pytorch_model.bin", b"PK\x03\x04\0\0\0\0\0\0\0\0", "`torch.save`"),
        ("page.safetensors", b"<!DOCTYPE html>", "not a safetensors file"),
        ("short.safetensors", &whole[..whole.len() - 1], "truncated"),
        ("long.safetensors", &[&whole[..], b"\n"].concat(), "1 bytes follow its end"),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
        for cause in [cause, name] {
            assert_fails(optimizer().load_weights(folder.path().join(name)), cause);
        }
    }
    let saved = WeightsFile::from_bytes(checkpoint(&optimizer())).unwrap();
    assert_fails(optimizer().load_matching_weights(&saved), "it is a checkpoint");
}

#[test]
fn a_damaged_header_is_refused_or_read_without_a_panic() {
    let whole = serialized(&model(Dtype::F16, &SHAPES), None);
    let header_bytes = safetensors::SafeTensors::read_metadata(&whole).unwrap().0;
    let (mut random, mut optimizer, mut opened) = (fastrand::Rng::with_seed(1), optimizer(), 0);
    for _ in 0..5000 {
        let mut bytes = whole.clone();
        bytes[random.usize(..8 + header_bytes)] =
            *random.choice(b"0123456789 ,-.[]\"FIB\0").unwrap();
        let Ok(file) = WeightsFile::from_bytes(bytes) else { continue };
        let before = checkpoint(&optimizer);
        if optimizer.load_matching_weights(&file).is_err() {
            assert!(checkpoint(&optimizer) == before);
        }
        opened += 1;
    }
    assert!((100..4000).contains(&opened), "{opened}");
}

#[test]
fn an_open_file_outlives_an_export_but_not_a_rewrite() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let whole = model(Dtype::F32, &SHAPES);
    write(folder.path(), "model.safetensors", &whole);
    let open = WeightsFile::open(&path);
    optimizer().export_weights(&path, ExportOptions::default()).unwrap();
    assert_eq!(loaded(open), whole);

    let other = serialized(&whole, None);
    for rewritten in [&other[..0], &other] {
        fs::write(
            &path,
            serialized(&exported(&optimizer(), ExportOptions::default()).unwrap(), None),
        )
        .unwrap();
        // A file system's clock is too coarse to tell two writes of this test apart.
        fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        let (open, mut into) = (WeightsFile::open(&path).unwrap(), optimizer());
        fs::write(&path, rewritten).unwrap();
        let cause = "has changed since it was opened";
        assert_fails(into.load_weights_from(&open), cause);
        assert!(checkpoint(&into) == checkpoint(&optimizer()));
        assert_fails(open.read("scalar"), cause);
        let options = ExportOptions { base: Some(&open), ..ExportOptions::default() };
        assert_fails(into.export_weights(folder.path().join("new"), options), cause);
    }
}
