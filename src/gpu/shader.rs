//! Joins shader files into the source of one pipeline. Only switches, declarations and
//! forwarders are generated; all maths is in `shaders/`.

use std::fmt::Write;

use super::variant::{Pass, Variant};
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::SignedCode;
use crate::math::number::HUGE;
use crate::model::layout::Array;
use crate::model::options::StepOptions;

macro_rules! files {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("../../shaders/", $name, ".wgsl")), "\n"),*)
    };
}

/// The workgroup size of the kernels that do not work in chunks.
pub(super) const CONTROL_THREADS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shader {
    Chunked(Variant),
    Decide { measured: bool, dynamic_scale: bool },
    Prepare,
    Gather,
}

impl Shader {
    pub fn decide(options: &StepOptions) -> Self {
        let dynamic_scale = options.dynamic_scale().is_some();
        Self::Decide { measured: options.measures(), dynamic_scale }
    }

    pub fn entry_point(&self) -> &'static str {
        match self {
            Self::Chunked(Variant { pass: Pass::Measure, .. }) => "measure",
            Self::Chunked(Variant { pass: Pass::Update, .. }) => "update",
            Self::Chunked(Variant { pass: Pass::Idle, .. }) => "idle",
            Self::Decide { .. } => "decide",
            Self::Prepare => "prepare",
            Self::Gather => "gather",
        }
    }

    pub fn source(&self) -> String {
        let control =
            |threads: u32| format!("const THREADS = {threads}u;\n{}", files!("common", "control"));
        match self {
            Self::Chunked(variant) => chunked(variant),
            // With nothing to add up, one thread is enough.
            &Self::Decide { measured, dynamic_scale } => {
                control(if measured { CONTROL_THREADS } else { 1 })
                    + &switches([("MEASURED", measured), ("DYNAMIC_SCALE", dynamic_scale)])
                    + files!("totals", "schedule", "settings", "decide")
            }
            Self::Prepare => {
                control(CONTROL_THREADS) + files!("noise", "schedule", "settings", "prepare")
            }
            Self::Gather => control(CONTROL_THREADS) + files!("gather"),
        }
    }
}

fn chunked(variant: &Variant) -> String {
    let Variant { pass, recipe, rows, shape, .. } = *variant;
    let mut source = String::new();
    for (name, value) in
        [("THREADS", shape.threads), ("ROUNDS", shape.rounds), ("ROW_LEN", rows.len)]
    {
        let _ = writeln!(source, "const {name} = {value}u;");
    }
    let _ = writeln!(source, "const MAX_WEIGHT = {:e};", f64::from(recipe.params.max()).min(HUGE));
    source += &switches([
        ("MASKED", rows.masked),
        ("COLUMN_RATES", rows.column_rates),
        ("HAS_FIRST", recipe.keeps[0]),
        ("HAS_SECOND", recipe.keeps[1]),
        ("HAS_THIRD", recipe.keeps[2]),
        ("NARROW_MOMENTS", recipe.state != StateFormat::F32),
        ("MASTER", recipe.master),
        ("STOCHASTIC", recipe.stochastic),
        ("CLIPS_VALUES", recipe.clips_values),
        ("AVERAGE", recipe.average),
        ("ZERO_GRADS", recipe.zero_grads),
    ]);
    source += files!("common", "guards", "chunk");
    source += files!("formats/f32", "formats/halves", "formats/bf16", "formats/f16");
    source += if rows.masked { files!("rows/masked") } else { files!("rows/dense") };
    source += &(codec("weights", recipe.params) + &codec("grads", recipe.grads) + &arrays(variant));
    if pass == Pass::Measure {
        return source + files!("totals", "measure");
    }
    source += files!("control", "noise", "weights", "upkeep");
    if pass == Pass::Idle {
        return source + files!("idle");
    }
    source += &match recipe.state.elementwise() {
        Some(format) => codec("moments", format) + files!("state/elements"),
        None => int8(recipe.signed_code) + files!("state/blocks"),
    };
    let fields: Vec<_> = (0..recipe.option_count)
        .map(|at| format!("step.options[{}][{}]", at / 4, at % 4))
        .collect();
    let fields = fields.join(", ");
    let _ =
        writeln!(source, "fn rule_options(step: Step) -> Options {{ return Options({fields}); }}");
    source + recipe.rule + files!("quad", "update")
}

pub(super) fn int8(code: SignedCode) -> String {
    format!("const SIGNED_DIGITS = {}u;\n{}", code.digits(), files!("formats/int8"))
}

fn switches<const N: usize>(switches: [(&str, bool); N]) -> String {
    switches.map(|(name, value)| format!("const {name} = {value};\n")).concat()
}

/// How a buffer is declared and accessed.
#[derive(Clone, Copy)]
struct Access {
    element: &'static str,
    file: &'static str,
}

impl Access {
    const BYTES: Self = Self { element: "u32", file: files!("access/bytes") };
    const ABSENT: Self = Self { element: "", file: files!("access/absent") };

