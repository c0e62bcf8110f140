//! Loading into other formats: freely where nothing is lost, and otherwise only on request.

use super::*;
use crate::runs::{F32, assert_close};
use crate::support::on_both;

const NARROW: LoadOptions = LoadOptions {
    allow_narrowing: true,
    keep_options: false,
    restart_schedule: false,
    weights: Weights::Auto,
};

fn in_formats(precision: Precision) -> Description {
    describe(adamw(precision), training())
}

fn with_state(state: StateFormat) -> Precision {
    Precision { state, ..Precision::default() }
}

on_both! {
    fn lions_8_bit_state_of_version_1_loads_with_default_options(new) {
        let path = &crate::support::in_repository("tests/fixtures/version-1-lion.safetensors");
        // Version 1 holds these exactly. Today's code has three mantissa bits.
        let saved = [247.0, -127.0, 16.0, -1.5, 0.0_f32];
        for (state, error) in [(StateFormat::F32, 0.0), (StateFormat::Int8, 1.0 / 16.0)] {
            let mut description = Description::new(Group::new(Lion::default()).precision(Precision { state, ..F32 }));
            let id = description.add_tensor(Tensor::new("w", [5]));
            let mut optimizer = new(description).unwrap();
            optimizer.load(path).unwrap();
            for (&got, expected) in optimizer.read_state(id).unwrap().arrays["exp_avg"].iter().zip(saved) {
                assert_close(got, expected.into(), error);
            }
        }
    }

    fn widening_needs_no_permission_and_loses_nothing(new) {
        let wide = Precision::default();
        let f16_master = Precision { params: Format::F16, ..MASTER };
        for (from, to) in [
            (Precision::COMPACT, wide),
            (Precision::BF16, MASTER),
            (MASTER, wide),
            (wide, MASTER),
            (MASTER, f16_master),
        ] {
            let original = trained(CpuOptimizer::new(in_formats(from)), 4);
            let converted = loaded(new(in_formats(to)), &saved(&original));
            assert_eq!(contents(&converted), contents(&original), "{from} to {to}");
        }
    }

    fn narrowing_is_refused_and_on_request_rounds_as_writing_does(new) {
        let bf16_weights = Precision { master_weights: false, ..MASTER };
        for (from, to, loss) in [
            (with_state(StateFormat::F32), with_state(StateFormat::Bf16), "f32 state"),
            (with_state(StateFormat::F32), with_state(StateFormat::Int8), "rounded to int8"),
            (with_state(StateFormat::Int8), with_state(StateFormat::Bf16), "int8 state"),
            (Precision::default(), bf16_weights, "f32 weights"),
            (MASTER, bf16_weights, "master weights"),
        ] {
            let original = trained(CpuOptimizer::new(in_formats(from)), 4);
            let [mut converted, mut written] = [(); 2].map(|()| new(in_formats(to)).unwrap());
            refused(&mut converted, &saved(&original), loss);
            load_with(&mut converted, &saved(&original), NARROW).unwrap();
            for (id, _) in original.description().tensors() {
                written.write_state(id, &original.read_state(id).unwrap()).unwrap();
                written.write_weights(id, &original.read_weights(id).unwrap()).unwrap();
                assert_eq!(converted.read_state(id).unwrap(), written.read_state(id).unwrap());
                assert_eq!(converted.read_weights(id).unwrap(), written.read_weights(id).unwrap());
            }
        }
    }

    fn an_average_is_dropped_only_on_request_and_can_be_added(new) {
        let without = describe(adamw(MASTER), StepOptions { ema_decay: None, ..training() });
        let bytes = saved(&trained(CpuOptimizer::new(in_formats(MASTER)), 4));
        let mut plain = new(without).unwrap();
        refused(&mut plain, &bytes, "average would be dropped");
        load_with(&mut plain, &bytes, NARROW).unwrap();
        assert_eq!(plain.description().options.ema_decay, None);

        let mut averaging = loaded(Ok(trained(new(in_formats(MASTER)), 6)), &saved(&plain));
        train(&mut averaging, 4..5);
        let id = id(&averaging, "matrix");
        assert_eq!(averaging.read_average(id).unwrap(), averaging.read_weights(id).unwrap());
    }

    fn a_value_that_the_new_format_cannot_hold_is_refused(new) {
        let mut description = in_formats(Precision::default());
        let late = description.add_tensor(Tensor::new("late", [20_000]));
        let mut original = trained(CpuOptimizer::new(description), 1);
        let mut weights = vec![0.0; 20_000];
        weights[19_999] = 1e5;
        original.write_weights(late, &weights).unwrap();

        let mut description = in_formats(Precision { params: Format::F16, ..MASTER });
        description.add_tensor(Tensor::new("late", [20_000]));
        refused(&mut new(description).unwrap(), &saved(&original), "weights[19999] is 100000.0");
    }
}
