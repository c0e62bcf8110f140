//! Joins shader files into the source of one pipeline. Only switches, declarations and
//! forwarders are generated; all maths is in `shaders/`.

use std::fmt::Write;

use super::arrays::array_functions;
use super::shape::KernelShape;
use super::variant::{Pass, Variant};
use crate::formats::format::{Format, StateFormat};
use crate::formats::int8::SignedCode;
use crate::math::noise::name_hash;
use crate::model::layout::Coding;
use crate::model::options::StepOptions;
use crate::optimizer::run::Swap;
use crate::rules::declaration::{Declaration, MAX_ARRAYS, MAX_RUNNING, MAX_SCALARS};
use crate::rules::pool::{FLOOR, PENALTY, SHARE};
use crate::step::config::Formats;

/// The workgroup size of the kernels that do not work in chunks.
pub(super) const CONTROL_THREADS: u32 = 256;
/// With fewer threads to add up a tensor's chunks, the largest would need a longer loop than
/// lavapipe runs.
const TALLY_THREADS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shader {
    Chunked(Variant),
    Decide { measured: bool, dynamic_scale: bool },
    Prepare(&'static Declaration),
    Fold,
    Rescale(&'static Declaration),
    Tally { threads: u32 },
    Gather,
    Convert(SignedCode),
    SumSquares,
    Divide,
    Multiply,
}

impl Shader {
    pub fn decide(options: &StepOptions) -> Self {
        let dynamic_scale = options.dynamic_scale().is_some();
        Self::Decide { measured: options.measures(), dynamic_scale }
    }

    pub fn tally(shape: KernelShape) -> Self {
        Self::Tally { threads: shape.threads.max(TALLY_THREADS) }
    }

    pub fn entry_point(&self) -> &'static str {
        match self {
            Self::Chunked(variant) => match variant.pass {
                Pass::Measure => "measure",
                Pass::Sum => "sum",
                Pass::Survey => "survey",
                Pass::Start => "start",
                Pass::Update => "update",
                Pass::Idle => "idle",
                Pass::Swap(_) => "swap",
            },
            Self::Decide { .. } => "decide",
            Self::Prepare(_) => "prepare",
            Self::Fold => "fold",
            Self::Rescale(_) => "rescale",
            Self::Tally { .. } => "tally",
            Self::Gather => "gather",
            Self::Convert(_) => "convert",
            Self::SumSquares => "sum_squares",
            Self::Divide => "divide",
            Self::Multiply => "multiply",
        }
    }

    pub fn source(&self) -> String {
        let start =
            |threads: u32| format!("const THREADS = {threads}u;\n{}", files!("common", "guards"));
        let control = |threads| start(threads) + files!("control", "schedule", "settings");
        let for_rule = |threads, rule: &Declaration| {
            let own = format!("const RULE = {}u;\n", name_hash(rule.name));
            control(threads) + &own + &rule_source(rule, [true; _])
        };
        let chunk_sums = files!("statistics/sums", "reduce", "statistics/chunks");
        match *self {
            Self::Chunked(variant) => chunked(&variant),
            // With nothing to add up, one thread is enough.
            Self::Decide { measured, dynamic_scale } => {
                control(if measured { CONTROL_THREADS } else { 1 })
                    + &switches([("MEASURED", measured), ("DYNAMIC_SCALE", dynamic_scale)])
                    + files!("totals", "reduce", "decide")
            }
            Self::Prepare(rule) => for_rule(CONTROL_THREADS, rule) + files!("noise", "prepare"),
            Self::Fold => start(CONTROL_THREADS) + &pool_places() + files!("control", "pool/fold"),
            Self::Rescale(rule) => for_rule(TALLY_THREADS, rule) + chunk_sums + files!("rescale"),
            Self::Tally { threads } => control(threads) + chunk_sums + files!("tally"),
            Self::Gather => start(CONTROL_THREADS) + files!("control", "gather"),
            Self::Convert(code) => {
                start(CONTROL_THREADS)
                    + &int8(code)
                    + files!("formats/halves", "formats/bf16", "convert")
            }
            Self::SumSquares | Self::Divide => {
                start(CONTROL_THREADS) + files!("reduce", "muon/normalize")
            }
            // The kernel's tiles are laid out for this many.
            Self::Multiply => start(64) + files!("muon/product"),
        }
    }
}

fn chunked(variant: &Variant) -> String {
    let Variant { pass, config, masked, row_len, shape, .. } = *variant;
    let Formats { params, grads, state, master, stochastic } = config.formats;
    let mut source = String::new();
    for (name, value) in
        [("THREADS", shape.threads), ("ROUNDS", shape.rounds), ("ROW_LEN", row_len)]
    {
        let _ = writeln!(source, "const {name} = {value}u;");
    }
    let plan_access = if config.statistics { "read_write" } else { "read" };
    let _ =
        writeln!(source, "@group(0) @binding(1) var<storage, {plan_access}> plan: array<vec4u>;");
    let _ = writeln!(source, "const MAX_WEIGHT = {:e}f;", params.max_weight());
    source += &switches([
        ("MASKED", masked),
        ("COLUMN_RATES", config.column_rates),
        ("MASTER", master),
        ("STOCHASTIC", stochastic),
        ("CLIPS_VALUES", config.clips_values),
        ("AVERAGE", config.average),
        ("ZERO_GRADS", config.zero_grads),
        ("SURVEYS", pass == Pass::Survey),
    ]);
    source += files!("common", "guards", "chunk");
    source += files!("formats/f32", "formats/halves", "formats/bf16", "formats/f16");
    source += if masked { files!("rows/masked") } else { files!("rows/dense") };
    source += &(codec("weights", params) + &codec("grads", grads) + &array_functions(variant));
    let rule = match (pass, config.rule) {
        (Pass::Measure, _) => return source + files!("totals", "reduce", "measure"),
        (Pass::Swap(swap), _) => {
            // The last array is the one that a rule can keep in f32.
            let slot = config.keeps.iter().rposition(|&kept| kept).unwrap_or(0);
            let _ = writeln!(
                source,
                "fn load_iterate(chunk: Chunk, quad: Quad) -> vec4u {{ return load_state_{slot}(chunk, quad); }}"
            );
            source += &switches([
                ("SWAPS_IN", swap != Swap::Back),
                ("EVALUATES", swap == Swap::Evaluation),
            ]);
            return source + files!("weights", "evaluation", "swap");
        }
        (_, None) => return source + files!("control", "noise", "weights", "upkeep", "idle"),
        (_, Some(rule)) => rule,
    };
    source += &(pool_places() + files!("control", "noise", "weights", "upkeep"));
    match rule.pooling.zip(variant.pool_buffer()) {
        Some((pooling, buffer)) => {
            let is_factored = pooling.columns.is_some();
            source +=
                &switches([("FACTORED", is_factored), ("QUADS_IN_ROWS", variant.quads_in_rows)]);
            source += files!("pool/entry");
            if pass == Pass::Sum {
                let buffer = format!("state_buffer_{buffer}");
                return source + &files!("pool/sum").replace("POOL_BUFFER", &buffer);
            }
            source += &files!("pool/estimates").replace("SLOT", &format!("state_{}", pooling.slot));
        }
        None => source += files!("pool/absent"),
    }
    for slot in 0..MAX_ARRAYS {
        let format = match config.state_coding(slot) {
            Some(Coding::Float(format)) => format,
            _ => Format::F32,
        };
        source += &match config.pooled_slot() == Some(slot) {
            true => codec("unpooled", format),
            false => codec(&format!("state_{slot}"), format),
        };
    }
    if state == StateFormat::Int8 {
        source += &switches([("HAS_SECOND", config.state_coding(1) == Some(Coding::Codes))]);
        source += &(int8(rule.signed_code()) + files!("state/blocks"));
    } else {
        source += files!("state/elements");
    }
    source += match config.statistics {
        true => files!("statistics/sums", "reduce", "statistics/kept"),
        false => files!("statistics/dropped"),
    };
    source += &rule_source(rule, config.keeps);
    source += files!("quad");
    source += if rule.iterates { files!("muon/matrix") } else { files!("column_rates") };
    if pass == Pass::Start {
        return source + files!("muon/start");
    }
    let entry_point = format!("fn {}(", Shader::Chunked(*variant).entry_point());
    source + &files!("update").replace("fn update(", &entry_point)
}

/// Where a rule that pools has the numbers that pooling needs.
fn pool_places() -> String {
    format!("const SHARE = {SHARE}u; const PENALTY = {PENALTY}u; const FLOOR = {FLOOR}u;\n")
}

/// The fields of the struct called `name` in `source`, whose lines have one each.
fn fields<'a>(source: &'a str, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let body =
        source.split_once(&format!("struct {name} {{")).and_then(|(_, rest)| rest.split_once('}'));
    let lines = body.into_iter().flat_map(|(body, _)| body.lines().map(str::trim));
    lines.filter(|line| !line.starts_with("//")).filter_map(|line| Some(line.split_once(':')?.0))
}

