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
use crate::optimizer::transfer::values::{check_state, check_values, check_weights};
use crate::optimizer::unmatched::Unmatched;
use crate::step::statistics::Counters;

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
            Array::Grads | Array::Stash => None,
            Array::Weights if !self.loads_weights => None,
            Array::Weights if same_params => Some(Filling::Stored),
            Array::Weights => Some(Filling::FullWeights(params)),
            Array::Master if has_weights && !(stored && same_params) => {
                Some(Filling::FullWeights(Format::F32))
            }
            Array::Master | Array::Average if !stored => Some(Filling::Zeros),
            Array::Master | Array::Average => Some(Filling::Stored),
            // The moments are then converted together.
            _ if self.converts_state() || !self.saved.has_state => None,
            _ => Some(Filling::Stored),
        }
    }

    fn span(&self, piece: &Piece, array: Array) -> Span {
        Span { tensor: self.position, array, elements: piece.cut.elements.clone() }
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
        if !self.saved.has_state {
            return Ok(());
        }
        check_state(description, &span, piece.state().each_ref().map(AsRef::as_ref))
    }
}

impl<B: Backend> Optimizer<B> {
    /// Continues from `checkpoint`, whose tensors are matched by name. Everything is checked
    /// before anything changes. Masks stay as they are. So do gradients, except that with
    /// `zero_grads` the owned ones are cleared, as they were by the last step before the save.
    pub fn load_from(&mut self, checkpoint: &Checkpoint, options: LoadOptions) -> Result<()> {
        block_on(self.load_from_async(checkpoint, options))
    }

    /// [`load_from`](Self::load_from) for a browser.
    pub async fn load_from_async(
        &mut self,
        checkpoint: &Checkpoint<'_>,
        options: LoadOptions,
    ) -> Result<()> {
        self.load_tensors(checkpoint, options, false).await.map(drop)
    }

    /// [`load_from`](Self::load_from) for a checkpoint that may have other tensors than the
    /// optimizer. It loads those that both have, and lists the rest.
    pub fn load_matching(
        &mut self,
        checkpoint: &Checkpoint,
        options: LoadOptions,
    ) -> Result<Unmatched> {
        block_on(self.load_matching_async(checkpoint, options))
    }

    /// [`load_matching`](Self::load_matching) for a browser.
    pub async fn load_matching_async(
        &mut self,
        checkpoint: &Checkpoint<'_>,
        options: LoadOptions,
    ) -> Result<Unmatched> {
        self.load_tensors(checkpoint, options, true).await
    }

    async fn load_tensors(
        &mut self,
        checkpoint: &Checkpoint<'_>,
        options: LoadOptions,
        partly: bool,
    ) -> Result<Unmatched> {
        self.run.check_unswapped("load")?;
        let description = self.description().clone();
        let (by_position, unmatched) = pair_up(&description, checkpoint, options)?;
        let pairs: Vec<_> = by_position.iter().flatten().collect();
        // A half-loaded optimizer is whole again only once every tensor has been loaded.
        if !partly || (self.run.half_loaded && !unmatched.missing.is_empty()) {
            unmatched.check_empty()?;
        }
        if let (Some(tensor), true) = (unmatched.missing.first(), pairs.is_empty()) {
            let problem =
                "is not in the checkpoint, and neither is any other; do the names differ?".into();
            return Err(Error::CheckpointMismatch { tensor: tensor.clone(), problem });
        }
        let (loaded, status) = settings::after_load(&description, checkpoint, &pairs, options)?;
        for pair in pairs.iter().filter(|pair| pair.loads_weights) {
            let access = self.backend.check_access(&self.run, pair.position, Array::Weights, true);
            access.map_err(|error| match error {
                Error::InvalidTensor { problem, .. } if options.weights == Weights::Auto => mismatch(
                    pair.tensor,
                    format_args!("has saved weights that cannot be restored: {problem}; or else set them from `Checkpoint::read_weights`, and load with `Weights::Owned`"),
                ),
                other => other,
            })?;
        }
        let pair_of = |piece: &Piece| by_position[piece.cut.tensor].as_ref();
        checkpoint.verify(|piece| {
            pair_of(piece)
                .map_or(Ok(()), |pair| pair.check_values(piece, &description).map_err(invalid))
        })?;
        // In a browser, the blocking form fails here, while nothing has changed.
        let mut counters =
            self.backend.read_counters(&self.run, 0..description.tensors.len()).await?;
        self.backend.read_status().await?;
        self.backend.void_recorded_steps(&self.run)?;
        let positions = |has_state| {
            let chosen = pairs.iter().filter(move |pair| pair.saved.has_state == has_state);
            let mut positions: Vec<_> = chosen.map(|pair| pair.position).collect();
            positions.sort_unstable();
            positions
        };
        self.backend.provide_state(&mut self.run, positions(true).into_iter())?;

        // The file can still be rewritten or fail to read, and a mix of two runs must not train.
        let write = |piece: &Piece| {
            self.run.half_loaded = true;
            pair_of(piece).map_or(Ok(()), |pair| self.write_piece(pair, piece))
        };
        checkpoint.read_pieces(0..by_position.len(), write).map_err(|error| match error {
            Error::Io { .. } if self.run.half_loaded => Error::HalfLoaded(error.to_string()),
            other => other,
        })?;
        self.forget_state(&positions(false))?;
        for pair @ &&Pair { position, saved, .. } in &pairs {
            let unsaved = |&(array, _): &(Array, _)| pair.filling(array) == Some(Filling::Zeros);
            for (array, _) in description.layout(pair.tensor).codings().filter(unsaved) {
                self.backend.write_start(&mut self.run, position, array)?;
            }
            if loaded.options.zero_grads && !Array::Grads.is_borrowed(pair.tensor.storage) {
                self.backend.write_start(&mut self.run, position, Array::Grads)?;
            }
            counters[position] = Counters { step: saved.step, running: saved.running, norms: None };
            if !options.keep_options {
                settings::take_tensor_settings(
                    &mut self.run.records[position].settings,
                    checkpoint,
                    saved,
                );
            }
        }
        (self.run.description, self.run.half_loaded) = (loaded, false);
        let left = pairs.iter().filter(|pair| !pair.loads_weights);
        self.run.awaits_weights = left.map(|pair| pair.tensor.id()).collect();
        self.run.origin.clone_from(&checkpoint.origin);
        self.backend.changed(Change::Numbers);
        self.backend.changed(Change::Work);
        self.backend.write_counters(&mut self.run, 0, &counters)?;
        self.backend.write_status(&status)?;
        self.backend.tidy(&mut self.run);
        // A read comes back only once the device has taken all of the above.
        self.backend.read_status().await.map(|_| unmatched)
    }

    fn write_piece(&mut self, pair: &Pair, piece: &Piece) -> Result<()> {
        for (array, _) in self.description().layout(pair.tensor).codings() {
            let mut write =
                |bytes: &[u8]| self.backend.write(&mut self.run, &pair.span(piece, array), bytes);
            match pair.filling(array) {
                Some(Filling::Stored) => write(piece.bytes[array])?,
                Some(Filling::FullWeights(format)) => write(&format.encode(&piece.full_weights()))?,
                Some(Filling::Zeros) | None => {}
            }
        }
        if pair.converts_state() {
            let span = pair.span(piece, Array::State(0));
            self.write_state_span(&span, piece.state().each_ref().map(AsRef::as_ref))?;
        }
        Ok(())
    }
}