    fn floats(format: Format, aligned: bool) -> Self {
        let (element, file) = match (format, aligned) {
            (Format::F32, true) => ("vec4u", files!("access/wide_aligned")),
            (Format::F32, false) => ("u32", files!("access/wide_unaligned")),
            (_, true) => ("vec2u", files!("access/half_aligned")),
            (_, false) => ("u32", files!("access/half_unaligned")),
        };
        Self { element, file }
    }
}

/// Declares the buffers in the order of [`Variant::bindings`], and gives every array a
/// `load_` and a `store_` function.
fn arrays(variant: &Variant) -> String {
    let Variant { recipe, aligned, shared, slots, .. } = *variant;
    let writes = variant.pass != Pass::Measure;
    let mut declarations = String::new();
    let mut binding = usize::from(variant.rows.masked);
    let mut declare = |name: &str, access: Access| {
        let (mode, element) = (if writes { "read_write" } else { "read" }, access.element);
        let _ = writeln!(
            declarations,
            "@group(1) @binding({binding}) var<storage, {mode}> {name}: array<{element}>;"
        );
        binding += 1;
    };
    let functions = |access: Access, name: &str, array: &str, buffer: &str| {
        // A buffer that is only read cannot have a function that stores to it.
        let end = access.file.find("fn store_").filter(|_| !writes).unwrap_or(access.file.len());
        access.file[..end].replace("NAME", name).replace("ARRAY", array).replace("BUFFER", buffer)
    };

    let moments = recipe.state.elementwise().map_or(Access::BYTES, |at| Access::floats(at, true));
    let wide = Access::floats(Format::F32, true);
    let (mut source, mut declared) = (String::new(), None);
    for (array, name, access, buffer) in [
        (Array::First, "first", moments, "first_buffer"),
        (Array::Second, "second", moments, "second_buffer"),
        (Array::Third, "third", wide, "extra_buffer"),
        (Array::Master, "master", wide, "extra_buffer"),
        (Array::Average, "average", wide, "extra_buffer"),
    ] {
        let present = variant.uses(array);
        if present && declared.replace(buffer) != Some(buffer) {
            declare(buffer, access);
        }
        source += &functions(if present { access } else { Access::ABSENT }, name, name, buffer);
    }
    for (array, name, format, own_slots) in [
        (Array::Weights, "weights", recipe.params, slots[0]),
        (Array::Grads, "grads", recipe.grads, slots[1]),
    ] {
        let access = Access::floats(format, aligned);
        (0..own_slots).for_each(|slot| declare(&format!("{name}_buffer_{slot}"), access));
        if !variant.uses(array) {
            source += &functions(Access::ABSENT, name, name, "");
            continue;
        }
        let (holder, count) = if shared { ("weights", slots[0]) } else { (name, own_slots) };
        for slot in 0..count {
            let buffer = format!("{holder}_buffer_{slot}");
            source += &functions(access, &format!("{name}_{slot}"), name, &buffer);
        }
        let choose = |call: &dyn Fn(u32) -> String| choose(holder, 0..count, call);
        let load = choose(&|slot| format!("words = load_{name}_{slot}(chunk, quad);"));
        let _ = writeln!(
            source,
            "fn load_{name}(chunk: Chunk, quad: Quad) -> vec4u {{ var words: vec4u; {load} return words; }}"
        );
        if writes {
            let store = choose(&|slot| format!("store_{name}_{slot}(chunk, quad, words);"));
            let _ = writeln!(
                source,
                "fn store_{name}(chunk: Chunk, quad: Quad, words: vec4u) {{ {store} }}"
            );
        }
    }
    declarations + &source
}

/// The statement for the chunk's slot. WGSL cannot index bindings, so this searches by halves.
/// All threads of a workgroup take the same way.
fn choose(holder: &str, slots: std::ops::Range<u32>, call: &dyn Fn(u32) -> String) -> String {
    if slots.len() == 1 {
        return call(slots.start);
    }
    let middle = slots.start.midpoint(slots.end);
    let [low, high] =
        [slots.start..middle, middle..slots.end].map(|half| choose(holder, half, call));
    format!("if chunk.{holder}_slot < {middle}u {{ {low} }} else {{ {high} }}")
}

/// Forwards `widen_{array}`, `narrow_{array}` and `merge_{array}` to the format.
fn codec(array: &str, format: Format) -> String {
    format!(
        "fn widen_{array}(words: vec4u) -> vec4u {{ return {format}_widen(words); }}\n\
         fn narrow_{array}(values: vec4f, noise: vec4u, stochastic: bool) -> vec4u {{ \
         return {format}_narrow(values, noise, stochastic); }}\n\
         fn merge_{array}(old: vec4u, fresh: vec4u, chosen: vec4<bool>) -> vec4u {{ \
         return {format}_merge(old, fresh, chosen); }}\n"
    )
}
