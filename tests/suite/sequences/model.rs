//! What a run should hold, in plain vectors.

use std::collections::BTreeMap;

use fusestep::half::{bf16, f16};
use fusestep::*;

use crate::runs::{PRECISIONS, assert_same};

#[derive(Clone)]
pub struct Model {
    pub options: StepOptions,
    /// Removed groups stay listed, as `None`.
    pub groups: Vec<(GroupId, Option<Group>)>,
    pub tensors: BTreeMap<String, Member>,
    pub progress: Progress,
    pub swapped: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub applied: u32,
    pub skipped: u32,
    pub in_schedule: u32,
    pub loss_scale: f32,
    pub good_steps: u32,
}

#[derive(Clone)]
pub struct Member {
    pub tensor: Tensor,
    pub weights: Vec<f32>,
    pub grads: Vec<f32>,
    /// `None` for an element that has no average yet.
    pub average: Vec<Option<f32>>,
    /// `None` until it first trains.
    pub state: Option<State>,
    pub settings: Settings,
    pub mask: Option<Vec<u32>>,
    /// Whether a resize has dropped its mask.
    pub needs_mask: bool,
}

#[derive(Clone)]
pub struct Settings {
    pub frozen: bool,
    pub lr_scale: f32,
    pub column_rates: Option<Vec<f32>>,
}

impl Member {
    pub fn new(tensor: Tensor) -> Self {
        let len = tensor.elements() as usize;
        let settings = Settings { frozen: false, lr_scale: 1.0, column_rates: None };
        let (weights, grads, average) = (vec![0.0; len], vec![0.0; len], vec![None; len]);
        Self {
            tensor,
            weights,
            grads,
            average,
            state: None,
            settings,
            mask: None,
            needs_mask: false,
        }
    }

    pub fn averages(&self) -> Vec<f32> {
        self.average
            .iter()
            .zip(&self.weights)
            .map(|(average, &weight)| average.unwrap_or(weight))
            .collect()
    }
}

pub fn round(format: Format, value: f32) -> f32 {
    match format {
        Format::F32 => value,
        Format::Bf16 => bf16::from_f32(value).into(),
        Format::F16 => f16::from_f32(value).into(),
    }
}

/// The state of a tensor that has never trained.
pub fn fresh_state(rule: Rule, shape: &[usize]) -> State {
    let mut description = Description::new(rule);
    let id = description.add_tensor(Tensor::new("w", shape));
    Reference::new(description).unwrap().read_state(id).unwrap()
}

/// Asserts that values differ by no more than `share` of themselves and `floor` of the largest.
#[track_caller]
pub fn assert_near(
    got: &[f32],
    expected: &[f32],
    (share, floor): (f32, f32),
    context: impl std::fmt::Debug,
) {
    assert_eq!(got.len(), expected.len(), "{context:?}");
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        let allowed = share * expected.abs() + floor * largest;
        assert!((got - expected).abs() <= allowed, "{context:?}[{index}] is {got}, not {expected}");
    }
}

/// One rounding of a weight, and the arithmetic of one step.
pub fn weight_tolerance(precision: Precision) -> (f32, f32) {
    match precision.params {
        Format::Bf16 if !precision.master_weights => (1.0 / 128.0, 1e-5),
        Format::F16 if !precision.master_weights => (1.0 / 1024.0, 1e-5),
        _ => (0.0, 1e-5),
    }
}

/// Asserts that `got` is `expected` after one rounding to `format`.
#[track_caller]
pub fn assert_state_near(got: &State, expected: &State, format: StateFormat, name: &str) {
    assert!(got.step == expected.step && got.arrays.keys().eq(expected.arrays.keys()), "{name}");
    let tolerance = match format {
        StateFormat::F32 => (0.0, 1e-5),
        StateFormat::Bf16 => (1.0 / 128.0, 1e-5),
        StateFormat::Int8 => (0.14, 0.02),
    };
    for (array, values) in &got.arrays {
        // A step can cancel a moment, and then errs by the size that it had.
        let [got, expected] =
            [values, &expected.arrays[array]].map(|values| [&values[..], &[1e-2]].concat());
        assert_near(&got, &expected, tolerance, (name, array));
    }
}

pub fn pick<T: Clone>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// A valid group. Half of them use Adam's maths, so that state often carries over.
pub fn any_group(random: &mut fastrand::Rng, precision: Precision) -> Group {
    let is_adam = |rule: &Rule| rule.name().starts_with("adam");
    let only_adam = random.bool();
    let rules: Vec<_> = Rule::variants()
        .into_iter()
        .filter(|rule| is_adam(rule) || !(only_adam || rule.needs_matrices()))
        .collect();
    let rule = pick(random, &rules).with_lr(pick(random, &[0.0625, 0.125]));
    let state =
        pick(random, &[precision.state, StateFormat::F32, StateFormat::Bf16, StateFormat::Int8]);
    let state = if rule.supports(state) { state } else { StateFormat::F32 };
    Group::new(rule).precision(Precision { state, ..precision })
}

