//! Shaders validate, and translate to other backends.

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::formats::int8::SignedCode;
use crate::gpu::shader::Shader;
use crate::gpu::variant::Variant;
use crate::optimizer::run::Swap;
use crate::step::config::Config;
use crate::*;

pub fn parse(shader: Shader) -> naga::Module {
    let source = shader.source();
    naga::front::wgsl::parse_str(&source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)))
}

/// Every rule with every state that it can keep, and every way to access weights and gradients.
/// Those pick the files. The switches, which only set constants, take turns.
pub fn variants() -> Vec<Variant> {
    let states = [StateFormat::F32, StateFormat::Bf16, StateFormat::Int8];
    let mut rules = Vec::new();
    for (rule, state) in
        Rule::variants().into_iter().flat_map(|rule| states.map(|state| (rule, state)))
    {
        let same = |&(other, format): &(Rule, _)| {
            (other.declaration(), other.state_names(), other.pooling(), format)
                == (rule.declaration(), rule.state_names(), rule.pooling(), state)
        };
        if rule.supports(state) && !rules.iter().any(same) {
            rules.push((rule, state));
        }
    }
    let formats = [Format::F32, Format::Bf16, Format::F16];
    let mut accesses = Vec::new();
    for (params, grads) in
        formats.into_iter().flat_map(|params| formats.map(|grads| (params, grads)))
    {
        accesses
            .extend([(true, false), (false, false), (false, true)].map(|how| (params, grads, how)));
        // One binding has one type of vector.
        accesses.extend((params.size() == grads.size()).then_some((params, grads, (true, true))));
    }
    let mut random = fastrand::Rng::with_seed(1);
    let variant = |index: usize| {
        let (rule, state) = rules[index % rules.len()];
        let (params, grads, (aligned, shared)) = accesses[index % accesses.len()];
        let rounding = if random.bool() { Rounding::Nearest } else { Rounding::Stochastic };
        let precision = Precision { params, grads, state, master_weights: random.bool(), rounding };
        let ema_decay = random.bool().then_some(0.9);
        let max_grad_value = random.bool().then_some(1.0);
        let options = StepOptions {
            ema_decay,
            max_grad_value,
            zero_grads: random.bool(),
            statistics: random.bool(),
            ..StepOptions::default()
        };
        let len = [1, 2, 3, 48, 768][index % 5];
        let config = Config {
            column_rates: random.bool(),
            ..Config::new(&Group { rule, precision }, &options)
        };
        let shape = KernelShape { threads: 8 << random.u32(..6), rounds: random.u32(1..=32) };
        let slots = [random.u32(1..4), if shared { 0 } else { random.u32(1..4) }];
        let update = Variant::update(config, random.bool(), len, shape);
        Variant { aligned, shared, slots, quads_in_rows: random.bool(), ..update }
    };
    (0..rules.len().max(accesses.len())).map(variant).collect()
}

#[test]
fn every_shader_validates_and_translates_to_metal_and_hlsl() {
    let chunked = |update: Variant| {
        let measure = Variant { slots: [0, update.slots[0]], ..update.measure(update.shape) };
        let Variant { config, shape, aligned, .. } = update;
        let shared = update.shared && config.average;
        let slots = [update.slots[0] * u32::from(config.average), u32::from(!shared)];
        let idle = Variant { aligned, shared, slots, ..Variant::idle(config, true, shape) };
        let direction = match config.rule {
            Some(rule) if rule.name == "schedule_free_adamw" => Swap::Evaluation,
            _ if config.average => Swap::Average,
            _ => Swap::Back,
        };
        let swap = Variant { aligned, slots: [1; 2], ..Variant::swap(direction, config, shape) };
        let start = config.iterates().then(|| update.start());
        let reductions = update.sum().into_iter().chain(update.survey());
        [update, measure, idle, swap]
            .into_iter()
            .chain(reductions)
            .chain(start)
            .map(Shader::Chunked)
    };
    let decides = [(false, false), (true, false), (true, true)]
        .map(|(measured, dynamic_scale)| Shader::Decide { measured, dynamic_scale });
    let fixed = decides
        .into_iter()
        .chain([Shader::Gather, Shader::Fold, Shader::Tally { threads: 64 }])
        .chain(
            Rule::all()
                .into_iter()
                .filter(Rule::surveys)
                .map(|rule| Shader::Rescale(rule.declaration())),
        )
        .chain([Shader::SumSquares, Shader::Divide, Shader::Multiply])
        .chain([SignedCode::Fine, SignedCode::Wide].map(Shader::Convert))
        .chain(Rule::all().into_iter().map(|rule| Shader::Prepare(rule.declaration())));
    for shader in variants().into_iter().flat_map(chunked).chain(fixed) {
        // On OpenGL these are dropped without a word, which moves every later field.
        assert!(!["@size", "@align"].iter().any(|attribute| shader.source().contains(attribute)));
        let module = parse(shader);
        let info = Validator::new(ValidationFlags::all(), Capabilities::empty())
            .validate(&module)
            .unwrap();

        let options = msl::Options { lang_version: (2, 0), ..Default::default() };
        let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        let (mut text, options, pipeline) = (String::new(), Default::default(), Default::default());
        let hlsl =
            hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None).unwrap();
        let named = |name: &String| name.starts_with(shader.entry_point());
        assert!(metal.entry_point_names.iter().flatten().any(named), "{shader:?}");
        assert!(hlsl.entry_point_names.iter().flatten().any(named), "{shader:?}");
    }
}
