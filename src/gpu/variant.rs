//! What tells one form of a kernel from another. Each form is a pipeline of its own.

use super::device::KernelShape;
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::SignedCode;
use crate::model::description::Group;
use crate::model::layout::Array;
use crate::model::options::StepOptions;

/// What a group's options decide about its shader. Numbers are data, and decide nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    pub rule: &'static str,
    pub option_count: usize,
    pub keeps: [bool; 3],
    pub signed_code: SignedCode,
    pub params: Format,
    pub grads: Format,
    pub state: StateFormat,
    pub master: bool,
    pub stochastic: bool,
    pub clips_values: bool,
    pub average: bool,
    pub zero_grads: bool,
}

impl Recipe {
    pub fn new(group: &Group, options: &StepOptions) -> Self {
        let (precision, keeps) = (group.precision, group.rule.spec().keeps);
        Self {
            rule: group.rule.source().0,
            option_count: group.rule.spec().option_count,
            keeps,
            signed_code: group.rule.signed_code(),
            params: precision.params,
            grads: precision.grads,
            state: if keeps == [false; 3] { StateFormat::F32 } else { precision.state },
            master: precision.has_master(),
            stochastic: precision.rounds_stochastically(),
            clips_values: options.max_grad_value.is_some(),
            average: options.ema_decay.is_some(),
            zero_grads: options.zero_grads,
        }
    }
}

/// What a tensor's rows decide. `len` is 1 unless something depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Rows {
    pub len: u32,
    pub masked: bool,
    pub column_rates: bool,
}

impl Rows {
    pub const DENSE: Self = Self { len: 1, masked: false, column_rates: false };
}

/// The kernels that work in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Measure,
    Update,
    /// Moves the average and zeroes the gradients of tensors that the rule does not update.
    Idle,
}

/// One form of a kernel that works in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub pass: Pass,
    pub recipe: Recipe,
    pub rows: Rows,
    pub shape: KernelShape,
    /// Whether every quad of weights and gradients can be accessed as one vector.
    pub aligned: bool,
    /// Whether gradients are reached through the weights' binding, which may not overlap another.
    pub shared: bool,
    /// How many bindings there are for weights, and how many for gradients.
    pub slots: [u32; 2],
}

impl Variant {
    /// The update of a tensor, before its bindings are known.
    pub fn update(recipe: Recipe, rows: Rows, shape: KernelShape) -> Self {
        // With 8-bit state a workgroup starts and ends at a barrier, so it pays to do more between.
        let shape = shape.longer(if recipe.state == StateFormat::Int8 { 2 } else { 1 });
        Self {
            pass: Pass::Update,
            recipe,
            rows,
            shape,
            aligned: true,
            shared: false,
            slots: [0; 2],
        }
    }

    /// Forgets what measuring does not depend on, so that rules share the pipeline.
    pub fn measure(self, shape: KernelShape) -> Self {
        let recipe = Recipe { grads: self.recipe.grads, ..Recipe::default() };
        let rows =
            if self.rows.masked { Rows { column_rates: false, ..self.rows } } else { Rows::DENSE };
        // It moves few bytes for each element, so a thread needs more of them to pay for its start
        // and for the sum at its end.
        let shape = shape.longer(4);
        Self { pass: Pass::Measure, recipe, rows, shape, shared: false, ..self }
    }

    /// The same for a tensor that the rule does not update.
    pub fn idle(self, zero_grads: bool) -> Self {
        let Recipe { params, grads, master, average, .. } = self.recipe;
        let master = master && average;
        let recipe = Recipe { params, grads, master, average, zero_grads, ..Recipe::default() };
        Self { pass: Pass::Idle, recipe, rows: Rows::DENSE, ..self }
    }

    pub fn uses(&self, array: Array) -> bool {
        let Self { pass, recipe, .. } = *self;
        match array {
            Array::Weights => pass == Pass::Update || recipe.average,
            Array::Grads => pass != Pass::Idle || recipe.zero_grads,
            Array::First => recipe.keeps[0],
            Array::Second => recipe.keeps[1],
            Array::Third => recipe.keeps[2],
            Array::Master => recipe.master,
            Array::Average => recipe.average,
            Array::Scales => recipe.state == StateFormat::Int8,
        }
    }

    /// Which of a bank's buffers it binds besides weights and gradients, in order.
    pub fn state_buffers(&self) -> impl Iterator<Item = usize> + use<> {
        let used = Array::ALL.map(|array| self.uses(array).then_some(array.binding()));
        (Array::First.binding()..=Array::Third.binding())
            .filter(move |&buffer| used.contains(&Some(buffer)))
    }

    /// How many buffers it binds read-only, and how many writable after those. The order is the
    /// mask, the state, the weights and the gradients.
    pub fn bindings(&self) -> [u32; 2] {
        let mask = u32::from(self.rows.masked);
        let data = self.state_buffers().count() as u32 + self.slots[0] + self.slots[1];
        if self.pass == Pass::Measure { [mask + data, 0] } else { [mask, data] }
    }
}