/// A rule's shader, with what gives its numbers and its state their declared names.
fn rule_source(rule: &Declaration, keeps: [bool; MAX_ARRAYS]) -> String {
    fn list(items: impl Iterator<Item = String>) -> String {
        items.collect::<Vec<_>>().join(", ")
    }
    let padded = |items: &mut dyn Iterator<Item = String>, len, zero: &str| {
        list(items.chain(std::iter::repeat(zero.to_owned())).take(len))
    };
    let (arrays, running) = (rule.arrays().iter(), rule.running().iter());
    let mut source = String::from(files!("tick", "evaluation", "norms")) + rule.shader;
    for (array, kept) in arrays.clone().zip(keeps) {
        let _ = writeln!(source, "const KEEPS_{} = {kept};", array.name.to_ascii_uppercase());
    }
    for scalar in running.clone() {
        let _ = writeln!(source, "var<private> {}: f32;", scalar.name);
    }
    let values = list(arrays.clone().map(|array| format!("{}: vec4f", array.name)));
    let named = list((0..arrays.len()).map(|slot| format!("x.state.slot_{slot}")));
    let unnamed =
        padded(&mut arrays.map(|array| format!("y.{}", array.name)), MAX_ARRAYS, "vec4f()");
    let options = list(
        fields(rule.shader, "Options")
            .zip(0..)
            .map(|(_, at)| format!("options[{}][{}]", at / 4, at % 4)),
    );
    let scalars =
        list(fields(rule.shader, "Scalars").zip(0..).map(|(_, at)| format!("scalars[{at}]")));
    let packed = padded(
        &mut fields(rule.shader, "Scalars").map(|field| format!("y.{field}")),
        MAX_SCALARS,
        "0.0",
    );
    let set: String = running
        .clone()
        .zip(0..)
        .map(|(scalar, at)| format!("{} = (*running)[{at}]; ", scalar.name))
        .collect();
    let got = padded(&mut running.map(|scalar| scalar.name.to_owned()), MAX_RUNNING, "0.0");
    source + &format!(
        "struct Values {{ weight: vec4f, {values} }}
fn named_options(options: array<vec4f, 2>) -> Options {{ return Options({options}); }}
fn prepare_any_rule(options: array<vec4f, 2>, tick: Tick, running: ptr<function, vec2f>) -> vec4f {{
    {set}let y = prepare_rule(named_options(options), tick);
    *running = vec2f({got});
    return vec4f({packed});
}}
fn apply_any_rule(options: array<vec4f, 2>, scalars: vec4f, column: vec4f, grad: vec4f, x: Lanes) -> Lanes {{
    let y = apply_rule(named_options(options), Scalars({scalars}), column, grad, Values(x.weight, {named}));
    return Lanes(y.weight, State({unnamed}));
}}
"
    )
}

pub(super) fn int8(code: SignedCode) -> String {
    format!("const SIGNED_DIGITS = {}u;\n{}", code.digits(), files!("formats/int8"))
}

fn switches<const N: usize>(switches: [(&str, bool); N]) -> String {
    switches.map(|(name, value)| format!("const {name} = {value};\n")).concat()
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
