//! Steps of tensors that the optimizer owns.

use fusestep::{AdamW, Backend, CpuOptimizer, Description, Storage, Tensor};

use crate::support::{
    LARGE, MANY, New, ONE, Suite, change_rate, describe, ids, random, started, step, timed,
};

pub fn owned<B: Backend>(suite: &mut Suite, new: New<B>) {
    let with_sizes = |sizes: &[_]| started(new(describe(sizes, Storage::Owned)));
    for (name, sizes) in [
        ("step/1x1000", &[(1, 1000)][..]),
        ("step/10000x7", &[(10_000, 7)]),
        ("step/1x1024000", &[ONE]),
        ("step/1000x1024", &[MANY]),
        ("step/1x4194304", &[LARGE]),
        ("step/1x4194304 among 2000x7", &[(1000, 7), LARGE, (1000, 7)]),
    ] {
        suite.add(name, || with_sizes(sizes), step);
    }
    suite.add("step/1000x1024 in 100 groups", || started(new(in_groups(100))), step);
    suite.add(
        "step/1000x1024 with a new rate",
        || with_sizes(&[MANY]),
        |optimizer| timed(|| change_rate(optimizer)) + step(optimizer),
    );
}

/// Neighbouring tensors are in different groups, each with its own rate and decay.
fn in_groups(count: u32) -> Description {
    let mut description = Description::new(AdamW::default());
    for factor in (1..count).map(f64::from) {
        let (lr, weight_decay) = (1e-5 * factor, 1e-3 * factor);
        description.add_group(AdamW { lr, weight_decay, ..AdamW::default() });
    }
    let groups: Vec<_> = description.groups().map(|(id, _)| id).collect();
    for (index, &group) in (0..MANY.0).zip(groups.iter().cycle()) {
        description.add_tensor(Tensor::new(index.to_string(), [MANY.1]).group(group));
    }
    description
}

/// With gradients that stay zero, the state decays through the subnormal numbers, which many
/// CPUs handle slowly. Compare with `step/1x1024000`.
pub fn vanishing_state(suite: &mut Suite) {
    // The state's magnitudes are spread evenly over these powers of ten.
    for (name, middle, spread) in [
        ("step/1x1024000 with zero gradients, state near 1e-38", -38.0, 7.0),
        ("step/1x1024000 with zero gradients, state decayed to zero", -60.0, 0.0),
    ] {
        let set_up = || {
            let mut optimizer =
                started(CpuOptimizer::new(describe(&[ONE], Storage::Owned)).unwrap());
            let id = ids(optimizer.description())[0];
            optimizer.write_grads(id, &vec![0.0; ONE.1]).unwrap();
            let mut state = optimizer.read_state(id).unwrap();
            for (seed, values) in (0..).zip(state.arrays.values_mut()) {
                let draws = random(ONE.1, seed).into_iter();
                *values = draws.map(|draw| 10_f32.powf(middle + spread * draw)).collect();
            }
            (optimizer, id, state)
        };
        suite.add(name, set_up, |(optimizer, id, state)| {
            optimizer.write_state(*id, state).unwrap();
            step(optimizer)
        });
    }
}
