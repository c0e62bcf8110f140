//! What tells one form of a kernel from another. Each form is a pipeline of its own.

use super::shape::KernelShape;
use crate::formats::format::{Format, StateFormat};
use crate::model::layout::{Array, Lot};
use crate::optimizer::run::Swap;
use crate::rules::declaration::MAX_ARRAYS;
use crate::step::config::{Config, Formats};

/// The kernels that work in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Measure,
    /// Adds up the squared gradients of rows and columns, for the tensors that have a pool.
    Sum,
    /// An update that stores nothing, and leaves the sums for the factor on the tensor's rate.
    Survey,
    /// Writes the matrices that an iteration starts from.
    Start,
    Update,
    /// Moves the average and zeroes the gradients of tensors that the rule does not update.
    Idle,
    Swap(Swap),
}

/// One form of a kernel that works in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub pass: Pass,
    pub config: Config,
    pub masked: bool,
    /// 1 unless a mask or column rates depend on it.
    pub row_len: u32,
    pub shape: KernelShape,
    /// Whether every quad of the [`roles`](Self::roles) can be accessed as one vector.
    pub aligned: bool,
    /// Whether no quad of a tensor with a pool spans two rows.
    pub quads_in_rows: bool,
    /// Whether gradients are reached through the weights' binding, which may not overlap another.
    pub shared: bool,
    /// How many bindings there are for each of the [`roles`](Self::roles).
    pub slots: [u32; 2],
}

impl Variant {
    /// For a tensor without a mask, before its bindings are known.
    pub fn new(pass: Pass, config: Config, shape: KernelShape) -> Self {
        Self {
            pass,
            config,
            masked: false,
            row_len: 1,
            shape,
            aligned: true,
            quads_in_rows: true,
            shared: false,
            slots: [0; 2],
        }
    }

    pub fn update(config: Config, masked: bool, row_len: u32, shape: KernelShape) -> Self {
        // With 8-bit state a workgroup starts and ends at a barrier, so it pays to do more between.
        let shape =
            if config.formats.state == StateFormat::Int8 { shape.for_blocks() } else { shape };
        let row_len = if masked || config.column_rates { row_len } else { 1 };
        Self { masked, row_len, ..Self::new(Pass::Update, config, shape) }
    }

    /// Forgets what measuring does not depend on, so that rules share the pipeline.
    pub fn measure(self, shape: KernelShape) -> Self {
        let formats = Formats { grads: self.config.formats.grads, ..Formats::default() };
        // It moves few bytes for each element, so a thread needs more of them to pay for its start
        // and for the sum at its end.
        let dense =
            Self::new(Pass::Measure, Config { formats, ..Config::default() }, shape.longer(4));
        Self {
            masked: self.masked,
            row_len: if self.masked { self.row_len } else { 1 },
            aligned: self.aligned,
            ..dense
        }
    }

    /// The pass that must come before this update, if its rule pools.
    pub fn sum(self) -> Option<Self> {
        let (config, shape) = (Config { statistics: false, ..self.config }, self.shape.longer(32));
        self.config.pools.then_some(Self {
            pass: Pass::Sum,
            config,
            shape,
            quads_in_rows: true,
            ..self
        })
    }

    /// The same if its rule has a factor on the rate.
    pub fn survey(self) -> Option<Self> {
        let config = Config { statistics: true, ..self.config };
        config.rule?.rate_factor.map(|_| Self { pass: Pass::Survey, config, ..self })
    }

    /// Which of the [`bank_buffers`](Self::bank_buffers) holds pools.
    pub fn pool_buffer(&self) -> Option<usize> {
        Some(state_buffer(self.config.keeps, self.config.pooled_slot()?))
    }

    /// For an update whose rule iterates. It binds what that does, so both can use one plan.
    pub fn start(self) -> Self {
        Self { pass: Pass::Start, config: Config { statistics: false, ..self.config }, ..self }
    }

    /// For a tensor that the rule does not update.
    pub fn idle(config: Config, zero_grads: bool, shape: KernelShape) -> Self {
        let Config { formats: Formats { params, grads, master, .. }, average, .. } = config;
        let formats = Formats { params, grads, master: master && average, ..Formats::default() };
        Self::new(Pass::Idle, Config { formats, average, zero_grads, ..Config::default() }, shape)
    }

    /// `config` is that of the tensor's update.
    pub fn swap(swap: Swap, config: Config, shape: KernelShape) -> Self {
        let Config { rule, keeps, formats: Formats { params, state, master, .. }, .. } = config;
        let formats = Formats { params, ..Formats::default() };
        let plain = Config { formats, average: swap == Swap::Average, ..Config::default() };
        let with_state =
            Config { rule, keeps, formats: Formats { state, master, ..formats }, ..plain };
        Self::new(
            Pass::Swap(swap),
            if swap == Swap::Evaluation { with_state } else { plain },
            shape,
        )
    }

    /// The two arrays that can lie in any buffer, with their formats.
    pub fn roles(&self) -> [(Array, Format); 2] {
        let Formats { params, grads, .. } = self.config.formats;
        let is_swap = matches!(self.pass, Pass::Swap(_));
        [
            (Array::Weights, params),
            if is_swap { (Array::Stash, params) } else { (Array::Grads, grads) },
        ]
    }

    #[inline]
    pub fn uses(&self, array: Array) -> bool {
        let Self { pass, config, .. } = self;
        match array {
            Array::Weights => !matches!(pass, Pass::Measure | Pass::Idle) || config.average,
            Array::Grads => !matches!(pass, Pass::Idle | Pass::Swap(_)) || config.zero_grads,
            Array::State(slot) => config.keeps[slot],
            Array::Scales => config.formats.state == StateFormat::Int8,
            Array::Master => config.formats.master,
            Array::Average => config.average,
            Array::Stash => matches!(pass, Pass::Swap(_)),
        }
    }

    /// The buffers of banks that it binds whole, in order: each one's lot, and its place in the bank.
    pub fn bank_buffers(&self) -> impl Iterator<Item = (Lot, usize)> + use<> {
        let arrays = self.config.keeps.iter().filter(|&&kept| kept).count();
        let copies = self.uses(Array::Master) || self.uses(Array::Average);
        (0..arrays.min(2))
            .map(|buffer| (Lot::State, buffer))
            .chain(copies.then_some((Lot::Copies, 0)))
    }

    /// How many buffers it binds read-only, and how many writable after those. The order is the
    /// mask, the [`bank_buffers`](Self::bank_buffers), and the slots of each role.
    pub fn bindings(&self) -> [u32; 2] {
        let mask = u32::from(self.masked);
        let data = self.bank_buffers().count() as u32 + self.slots[0] + self.slots[1];
        if self.pass == Pass::Measure { [mask + data, 0] } else { [mask, data] }
    }
}

/// Which of its bank's buffers holds the rule's array in `slot`. A shader declares one type for a
/// buffer, and only the last array may differ in format from the others, so that lies apart.
pub(super) fn state_buffer(keeps: [bool; MAX_ARRAYS], slot: usize) -> usize {
    usize::from(keeps[..slot].contains(&true) && !keeps[slot + 1..].contains(&true))
}
