//! Each struct that the host writes is laid out as its twin in the shaders.

use std::mem::offset_of;

use super::shaders::{parse, variants};
use crate::formats::int8::SignedCode;
use crate::gpu::control::{DeviceStatus, StepRecord, step_offset};
use crate::gpu::convert::Conversion;
use crate::gpu::gather::GatherJob;
use crate::gpu::muon::iterations::{MatrixLayout, Normalization, ProductJob};
use crate::gpu::pool::{Fold, PoolEntry};
use crate::gpu::settings::{GroupEntry, Settings};
use crate::gpu::shader::Shader;
use crate::gpu::table::{DispatchEntry, PieceEntry, TensorEntry};
use crate::model::segments::{ScheduleTable, SegmentRecord};
use crate::rules::table::Rule;
use crate::step::status::Status;

/// The name and offset of each field but the padding, and the size.
type Fields = (Vec<(String, usize)>, usize);

fn in_shader(shader: Shader, name: &str) -> Fields {
    let module = parse(shader);
    let (_, found) = module.types.iter().find(|(_, ty)| ty.name.as_deref() == Some(name)).unwrap();
    let naga::TypeInner::Struct { members, span } = &found.inner else {
        panic!("{name} is no struct")
    };
    let fields =
        members.iter().map(|member| (member.name.clone().unwrap(), member.offset as usize));
    (fields.filter(|(name, _)| name != "padding").collect(), *span as usize)
}

macro_rules! on_host {
    ($type:ty: $($field:ident)*) => {
        (vec![$((stringify!($field).to_owned(), offset_of!($type, $field))),*], size_of::<$type>())
    };
}

fn prepare() -> Shader {
    Shader::Prepare(Rule::all()[0].declaration())
}

#[test]
fn the_control_buffer() {
    let (read, _) = on_host!(Status: loss_scale good_steps applied_steps skipped_steps non_finite
        earlier_non_finite invalid_rows outcome norm_fraction norm_exponent lr_factor lr
        schedule_steps max_grad_norm statistics);
    let (unread, size) = on_host!(DeviceStatus: grad_shift grad_scale grad_limit average_share);
    assert_eq!(in_shader(prepare(), "Status"), ([read, unread].concat(), size));
    assert_eq!(in_shader(prepare(), "Control").0[1], ("steps".into(), step_offset(0) as usize));
    let step = on_host!(StepRecord: count applies noise_key average_key running grad_scale options
        scalars norms);
    assert_eq!(in_shader(prepare(), "Step"), step);
}

#[test]
fn the_settings() {
    let (fields, _) = on_host!(Settings: schedule partials tensors lr max_grad_norm grad_limit
        grad_scale lr_scale average_share growth_factor backoff_factor growth_interval seed
        statistics);
    assert_eq!(in_shader(prepare(), "Settings").0, fields);
    assert_eq!(in_shader(prepare(), "GroupEntry"), on_host!(GroupEntry: lr sign rule options));
}

#[test]
fn the_schedule() {
    let segment = on_host!(SegmentRecord: first_step steps curve start end parameter);
    assert_eq!(in_shader(prepare(), "Segment"), segment);
    let schedule = on_host!(ScheduleTable: warmup_steps segment_count cycle_start cycle_steps
        cycles stretch log_gamma segments);
    assert_eq!(in_shader(prepare(), "Schedule"), schedule);
}

#[test]
fn the_plan() {
    let tensor = on_host!(TensorEntry: group has_grads name_hash lr_scale first_sum sums
        first_survey surveys inverse_root);
    assert_eq!(in_shader(prepare(), "TensorEntry"), tensor);
    let update = Shader::Chunked(variants()[0]);
    let (piece, _) = on_host!(PieceEntry: tensor start len first_chunk first_partial weights grads
        state_0 state_1 state_2 scales master average mask column_rates slots);
    // `find_chunk` copies a piece's words into a chunk in order, and changes these on the way.
    let in_chunk = |(name, offset): (String, _)| match &*name {
        "first_chunk" => ("quad".into(), offset),
        "first_partial" => ("partial".into(), offset),
        "slots" => ("weights_slot".into(), offset),
        _ => (name, offset),
    };
    assert!(
        in_shader(update, "Chunk")
            .0
            .starts_with(&piece.into_iter().map(in_chunk).collect::<Vec<_>>())
    );
    assert_eq!(in_shader(update, "Dispatch"), on_host!(DispatchEntry: table chunks));
}

#[test]
fn the_pools() {
    let sum = variants().into_iter().find_map(|update| update.sum()).unwrap();
    let pool = on_host!(PoolEntry: columns rows row_parts column_parts row_factors column_moments
        row_sums column_sums);
    assert_eq!(in_shader(Shader::Chunked(sum), "Pool"), pool);
    let fold = on_host!(Fold: tensor first_workgroup lines len team source destination divides);
    assert_eq!(in_shader(Shader::Fold, "Fold"), fold);
}

#[test]
fn the_jobs_that_move_tensors() {
    let gather = on_host!(GatherJob: units_per_word units_per_row old_rows fills fill counts
        source_word source_start source_len target_word target_start target_len origins_word);
    assert_eq!(in_shader(Shader::Gather, "Gather"), gather);
    let conversion = on_host!(Conversion: source_words target_words source_bytes target_bytes
        has_second takes_second len);
    assert_eq!(in_shader(Shader::Convert(SignedCode::Fine), "Conversion"), conversion);
}

#[test]
fn the_jobs_of_an_iteration() {
    let normalization = on_host!(Normalization: slices rows columns size row eps factor);
    assert_eq!(in_shader(Shader::Divide, "Normalization"), normalization);
    assert_eq!(in_shader(Shader::Multiply, "Layout"), on_host!(MatrixLayout: size row transposed));
    let product = on_host!(ProductJob: left right result matrices rows columns symmetric
        depth_start depth_end scale left_share diagonal);
    assert_eq!(in_shader(Shader::Multiply, "Product"), product);
}
