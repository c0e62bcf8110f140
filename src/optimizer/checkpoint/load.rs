//! Checks everything that a load would write, and only then writes it.

use super::container::invalid;
use super::pairs::{LoadOptions, Pair, mismatch, pair_up};
use super::pieces::Piece;
use super::saved::{Checkpoint, Weights};
use super::settings;
use crate::error::{Error, Result};
use crate::formats::format::Format;
use crate::model::description::Description;
use crate::model::layout::{Array, Span};
use crate::optimizer::blocking::block_on;
use crate::optimizer::engine::{Backend, Change};
use crate::optimizer::handle::Optimizer;
use crate::optimizer::transfer::write::{check_state, check_values, check_weights};

/// Where the contents of one of the optimizer's arrays come from.
#[derive(Clone, Copy, PartialEq)]
enum Filling {
    Stored,
    FullWeights(Format),
    /// For an average and a master weight, zero bits mean that there is none.
    Zeros,
}

impl Pair<'_> {
    fn filling(&self, array: Array) -> Option<Filling> {
        let params = self.group.precision.params;
        let same_params = self.saved_group.precision.params == params;
        let (stored, has_weights) = (self.saved.has(array), self.saved.has_weights());
        match array {
            Array::Grads => None,
            Array::Weights if !self.loads_weights => None,
            Array::Weights if same_params => Some(Filling::Stored),
            Array::Weights => Some(Filling::FullWeights(params)),
            Array::Master if has_weights && !(stored && same_params) => {
                Some(Filling::FullWeights(Format::F32))
            }
            Array::Master | Array::Average if !stored => Some(Filling::Zeros),
            Array::Master | Array::Average => Some(Filling::Stored),
            // The moments are then converted together.
            _ if self.converts_state() => None,
            _ => Some(Filling::Stored),
        }
    }

    fn span(&self, piece: &Piece, array: Array) -> Span {
        Span { tensor: self.id, array, elements: piece.extent.elements.clone() }
    }

    /// The checksum vouches for the bytes, not for their writer, and a conversion may overflow.
    fn check_values(&self, piece: &Piece, description: &Description) -> Result<()> {
        let (span, layout) = (self.span(piece, Array::Weights), description.layout(self.tensor));
        let check_finite = |array: Array, values: &[f32]| {
            check_values(self.tensor, &span, array.label(), values, f32::MIN, f32::MAX)
        };
        match self.filling(Array::Weights) {
            Some(Filling::FullWeights(_)) => {
                check_weights(description, &span, &piece.full_weights())?;
            }
            Some(_) => check_finite(Array::Weights, &piece.floats(Array::Weights))?,
            None => {}
        }
        // Where the caller replaces the saved weights, their master copy no longer counts.
        let master_counts = self.loads_weights || !self.saved.has_weights();
        for (array, counts) in [(Array::Master, master_counts), (Array::Average, true)] {
            if counts && self.saved.has(array) && layout[array].is_some() {
                check_finite(array, &piece.floats(array))?;
            }
        }
        check_state(description, &span, piece.state().each_ref().map(AsRef::as_ref))
    }
}

impl<B: Backend> Optimizer<B> {
    /// Continues from `checkpoint`, whose tensors are matched by name. Everything is checked
    /// before anything changes. Gradients and masks stay as they are.
    pub fn load_from(&mut self, checkpoint: &Checkpoint, options: LoadOptions) -> Result<()> {
        block_on(self.load_from_async(checkpoint, options))
    }

    /// [`load_from`](Self::load_from) for a browser.
    pub async fn load_from_async(
        &mut self,
        checkpoint: &Checkpoint<'_>,
        options: LoadOptions,
    ) -> Result<()> {
        let description = self.description().clone();
        let pairs = pair_up(&description, checkpoint, options)?;
        let (setup, status) = settings::after_load(&self.setup, checkpoint, &pairs, options)?;
        for pair in pairs.iter().filter(|pair| pair.loads_weights) {
            let access = self.backend.check_access(&description, pair.id, Array::Weights, true);
            access.map_err(|error| match error {
                Error::InvalidTensor { problem, .. } if options.weights == Weights::Auto => mismatch(
                    pair.tensor,
                    format_args!("has saved weights that cannot be restored: {problem}; or else set them from `Checkpoint::read_weights`, and load with `Weights::Owned`"),
                ),
                other => other,
            })?;
        }
        checkpoint.verify(|piece| {
            pairs[piece.extent.tensor].check_values(piece, &description).map_err(invalid)
        })?;
        // In a browser, the blocking form fails here, while nothing has changed.
        self.backend.read_status().await?;

        // The file can still be rewritten or fail to read, and a mix of two runs must not train.
        let write = |piece: &Piece| {
            self.setup.half_loaded = true;
            self.write_piece(&pairs[piece.extent.tensor], piece)
        };
        checkpoint.read_pieces(0..pairs.len(), write).map_err(|error| match error {
            Error::Io { .. } if self.setup.half_loaded => Error::HalfLoaded(error.to_string()),
            other => other,
        })?;
        let mut counts = vec![0; pairs.len()];
        for pair in &pairs {
            self.clear_unsaved(pair)?;
            counts[pair.id.0] = pair.saved.step;
        }
        self.setup = setup;
        self.backend.changed(Change::Numbers);
        self.backend.changed(Change::Work);
        self.backend.write_counts(0, &counts)?;
        self.backend.write_status(&status)?;
        // A read comes back only once the device has taken all of the above.
        self.backend.read_status().await.map(drop)
    }

    fn write_piece(&mut self, pair: &Pair, piece: &Piece) -> Result<()> {
        let description = &self.setup.description;
        let layout = description.layout(pair.tensor);
        for array in Array::ALL.into_iter().filter(|&array| layout[array].is_some()) {
            let mut write =
                |bytes: &[u8]| self.backend.write(description, &pair.span(piece, array), bytes);
            match pair.filling(array) {
                Some(Filling::Stored) => write(piece.bytes[array])?,
                Some(Filling::FullWeights(format)) => write(&format.encode(&piece.full_weights()))?,
                Some(Filling::Zeros) | None => {}
            }
        }
        if pair.converts_state() {
            let span = pair.span(piece, Array::First);
            self.write_state_span(&span, piece.state().each_ref().map(AsRef::as_ref))?;
        }
        Ok(())
    }

    fn clear_unsaved(&mut self, pair: &Pair) -> Result<()> {
        let description = &self.setup.description;
        let layout = description.layout(pair.tensor);
        for array in Array::ALL {
            if layout[array].is_some() && pair.filling(array) == Some(Filling::Zeros) {
                for span in description.whole(pair.id, array).pieces() {
                    self.backend.write(
                        description,
                        &span,
                        &vec![0; span.len() * size_of::<f32>()],
                    )?;
                }
            }
        }
        Ok(())
    }
}
