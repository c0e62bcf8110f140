//! Declares a kernel's buffers, and gives every array its `load_` and `store_` function.

use std::fmt::Write;

use super::variant::{Pass, Variant, state_buffer};
use crate::formats::format::Format;
use crate::model::layout::{Array, Coding};
use crate::rules::declaration::MAX_ARRAYS;

/// How a buffer is declared and accessed.
#[derive(Clone, Copy)]
struct Form {
    element: &'static str,
    file: &'static str,
}

impl Form {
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

    /// The text that loads, and the text that stores.
    fn halves(self) -> (&'static str, &'static str) {
        self.file.split_at(self.file.find("fn store_").expect("every form can store"))
    }
}

/// The buffers are in the order of [`Variant::bindings`].
pub(super) fn array_functions(variant: &Variant) -> String {
    let Variant { config, aligned, shared, slots, .. } = *variant;
    let writes = variant.pass != Pass::Measure;
    let (mut declarations, mut declared) = (String::new(), Vec::new());
    let mut declare = |name: &str, form: Form| {
        if !declared.iter().any(|known| known == name) {
            let (mode, element) = (if writes { "read_write" } else { "read" }, form.element);
            let binding = usize::from(variant.masked) + declared.len();
            let _ = writeln!(
                declarations,
                "@group(1) @binding({binding}) var<storage, {mode}> {name}: array<{element}>;"
            );
            declared.push(name.to_owned());
        }
    };
    let functions = |form: Form, name: &str, field: &str, buffer: &str| {
        // A buffer that is only read cannot have a function that stores to it.
        let stores = match variant.pass {
            Pass::Measure => "",
            Pass::Survey => Form::ABSENT.halves().1,
            _ => form.halves().1,
        };
        let text = [form.halves().0, stores].concat();
        text.replace("NAME", name).replace("ARRAY", field).replace("BUFFER", buffer)
    };

    let mut source = String::new();
    let state = (0..MAX_ARRAYS).map(|slot| {
        let buffer = format!("state_buffer_{}", state_buffer(config.keeps, slot));
        (format!("state_{slot}"), config.state_coding(slot), buffer)
    });
    let copies = [("master", Array::Master), ("average", Array::Average)].map(|(name, array)| {
        (
            name.to_owned(),
            variant.uses(array).then_some(Coding::Float(Format::F32)),
            "copies_buffer".to_owned(),
        )
    });
    for (slot, (name, coding, buffer)) in state.chain(copies).enumerate() {
        let pools = config.pooled_slot() == Some(slot);
        let form = match coding {
            // Threads store single words of a pool.
            _ if pools && variant.pass == Pass::Sum => Form::floats(Format::F32, false),
            Some(Coding::Float(format)) => Form::floats(format, true),
            Some(_) => Form::BYTES,
            None => Form::ABSENT,
        };
        coding.inspect(|_| declare(&buffer, form));
        source += &functions(form, if pools { "unpooled" } else { &name }, &name, &buffer);
        if pools && variant.pass != Pass::Sum {
            let (words, quad) = match form.element {
                "vec4u" => (4, format!("{buffer}[at / 4u]")),
                _ => (2, format!("vec4({buffer}[at / 2u], {buffer}[at / 2u + 1u])")),
            };
            let _ = writeln!(
                source,
                "fn pool_word(at: u32) -> u32 {{ return {buffer}[at / {words}u][at % {words}u]; }}\n\
                 fn pool_quad(at: u32) -> vec4u {{ return {quad}; }}"
            );
        }
    }
    // A swap's stash takes the place of the gradients.
    for ((name, (array, format)), own_slots) in
        ["weights", "grads"].into_iter().zip(variant.roles()).zip(slots)
    {
        let form = Form::floats(format, aligned);
        (0..own_slots).for_each(|slot| declare(&format!("{name}_buffer_{slot}"), form));
        if !variant.uses(array) {
            source += &functions(Form::ABSENT, name, name, "");
            continue;
        }
        let (holder, count) = if shared { ("weights", slots[0]) } else { (name, own_slots) };
        for slot in 0..count {
            source += &functions(
                form,
                &format!("{name}_{slot}"),
                name,
                &format!("{holder}_buffer_{slot}"),
            );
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
