//! Joins shader files into the source of one pipeline. Only switches, declarations and
//! forwarders are generated; all maths is in `shaders/`.

use std::fmt::Write;

use super::KernelShape;
use crate::{Format, Group, StateFormat, StepOptions};

macro_rules! files {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("../../shaders/", $name, ".wgsl")), "\n"),*)
    };
}

/// The workgroup size of the kernels that do not work in chunks.
pub(super) const CONTROL_THREADS: u32 = 256;

/// What a group's options decide about its shader. Numbers are data, and decide nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    rule: &'static str,
    option_count: usize,
    keeps: [bool; 3],
    params: Format,
    grads: Format,
    state: StateFormat,
    master: bool,
    stochastic: bool,
    average: bool,
    zero_grads: bool,
}

impl Recipe {
    pub fn new(group: &Group, options: &StepOptions) -> Self {
        let (precision, keeps) = (group.precision, group.rule.spec().keeps);
        Self {
            rule: group.rule.source().0,
            option_count: group.rule.spec().option_count,
            keeps,
            params: precision.params,
            grads: precision.grads,
            state: if keeps == [false; 3] { StateFormat::F32 } else { precision.state },
            master: precision.has_master(),
            stochastic: precision.rounds_stochastically(),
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

/// One form of a kernel that works in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub recipe: Recipe,
    pub rows: Rows,
    pub shape: KernelShape,
    /// Whether every quad of weights and gradients can be accessed as one vector.
    pub aligned: bool,
    /// Whether gradients are reached through the weights' binding, which may not overlap another.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shader {
    Measure(Variant),
    Decide { measured: bool, dynamic_scale: bool },
    Prepare,
    Update(Variant),
    SeedAverage(Variant),
    Gather,
}

impl Variant {
    /// Forgets what measuring does not depend on, so that rules share the pipeline.
    pub fn measure(self) -> Shader {
        let recipe =
            Recipe { params: self.recipe.params, grads: self.recipe.grads, ..Recipe::default() };
        let rows =
            if self.rows.masked { Rows { column_rates: false, ..self.rows } } else { Rows::DENSE };
        Shader::Measure(Self { recipe, rows, ..self })
    }

    pub fn seed_average(self) -> Shader {
        let Recipe { params, grads, master, .. } = self.recipe;
        let recipe = Recipe { params, grads, master, ..Recipe::default() };
        Shader::SeedAverage(Self { recipe, rows: Rows::DENSE, ..self })
    }

    fn prelude(&self) -> String {
        let Self { recipe, rows, shape, aligned, shared } = *self;
        let mut source = String::new();
        for (name, value) in
            [("THREADS", shape.threads), ("ROUNDS", shape.rounds), ("ROW_LEN", rows.len)]
        {
            let _ = writeln!(source, "const {name} = {value}u;");
        }
        source += &switches([
            ("MASKED", rows.masked),
            ("COLUMN_RATES", rows.column_rates),
            ("HAS_FIRST", recipe.keeps[0]),
            ("HAS_SECOND", recipe.keeps[1]),
            ("HAS_THIRD", recipe.keeps[2]),
            ("MASTER", recipe.master),
            ("STOCHASTIC", recipe.stochastic),
            ("AVERAGE", recipe.average),
            ("ZERO_GRADS", recipe.zero_grads),
        ]);
        source += files!("common", "chunk", "formats/f32", "formats/bf16", "formats/f16");
        source += &binding(0, "weights", recipe.params, aligned);
        source += &match shared {
            true => access("grads", "weights", recipe.grads, aligned),
            false => binding(1, "grads", recipe.grads, aligned),
        };
        source += &binding(4, "extra", Format::F32, true);
        source + &codec("weights", recipe.params) + &codec("grads", recipe.grads)
    }

    /// The rule, with `rule_options` to give its numbers their names.
    fn rule(&self) -> String {
        let fields: Vec<_> = (0..self.recipe.option_count)
            .map(|at| format!("step.options[{}][{}]", at / 4, at % 4))
            .collect();
        let (rule, fields) = (self.recipe.rule, fields.join(", "));
        format!("{rule}fn rule_options(step: Step) -> Options {{ return Options({fields}); }}\n")
    }

    fn state(&self) -> String {
        let Some(format) = self.recipe.state.elementwise() else {
            return files!("formats/int8", "state/blocks").into();
        };
        binding(2, "first", format, true)
            + &binding(3, "second", format, true)
            + &codec("moments", format)
            + files!("state/elements")
    }
}

fn switches<const N: usize>(switches: [(&str, bool); N]) -> String {
    switches.map(|(name, value)| format!("const {name} = {value};\n")).concat()
}

/// Declares a buffer, with `load_{name}` and `store_{name}`.
fn binding(index: u32, name: &str, format: Format, aligned: bool) -> String {
    let element = match (aligned, format) {
        (false, _) => "u32",
        (true, Format::F32) => "vec4u",
        (true, _) => "vec2u",
    };
    format!("@group(1) @binding({index}) var<storage, read_write> {name}: array<{element}>;\n")
        + &access(name, name, format, aligned)
}

fn access(array: &str, buffer: &str, format: Format, aligned: bool) -> String {
    let file = match (format, aligned) {
        (Format::F32, true) => files!("access/wide_aligned"),
        (Format::F32, false) => files!("access/wide_unaligned"),
        (_, true) => files!("access/half_aligned"),
        (_, false) => files!("access/half_unaligned"),
    };
    file.replace("ARRAY", array).replace("BUFFER", buffer)
}

/// Forwards `widen_{array}` and `narrow_{array}` to the format.
fn codec(array: &str, format: Format) -> String {
    format!(
        "fn widen_{array}(lanes: vec4u) -> vec4u {{ return {format}_widen(lanes); }}\n\
         fn narrow_{array}(bits: vec4u, noise: vec4u, stochastic: bool) -> vec4u {{ \
         return {format}_narrow(bits, noise, stochastic); }}\n"
    )
}

impl Shader {
    pub fn decide(options: &StepOptions) -> Self {
        let dynamic_scale = options.dynamic_scale().is_some();
        Self::Decide { measured: options.measures(), dynamic_scale }
    }

    pub fn entry_point(&self) -> &'static str {
        match self {
            Self::Measure(_) => "measure",
            Self::Decide { .. } => "decide",
            Self::Prepare => "prepare",
            Self::Update(_) => "update",
            Self::SeedAverage(_) => "seed_average",
            Self::Gather => "gather",
        }
    }

    pub fn source(&self) -> String {
        let control =
            |threads: u32| format!("const THREADS = {threads}u;\n{}", files!("common", "control"));
        match self {
            Self::Measure(variant) => variant.prelude() + files!("totals", "measure"),
            // With nothing to add up, one thread is enough.
            &Self::Decide { measured, dynamic_scale } => {
                control(if measured { CONTROL_THREADS } else { 1 })
                    + &switches([("MEASURED", measured), ("DYNAMIC_SCALE", dynamic_scale)])
                    + files!("totals", "schedule", "settings", "decide")
            }
            Self::Prepare => {
                control(CONTROL_THREADS) + files!("noise", "schedule", "settings", "prepare")
            }
            Self::Update(variant) => {
                variant.prelude()
                    + &variant.state()
                    + &variant.rule()
                    + files!("control", "noise", "weights", "update")
            }
            Self::SeedAverage(variant) => {
                variant.prelude() + files!("control", "weights", "seed_average")
            }
            Self::Gather => control(CONTROL_THREADS) + files!("gather"),
        }
    }
}
