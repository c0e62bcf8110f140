//! Shaders validate, translate to other backends, and lay out their structs as the host does.

use std::mem::offset_of;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use crate::gpu::backend::{STEP_WORDS, step_offset};
use crate::gpu::shader::Shader;
use crate::gpu::table::{SETTINGS_BYTES, settings_table};
use crate::gpu::variant::{Recipe, Rows, Variant};
use crate::model::segments::{ScheduleTable, SegmentRecord};
use crate::step::status::Status;
use crate::*;

fn parse(shader: Shader) -> naga::Module {
    let source = shader.source();
    naga::front::wgsl::parse_str(&source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)))
}

/// Every rule with every state that it can keep, and every way to access weights and gradients.
/// Those pick the files. The switches, which only set constants, take turns.
fn variants() -> Vec<Variant> {
    let states = [StateFormat::F32, StateFormat::Bf16, StateFormat::Int8];
    let mut rules = Vec::new();
    for (rule, state) in
        Rule::variants().into_iter().flat_map(|rule| states.map(|state| (rule, state)))
    {
        let same = |&(other, format): &(Rule, _)| {
            (other.source(), other.state_names(), format)
                == (rule.source(), rule.state_names(), state)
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
            ..StepOptions::default()
        };
        let len = [1, 2, 3, 48, 768][index % 5];
        let recipe = Recipe::new(&Group { rule, precision }, &options);
        let rows = Rows { len, masked: random.bool(), column_rates: random.bool() };
        let shape = KernelShape { threads: 8 << random.u32(..6), rounds: random.u32(1..=32) };
        let slots = [random.u32(1..4), if shared { 0 } else { random.u32(1..4) }];
        Variant { aligned, shared, slots, ..Variant::update(recipe, rows, shape) }
    };
    (0..rules.len().max(accesses.len())).map(variant).collect()
}

