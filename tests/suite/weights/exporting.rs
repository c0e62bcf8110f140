//! An export holds what the `read_` calls give, and never untrained weights in their place.

use super::*;
use crate::support::on_both;

fn with_base<'a>(base: &'a WeightsFile) -> ExportOptions<'a> {
    ExportOptions { base: Some(base), ..ExportOptions::default() }
}

on_both! {
    fn weights_and_averages_come_out_in_any_format(new) {
        for (precision, own, long) in [
            (Precision::default(), Dtype::F32, 5),
            (F16, Dtype::F16, 5),
            (MASTER, Dtype::BF16, LONG),
        ] {
            let long = [long];
            let shapes = [&[("long", &long[..])], &SHAPES[..]].concat();
            let mut description = describe(precision, &shapes);
            description.options.ema_decay = Some(0.5);
            let mut optimizer = new(description).unwrap();
            optimizer.load_weights_from(&file(&model(Dtype::F32, &shapes))).unwrap();
            // Before the first step there is no average yet, and the weights stand in.
            for steps in [0, 2] {
                for &(name, shape) in &shapes {
                    optimizer.write_grads(id(&optimizer, name), &values("grads", shape)).unwrap();
                }
                (0..steps).for_each(|_| optimizer.step().unwrap());
                for (average, format, dtype) in [
                    (false, None, own),
                    (true, None, own),
                    (false, Some(Format::F32), Dtype::F32),
                    (true, Some(Format::F16), Dtype::F16),
                ] {
                    let expected = shapes.iter().map(|&(name, shape)| {
                        let id = id(&optimizer, name);
                        let read = if average { optimizer.read_average(id) } else { optimizer.read_weights(id) };
                        (name.into(), (dtype, shape.into(), encoded(dtype, &read.unwrap())))
                    });
                    let got = exported(&optimizer, ExportOptions { average, format, base: None });
                    assert!(got.unwrap() == expected.collect(), "{precision}, {average}, {format:?}");
                }
            }
            // In their own format, they are the very bits that a forward pass reads.
            let stored = arrays(&checkpoint(&optimizer));
            for (name, array) in exported(&optimizer, ExportOptions::default()).unwrap() {
                assert!(array == stored[&format!("weights/{name}")]);
            }
        }
    }

    fn a_base_gives_the_tensors_that_the_optimizer_lacks(new) {
        let mut optimizer = new(describe(Precision::BF16, &SHAPES)).unwrap();
        let mut expected = model(Dtype::BF16, &SHAPES);
        optimizer.load_weights_from(&file(&expected)).unwrap();
        let mut base = model(Dtype::F64, &[("layer.weight", &[2, 32]), ("frozen", &[LONG / 8, 2])]);
        base.insert("flags".into(), (Dtype::BOOL, vec![3], vec![1, 0, 1]));
        base.insert("packed".into(), (Dtype::F4, vec![2, 3], vec![1, 2, 3]));
        let mut bytes = Vec::new();
        optimizer.export_weights_to(&mut bytes, with_base(&file(&base))).unwrap();
        base.remove("layer.weight");
        expected.extend(base);
        assert!(arrays(&bytes) == expected);

        let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
        for info in header.tensors().into_values() {
            assert_eq!((8 + header_bytes + info.data_offsets.0) * 8 % info.dtype.bitsize(), 0);
        }
    }

    fn a_base_with_stale_copies_is_refused(new) {
        let optimizer = new(describe(Precision::default(), &SHAPES[..2])).unwrap();
        let bare = file(&model(Dtype::F32, &[("weight", &[3, 32]), ("bias", &[37])]));
        assert_fails(exported(&optimizer, with_base(&bare)), r#"lack the prefix "layer.""#);

        let mut base = model(Dtype::F32, &SHAPES[..2]);
        base.insert("head".into(), base["layer.weight"].clone());
        base.insert("equal_by_chance".into(), base["layer.bias"].clone());
        let mut tied = file(&base);
        assert_fails(exported(&optimizer, with_base(&tied)), r#""head" as a copy of "layer.weight""#);
        tied.retain(|name| name != "head");
        assert_eq!(exported(&optimizer, with_base(&tied)).unwrap().len(), 3);

        for name in ["head", "layer.weight"] {
            base.get_mut(name).unwrap().2.fill(0);
        }
        assert_eq!(exported(&optimizer, with_base(&file(&base))).unwrap().len(), 4);
    }

    fn an_export_that_fails_leaves_the_previous_file(new) {
        let folder = tempfile::tempdir().unwrap();
        let mut optimizer = new(describe(Precision::default(), &SHAPES)).unwrap();
        optimizer.export_weights(&folder, ExportOptions::default()).unwrap();
        let previous = std::fs::read(folder.path().join("model.safetensors")).unwrap();

        optimizer.write_weights(id(&optimizer, "scalar"), &[1e5]).unwrap();
        let narrow = ExportOptions { format: Some(Format::F16), ..ExportOptions::default() };
        assert_fails(optimizer.export_weights(&folder, narrow), "\"scalar\": weights[0] is 100000");
        let average = ExportOptions { average: true, ..ExportOptions::default() };
        assert_fails(optimizer.export_weights(&folder, average), "`ema_decay`");
        let reserved = new(describe(Precision::default(), &[("__metadata__", &[1])])).unwrap();
        assert_fails(reserved.export_weights(&folder, ExportOptions::default()), "keeps this name");
        assert!(std::fs::read(folder.path().join("model.safetensors")).unwrap() == previous);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);

        for room in [0, previous.len() - 1] {
            let outcome = optimizer.export_weights_to(&mut vec![0; room][..], ExportOptions::default());
            assert!(matches!(outcome, Err(Error::Io { .. })));
        }
    }
}
