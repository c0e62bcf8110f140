//! The example's transformer learns as it does with Burn's AdamW, and resumes.

#[path = "../../examples/transformer/model.rs"]
mod model;
#[path = "../../examples/transformer/optimizer.rs"]
mod optimizer;
#[path = "../../examples/transformer/training.rs"]
mod training;

use crate::support::{assert_close, device};
use model::Transformer;
use optimizer::{LR, Optimizer, Rule};
use training::Run;

const TEXT: &[u8] = include_bytes!("../../../../LICENSE-APACHE");

#[test]
fn the_loss_follows_burn_for_200_steps_across_a_resume() {
    let (device, directory) = (device(), tempfile::tempdir().unwrap());
    let start = Transformer::new(&device);
    let (mut expected, mut got) = (Vec::new(), Vec::new());
    Run::new(start.clone(), Optimizer::burn(Rule::AdamW), LR).train(
        TEXT,
        200,
        &device,
        |_, loss| expected.push(loss),
    );

    let fused = |model| Run::new(model, Optimizer::fused(Rule::AdamW, &device).unwrap(), LR);
    let halfway = fused(start).train(TEXT, 100, &device, |_, loss| got.push(loss));
    halfway.save(directory.path()).unwrap();
    let resumed = fused(Transformer::new(&device)).load(directory.path()).unwrap();
    resumed.train(TEXT, 200, &device, |_, loss| got.push(loss));

    let gap =
        got.iter().zip(&expected).map(|(got, expected)| (got - expected).abs()).fold(0.0, f32::max);
    println!("the loss went from {} to {}, at most {gap:e} from Burn's", got[0], got[199]);
    assert_close(&got, &expected, 1e-3);
    assert!(got[199] < got[0] / 2.0);
}