#[test]
fn every_shader_validates_and_translates_to_metal_and_hlsl() {
    let chunked = |update: Variant| {
        let measure = Variant { slots: [0, update.slots[0]], ..update.measure(update.shape) };
        let mut idle = update.idle(true);
        idle.shared &= idle.recipe.average;
        idle.slots = [idle.slots[0] * u32::from(idle.recipe.average), u32::from(!idle.shared)];
        [update, measure, idle].map(Shader::Chunked)
    };
    let decides = [(false, false), (true, false), (true, true)]
        .map(|(measured, dynamic_scale)| Shader::Decide { measured, dynamic_scale });
    let fixed = decides.into_iter().chain([Shader::Prepare, Shader::Gather]);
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

struct Layout {
    members: Vec<(String, usize)>,
    size: usize,
}

impl Layout {
    fn of(module: &naga::Module, name: &str) -> Self {
        let (_, found) =
            module.types.iter().find(|(_, ty)| ty.name.as_deref() == Some(name)).unwrap();
        let naga::TypeInner::Struct { members, span } = &found.inner else {
            panic!("{name} is no struct")
        };
        let member =
            |member: &naga::StructMember| (member.name.clone().unwrap(), member.offset as usize);
        Self { members: members.iter().map(member).collect(), size: *span as usize }
    }

    fn offset(&self, name: &str) -> usize {
        self.members.iter().find(|(member, _)| member == name).unwrap().1
    }
}

macro_rules! offsets {
    ($host:ty: $($field:ident),*) => {
        [$((stringify!($field).to_owned(), offset_of!($host, $field))),*]
    };
}

#[test]
fn the_schedule_is_laid_out_as_on_the_host() {
    let module = parse(Shader::Prepare);
    let [segment, schedule] = ["Segment", "Schedule"].map(|name| Layout::of(&module, name));
    let host = offsets!(SegmentRecord: first_step, steps, curve, start, end, parameter, padding);
    assert_eq!((segment.size, segment.members), (size_of::<SegmentRecord>(), host.into()));
    let host = offsets!(ScheduleTable:
        warmup_steps, segment_count, cycle_start, cycle_steps, cycles, stretch, log_gamma, padding,
        segments
    );
    assert_eq!((schedule.size, schedule.members), (size_of::<ScheduleTable>(), host.into()));
}

#[test]
fn the_control_buffer_is_laid_out_as_on_the_host() {
    let host = offsets!(Status:
        loss_scale,
        good_steps,
        applied_steps,
        skipped_steps,
        non_finite,
        earlier_non_finite,
        invalid_rows,
        outcome,
        norm_fraction,
        norm_exponent,
        lr_factor,
        lr,
        schedule_steps
    );
    assert_eq!(4 * host.len(), size_of::<Status>());
    // Parsing also shows that each rule's `Options` has as many fields as the host gives.
    let updates = Rule::all().into_iter().map(|rule| {
        let recipe = Recipe::new(&Group::new(rule), &StepOptions::default());
        Shader::Chunked(Variant { recipe, ..variants()[0] })
    });
    let prepare = parse(Shader::Prepare);
    for module in updates.map(parse) {
        assert_eq!(Layout::of(&module, "Status").members[..host.len()], host);
        assert_eq!(Layout::of(&module, "Control").offset("steps") as u64, step_offset(0));
        let step = Layout::of(&module, "Step");
        assert_eq!((step.size, step.offset("count")), (4 * STEP_WORDS, 0));
        assert_eq!(step.members, Layout::of(&prepare, "Step").members);
    }
}

#[test]
fn the_settings_are_laid_out_as_on_the_host() {
    let mut description = Description::new(Sgd { lr: 6.0, ..Sgd::default() });
    description.add_tensor(Tensor::new("w", [1]));
    description.add_group(Adam { lr: 10.0, maximize: true, betas: (0.5, 0.5), ..Adam::default() });
    let dynamic = DynamicScale {
        growth_factor: 7.0,
        backoff_factor: 0.125,
        growth_interval: 11,
        ..Default::default()
    };
    description.options = StepOptions {
        max_grad_norm: Some(2.0),
        max_grad_value: Some(3.0),
        grad_scale: 4.0,
        lr_scale: 5.0,
        ema_decay: Some(0.25),
        loss_scale: Some(LossScale::Dynamic(dynamic)),
        seed: 12,
        schedule: Schedule {
            warmup_steps: 13,
            decay: Decay::Cosine { steps: 14, end_factor: 0.375 },
        },
        ..StepOptions::default()
    };
    let (words, module) = (settings_table(&description, 15), parse(Shader::Prepare));
    let [settings, schedule, group] =
        ["Settings", "Schedule", "Group"].map(|name| Layout::of(&module, name));
    let (in_schedule, in_group) =
        (settings.offset("schedule"), SETTINGS_BYTES as usize + group.size);
    assert_eq!(4 * words.len(), in_group + group.size);
    for (offset, expected) in [
        (settings.offset("partials"), 15),
        (settings.offset("tensors"), 1),
        (settings.offset("lr"), 6_f32.to_bits()),
        (settings.offset("max_grad_norm"), 2_f32.to_bits()),
        (settings.offset("grad_limit"), 3_f32.to_bits()),
        (settings.offset("grad_scale"), 4_f32.to_bits()),
        (settings.offset("lr_scale"), 5_f32.to_bits()),
        (settings.offset("average_share"), 0.75_f32.to_bits()),
        (settings.offset("growth_factor"), 7_f32.to_bits()),
        (settings.offset("backoff_factor"), 0.125_f32.to_bits()),
        (settings.offset("growth_interval"), 11),
        (settings.offset("seed"), 12),
        (in_schedule + schedule.offset("warmup_steps"), 13),
        (in_schedule + schedule.offset("cycle_steps"), 14),
        (in_group + group.offset("lr"), 10_f32.to_bits()),
        (in_group + group.offset("sign"), (-1_f32).to_bits()),
        (in_group + group.offset("log_betas"), (-std::f32::consts::LN_2).to_bits()),
        (in_group + group.offset("options"), 0.5_f32.to_bits()),
    ] {
        assert_eq!(words[offset / 4], expected, "at byte {offset}");
    }
}
