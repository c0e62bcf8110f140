//! Steps give what Burn's optimizers and the core's f64 reference give.

use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{
    AdaGradConfig, AdamConfig, AdamWConfig, GradientsParams, LionConfig, RmsPropConfig, SgdConfig,
};
use fusestep_burn::fusestep::{
    self, Adagrad, Adam, AdamW, Description, Lion, Reference, RmsProp, Rule, Sgd, StepOptions,
};
use fusestep_burn::{FusedConfig, FusedOptimizer};

use crate::support::*;

/// The table of defaults in the manual.
#[test]
fn burns_defaults_can_be_matched() {
    let decay = Some(WeightDecayConfig::new(0.1));
    let pairs: [(Rule, _); 7] = [
        (
            AdamW { eps: 1e-5, weight_decay: 1e-4, ..Default::default() }.into(),
            AdamWConfig::new().init(),
        ),
        (Adam { eps: 1e-5, ..Default::default() }.into(), AdamConfig::new().init()),
        (
            Sgd { weight_decay: 0.1, ..Default::default() }.into(),
            SgdConfig::new().with_weight_decay(decay).init(),
        ),
        (
            Sgd { momentum: 0.9, dampening: 0.1, ..Default::default() }.into(),
            SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init(),
        ),
        (
            RmsProp { eps: 1e-5, momentum: 0.9, ..Default::default() }.into(),
            RmsPropConfig::new().init(),
        ),
        (Adagrad { eps: 1e-5, ..Default::default() }.into(), AdaGradConfig::new().init()),
        (Lion::default().into(), LionConfig::new().init()),
    ];
    for (rule, mut burn) in pairs {
        println!("{rule:?}");
        let start = model(&[[5, 7], [1, 3]]);
        let expected = (0..5).fold(start.clone(), |model, step| {
            let grads = gradients(&model, step);
            burn.step(LR, model, grads)
        });
        let got = train(&mut optimizer(FusedConfig::new(rule)), start, 0..5);
        assert_close(&weights(&got), &weights(&expected), 1e-5);
    }
}

#[test]
fn random_runs_follow_the_reference() {
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let shapes: Vec<_> =
            (0..rng.usize(1..8)).map(|_| [rng.usize(1..200), rng.usize(1..200)]).collect();
        let options =
            StepOptions { max_grad_norm: rng.bool().then_some(10.0), ..Default::default() };
        let (mut fused, mut model) = (adamw(options), model(&shapes));

        let mut description = Description::new(AdamW { lr: LR, ..Default::default() });
        description.options = options;
        let tensors = shapes
            .iter()
            .enumerate()
            .map(|(index, shape)| fusestep::Tensor::new(index.to_string(), shape));
        let ids: Vec<_> = tensors.map(|tensor| description.add_tensor(tensor)).collect();
        let mut reference = Reference::new(description).unwrap();
        for (&id, param) in ids.iter().zip(&model) {
            reference.write_weights(id, &values(param)).unwrap();
        }

        for step in 0..6 {
            let mut grads = GradientsParams::new();
            for (index, (&id, &[rows, columns])) in ids.iter().zip(&shapes).enumerate() {
                let gradient = match rng.u8(..4) {
                    0 => None,
                    1 => Some(gradient(step, index, [columns, rows]).transpose()),
                    _ => Some(gradient(step, index, [rows, columns])),
                };
                reference.set_frozen(id, gradient.is_none()).unwrap();
                if let Some(gradient) = gradient {
                    reference.write_grads(id, &values(&gradient)).unwrap();
                    grads.register(model[index].id, gradient);
                }
            }
            let kept: Vec<_> = model.iter().filter(|_| rng.bool()).cloned().collect();
            let before = weights(&kept);
            model = fused.step(LR, model, grads);
            reference.step().unwrap();
            assert_eq!(weights(&kept), before, "seed {seed}: a clone changed");
        }

        for (index, &id) in ids.iter().enumerate() {
            assert_close(&values(&model[index]), &reference.read_weights(id).unwrap(), 1e-5);
            let (got, expected) =
                (state(&fused, &index.to_string()), reference.read_state(id).unwrap());
            assert_eq!(got.step, expected.step);
            for (name, expected) in &expected.arrays {
                assert_close(&got.arrays[name], expected, 1e-6);
            }
        }
    }
}

#[test]
fn every_rule_follows_the_reference_through_a_checkpoint() {
    const SHAPES: [[usize; 2]; 3] = [[5, 7], [40, 12], [3, 1]];
    let by_row = AdamW { row_moments: true, ..Default::default() };
    // Muon iterates on whole matrices, and is not held to this tolerance.
    let rules = Rule::all().into_iter().filter(|rule| rule.name() != "muon");
    for rule in rules.chain([by_row.into()]) {
        println!("{rule:?}");
        let (start, mut description) = (model(&SHAPES), Description::new(rule.with_lr(LR)));
        let add = |index: usize| {
            description.add_tensor(fusestep::Tensor::new(index.to_string(), SHAPES[index]))
        };
        let ids = [0, 1, 2].map(add);
        let mut reference = Reference::new(description).unwrap();
        for (&id, param) in ids.iter().zip(&start) {
            reference.write_weights(id, &values(param)).unwrap();
        }
        for step in 0..4 {
            for (index, &id) in ids.iter().enumerate() {
                reference.write_grads(id, &values(&gradient(step, index, SHAPES[index]))).unwrap();
            }
            reference.step().unwrap();
        }

        let mut first = optimizer(FusedConfig::new(rule));
        let halfway = train(&mut first, start, 0..2);
        let mut second = loaded(FusedConfig::new(rule), &first.to_bytes().unwrap());
        let evaluated =
            |of: &mut FusedOptimizer, model: &Model| weights(&of.for_evaluation(model).unwrap());
        assert_eq!(evaluated(&mut second, &halfway), evaluated(&mut first, &halfway));
        let model = train(&mut second, halfway, 2..4);
        assert_close(&weights(&model), &reference.read_weights(&ids).unwrap().concat(), 1e-5);
        let expected = reference.read_evaluation_weights(&ids).unwrap().concat();
        assert_close(&evaluated(&mut second, &model), &expected, 1e-5);
        for (name, expected) in &reference.read_state(ids[1]).unwrap().arrays {
            assert_close(&state(&second, "1").arrays[name], expected, 1e-5);
        }
    }
}