impl Model {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let dynamic =
            DynamicScale { init_scale: 4.0, growth_interval: 9, ..DynamicScale::default() };
        let loss_scale = pick(random, &[None, Some(LossScale::Dynamic(dynamic))]);
        let schedule =
            Schedule { warmup_steps: 3, decay: Decay::Cosine { steps: 99, end_factor: 0.5 } };
        let ema_decay = random.bool().then_some(0.75);
        let precision = pick(random, &PRECISIONS);
        Self {
            options: StepOptions { loss_scale, schedule, ema_decay, ..StepOptions::default() },
            groups: vec![(GroupId::default(), Some(any_group(random, precision)))],
            tensors: BTreeMap::new(),
            progress: Progress {
                loss_scale: if loss_scale.is_some() { 4.0 } else { 1.0 },
                ..Progress::default()
            },
            swapped: false,
        }
    }

    pub fn group_mut(&mut self, id: GroupId) -> &mut Option<Group> {
        &mut self.groups.iter_mut().find(|(known, _)| *known == id).unwrap().1
    }

    pub fn group_of(&self, member: &Member) -> Group {
        self.groups.iter().find(|(id, _)| *id == member.tensor.group).unwrap().1.unwrap()
    }

    pub fn state_of(&self, member: &Member) -> State {
        member
            .state
            .clone()
            .unwrap_or_else(|| fresh_state(self.group_of(member).rule, &member.tensor.shape))
    }

    /// A description with the tensors `names`, in that order. It has a stand-in for each removed
    /// group, and those are returned too.
    pub fn describe<'a>(
        &self,
        names: impl IntoIterator<Item = &'a String>,
    ) -> (Description, Vec<GroupId>) {
        let mut description = Description::new(self.groups[0].1.unwrap());
        description.options = self.options;
        for (_, group) in &self.groups[1..] {
            description.add_group(group.unwrap_or(Group::new(Sgd::default())));
        }
        for name in names {
            description.add_tensor(self.tensors[name].tensor.clone());
        }
        (
            description,
            self.groups.iter().filter(|(_, group)| group.is_none()).map(|&(id, _)| id).collect(),
        )
    }

    /// The bytes that the live tensors need in the optimizer's own formats.
    fn needed_bytes(&self, description: &Description) -> u64 {
        let of_member = |Member { tensor, state, .. }: &Member| {
            let bytes = description
                .array_bytes(description.find(&tensor.name).unwrap(), tensor.elements() as u32)
                .unwrap();
            let precision = description.group(tensor.group).unwrap().precision;
            let copies =
                u64::from(precision.master_weights) + u64::from(self.options.ema_decay.is_some());
            let kept = if state.is_some() {
                let shapes =
                    description.group(tensor.group).unwrap().rule.state_shapes(&tensor.shape);
                let pooled =
                    shapes.iter().filter(|(_, shape)| !shape.is_empty() && *shape != tensor.shape);
                // A device keeps partial sums beside them.
                let pooled = pooled.map(|(_, shape)| 12 * shape.iter().product::<usize>() as u64);
                bytes.updated.iter().copied().chain(pooled).sum()
            } else {
                bytes.updated[0] + 4 * copies * tensor.elements()
            };
            bytes.grads + kept + u64::from(self.swapped) * bytes.updated[0]
        };
        self.tensors.values().map(of_member).sum()
    }

    /// Holds everything that can be read from `optimizer` to the model, bit for bit.
    pub fn assert_describes<B: Backend>(&self, optimizer: &Optimizer<B>) {
        let description = optimizer.description();
        assert_eq!(description.options, self.options);
        let rules = self.groups.iter().filter_map(|&(id, group)| Some((id, group?.rule)));
        assert!(description.groups().map(|(id, group)| (id, group.rule)).eq(rules));
        let report = optimizer.report().unwrap();
        let Progress { applied, skipped, loss_scale, .. } = self.progress;
        assert_eq!(
            (report.applied_steps, report.skipped_steps, report.loss_scale),
            (applied, skipped, loss_scale)
        );
        let width = if std::any::type_name::<B>().ends_with("InF64") { 4.0 } else { 1.0 };
        assert!(
            optimizer.held_bytes() as f64
                <= 1.1 * width * self.needed_bytes(description) as f64 + f64::from(1 << 20)
        );

        assert_eq!(description.tensors().len(), self.tensors.len());
        let ids: Vec<_> = self.tensors.keys().map(|name| optimizer.find(name).unwrap()).collect();
        let (weights, grads) =
            (optimizer.read_weights(&ids).unwrap(), optimizer.read_grads(&ids).unwrap());
        let (states, averages) =
            (optimizer.read_state(&ids).unwrap(), optimizer.read_average(&ids));
        for (index, (name, member)) in self.tensors.iter().enumerate() {
            let tensor = description.tensor(ids[index]).unwrap();
            assert_eq!((&tensor.shape, tensor.group), (&member.tensor.shape, member.tensor.group));
            let bits =
                |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
            assert_same(&bits(&grads[index]), &bits(&member.grads), (name, "grads"));
            let format = description.group(tensor.group).unwrap().precision;
            match member.state {
                Some(_) => assert!(Some(&states[index]) == member.state.as_ref(), "{name} state"),
                None => {
                    assert_state_near(&states[index], &self.state_of(member), format.state, name)
                }
            }
            if self.swapped {
                let rounded: Vec<_> = member
                    .averages()
                    .into_iter()
                    .map(|value| round(format.params, value))
                    .collect();
                assert_same(&weights[index], &rounded, (name, "swapped weights"));
                continue;
            }
            assert_same(&weights[index], &member.weights, (name, "weights"));
            assert_eq!(averages.is_ok(), self.options.ema_decay.is_some());
            if let Ok(averages) = &averages {
                assert_same(&averages[index], &member.averages(), (name, "average"));
            }
        }
    }
}
