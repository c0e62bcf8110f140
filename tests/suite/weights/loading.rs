//! A load gives every weight its value, or changes nothing.

use super::*;
use crate::support::{gpu, on_both};

/// Asserts that both kinds of load fail with `cause` in their message, and change nothing.
#[track_caller]
fn refused<B: Backend>(optimizer: &mut Optimizer<B>, arrays: &Arrays, cause: &str) {
    let before = checkpoint(optimizer);
    assert_fails(optimizer.load_weights_from(&file(arrays)), cause);
    assert_fails(optimizer.load_matching_weights(&file(arrays)), cause);
    assert!(checkpoint(optimizer) == before, "a refused load changed the optimizer");
}

on_both! {
    fn a_load_equals_writing_each_tensor_in_any_pair_of_formats(new) {
        for precision in [Precision::default(), Precision::BF16, F16, MASTER] {
            for dtype in [Dtype::F64, Dtype::F32, Dtype::BF16, Dtype::F16] {
                let long: &[usize] = if dtype == Dtype::F16 { &[LONG] } else { &[5] };
                let shapes = [&SHAPES[..], &[("long", long)]].concat();
                let [mut loaded, mut written] = [(); 2].map(|()| new(describe(precision, &shapes)).unwrap());
                let file = file(&model(dtype, &shapes));
                loaded.load_weights_from(&file).unwrap();
                for (name, shape) in shapes {
                    let rounded = |value| match dtype {
                        Dtype::BF16 => bf16::from_f32(value).into(),
                        Dtype::F16 => f16::from_f32(value).into(),
                        _ => value,
                    };
                    let values: Vec<_> = values(name, shape).into_iter().map(rounded).collect();
                    assert!(file.read(name).unwrap() == values);
                    written.write_weights(id(&written, name), &values).unwrap();
                }
                assert!(checkpoint(&loaded) == checkpoint(&written), "{dtype} into {precision}");
            }
        }
    }

    fn missing_and_extra_names_are_refused_or_listed(new) {
        let mut optimizer = new(describe(Precision::default(), &SHAPES)).unwrap();
        let (before, scalar) = (checkpoint(&optimizer), id(&optimizer, "scalar"));
        let mut arrays = model(Dtype::F32, &[SHAPES[0], SHAPES[1], ("mask", &[2]), ("head", &[2])]);
        arrays.insert("positions".into(), (Dtype::I64, vec![1], vec![0; 8]));
        assert_fails(
            optimizer.load_weights_from(&file(&arrays)),
            r#"the file lacks "scalar", "empty"; the optimizer lacks "head", "mask"; to load"#,
        );
        assert!(checkpoint(&optimizer) == before);

        optimizer.write_weights(scalar, &[7.0]).unwrap();
        let Unmatched { missing, extra, .. } = optimizer.load_matching_weights(&file(&arrays)).unwrap();
        assert_eq!(missing, ["scalar", "empty"]);
        assert_eq!(extra, ["positions", "head", "mask"]);
        assert_eq!(optimizer.read_weights(scalar).unwrap(), [7.0]);
        assert_eq!(optimizer.read_weights(id(&optimizer, "layer.bias")).unwrap(), values("layer.bias", &[37]));

        // A buffer that is not a float needs no permission.
        arrays.extend(model(Dtype::F32, &SHAPES));
        let mut file = file(&arrays);
        file.retain(|name| !["mask", "head"].contains(&name));
        optimizer.load_weights_from(&file).unwrap();
        assert_eq!(optimizer.read_weights(scalar).unwrap(), values("scalar", &[]));
    }

    fn another_prefix_is_named_and_can_be_changed(new) {
        let mut optimizer = new(describe(Precision::default(), &SHAPES[..2])).unwrap();
        let short = model(Dtype::F32, &[("weight", &[3, 32]), ("bias", &[37]), ("mask", &[1])]);
        refused(&mut optimizer, &short, r#"lack the prefix "layer.""#);
        let long = model(Dtype::F32, &[("a.b.layer.weight", &[3, 32])]);
        refused(&mut optimizer, &long, r#"have the prefix "a.b.""#);
        refused(&mut optimizer, &model(Dtype::F32, &[("other", &[1])]), "no name is the same");

        let mut file = file(&short);
        assert_fails(file.rename(|_| "same".into()), "\"same\" is given twice");
        file.rename(|name| format!("layer.{name}")).unwrap();
        assert_eq!(optimizer.load_matching_weights(&file).unwrap().extra, ["layer.mask"]);
        assert_eq!(optimizer.read_weights(id(&optimizer, "layer.bias")).unwrap(), values("bias", &[37]));
    }

    fn a_tensor_that_does_not_fit_changes_nothing(new) {
        let shapes = [("a.weight", &[3, 2][..]), ("z.weight", &[LONG])];
        let mut optimizer = new(describe(F16, &shapes)).unwrap();
        let whole = model(Dtype::F32, &shapes);
        let with = |name: &str, dtype, shape: &[usize], bytes: Vec<u8>| {
            let mut arrays = whole.clone();
            arrays.insert(name.into(), (dtype, shape.into(), bytes));
            arrays
        };
        for value in [f32::NAN, f32::NEG_INFINITY, 1e5] {
            let bytes = encoded(Dtype::F32, &[vec![0.0; LONG - 1], vec![value]].concat());
            let cause = format!("\"z.weight\": weights[{}] is {value:?}", LONG - 1);
            refused(&mut optimizer, &with("z.weight", Dtype::F32, &[LONG], bytes), &cause);
        }
        for (dtype, shape, bytes, cause) in [
            (Dtype::F32, &[2, 3][..], vec![0; 24], "transposed"),
            (Dtype::F32, &[6], vec![0; 24], "has the shape [3, 2], but [6]"),
            (Dtype::I8, &[3, 2], vec![0; 6], "I8, which is not a float"),
            (Dtype::F4, &[3, 2], vec![0; 3], "F4, which is packed"),
            (Dtype::F8_E4M3, &[3, 2], vec![0xff; 6], "is NaN"),
            (Dtype::F8_E4M3FNUZ, &[3, 2], vec![0x80; 6], "is NaN"),
            (Dtype::F8_E5M2FNUZ, &[3, 2], vec![0x80; 6], "is NaN"),
            (Dtype::F8_E8M0, &[3, 2], vec![0xff; 6], "is NaN"),
            (Dtype::F8_E5M2, &[3, 2], vec![0x7c; 6], "is inf"),
            (Dtype::F64, &[3, 2], 1e300_f64.to_le_bytes().repeat(6), "is inf"),
        ] {
            refused(&mut optimizer, &with("a.weight", dtype, shape, bytes), cause);
        }

        // 0x38 is 1 in this type.
        let mut small = with("a.weight", Dtype::F8_E4M3, &[3, 2], vec![0x38; 6]);
        optimizer.load_weights_from(&file(&small)).unwrap();
        assert_eq!(optimizer.read_weights(id(&optimizer, "a.weight")).unwrap(), [1.0; 6]);
        small.extend(model(Dtype::F32, &[("a.weight_scale_inv", &[1])]));
        refused(&mut optimizer, &small, "quantized, with its scale in \"a.weight_scale_inv\"");
    }
}

#[test]
fn borrowed_weights_are_loaded_and_exported_where_they_can_be_reached() {
    let mut description = describe(Precision::BF16, &SHAPES[..1]);
    let (name, shape) = SHAPES[1];
    let borrowed = description.add_tensor(Tensor::new(name, shape).storage(Storage::Borrowed));
    let arrays = model(Dtype::BF16, &SHAPES[..2]);

    let mut on_cpu = CpuOptimizer::new(description.clone()).unwrap();
    refused(&mut on_cpu, &arrays, "only you hold them");
    assert_fails(exported(&on_cpu, ExportOptions::default()), "only you hold them");

    let mut optimizer = GpuOptimizer::new(gpu(), description).unwrap();
    refused(&mut optimizer, &arrays, name);
    use wgpu::BufferUsages as Usage;
    let buffer = gpu().device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 256,
        usage: Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
        mapped_at_creation: false,
    });
    optimizer.bind_weights(borrowed, BufferRange::new(&buffer, 16, 2 * 37)).unwrap();
    optimizer.load_weights_from(&file(&arrays)).unwrap();
    assert_eq!(exported(&optimizer, ExportOptions::default()).unwrap(), arrays);
}
