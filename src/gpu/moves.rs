//! Moves tensors to new memory on the device: to resize them, to change their formats, and to give
//! memory back.
//!
//! A move allocates and submits first, and changes the optimizer only once that has worked. It then
//! destroys what was left, so that a step recorded earlier, or a range handed out earlier, fails
//! instead of reaching memory that is no longer used.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::backend::OnGpu;
use super::control::{carry_over, control_buffer, step_offset};
use super::convert::convert_state;
use super::faults;
use super::gather::gather_rows;
use super::range::BufferRange;
use super::store::{Bank, GpuHome, Segment, requests};
use crate::error::Result;
use crate::model::description::Description;
use crate::model::layout::{Array, Lot};
use crate::optimizer::run::{Record, Run};
use crate::step::config::Config;

/// A segment's lot, its tensor's position with its own place in that lot, and where it now lies.
type MovedSegment = (Lot, (usize, usize), Segment);

/// Work that has been submitted, and the places that it has filled.
pub(super) struct Move {
    /// Whole lots, each with its tensor's position.
    lots: Vec<(Lot, usize, Vec<Segment>)>,
    /// Single segments that have left their bank, each with its tensor's position and its own.
    segments: Vec<MovedSegment>,
    control: wgpu::Buffer,
}

/// Copies the elements of `array` that both segments hold.
fn copy(encoder: &mut wgpu::CommandEncoder, array: Array, source: &Segment, target: &Segment) {
    if let Some((from, to)) =
        source.range(array, &target.elements).zip(target.range(array, &source.elements))
    {
        encoder.copy_buffer_to_buffer(
            &from.buffer,
            from.offset,
            &to.buffer,
            to.offset,
            from.end() - from.offset,
        );
    }
}

impl OnGpu {
    /// Zeroed segments for one lot of these tensors, with their positions.
    pub(super) fn new_segments(
        &mut self,
        description: &Description,
        lot: Lot,
        positions: &[usize],
        grows: bool,
    ) -> Result<Vec<(usize, Vec<Segment>)>> {
        // Tensors that need the same kernel lie together.
        let (mut ranks, mut order) = (FxHashMap::default(), positions.to_vec());
        order.sort_by_cached_key(|&position| {
            let (group, next) = (description.group_of(&description.tensors[position]), ranks.len());
            *ranks.entry(Config::new(group, &description.options)).or_insert(next)
        });
        let (mut wanted, mut counts) = (Vec::new(), Vec::new());
        for &position in &order {
            let before = wanted.len();
            wanted.extend(requests(&self.gpu, description, position, lot)?);
            counts.push(wanted.len() - before);
        }
        let label = |bytes| description.allocation_label(positions, bytes);
        let mut segments = self.store.place(&self.gpu, lot, wanted, grows, label)?.into_iter();
        Ok(order
            .into_iter()
            .zip(counts.into_iter().map(|count| segments.by_ref().take(count).collect()))
            .collect())
    }

    /// Copies the segments that `leaves` picks, by their tensor's position and their bank, to new banks.
    fn evacuate(
        &mut self,
        run: &Run<GpuHome>,
        lot: Lot,
        leaves: impl Fn(usize, *const Bank) -> bool,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<Vec<MovedSegment>> {
        let mut sources = Vec::new();
        for (position, _, record) in run.tensors() {
            let segments = record.home.lots[lot as usize].iter().enumerate();
            let leaving =
                segments.filter(|(_, segment)| leaves(position, Arc::as_ptr(&segment.bank)));
            sources.extend(leaving.map(|(index, segment)| ((position, index), segment)));
        }
        let wanted = sources.iter().map(|(_, segment)| segment.request()).collect();
        let label = |bytes| format!("{bytes} bytes to move tensors to");
        let targets = self.store.place(&self.gpu, lot, wanted, false, label)?;
        let fill = |((place, source), target): ((_, &Segment), Segment)| {
            source.layout.codings().for_each(|(array, _)| copy(encoder, array, source, &target));
            (lot, place, target)
        };
        Ok(sources.into_iter().zip(targets).map(fill).collect())
    }

    /// Submits what `record` records, and then a copy of the control buffer for `tensors` tensors.
    fn submit_move<T>(
        &mut self,
        tensors: usize,
        kept: impl Iterator<Item = Range<usize>>,
        record: impl FnOnce(&mut Self, &mut wgpu::CommandEncoder) -> Result<T>,
    ) -> Result<(T, wgpu::Buffer)> {
        let gpu = self.gpu.clone();
        faults::guarded_now(&gpu.device, "a move of tensors", || {
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let (result, control) = (record(self, &mut encoder)?, control_buffer(&gpu, tensors)?);
            carry_over(&mut encoder, &self.shared.control, &control, kept);
            gpu.queue.submit([encoder.finish()]);
            Ok((result, control))
        })
    }

    fn replace_control(&mut self, control: wgpu::Buffer) {
        std::mem::replace(&mut self.shared.control, control).destroy();
        self.forget_program();
    }

    /// For an optimizer that now has `tensors`, of which the last `added` are new.
    pub(super) fn make_room_for_records(&mut self, tensors: usize, added: usize) -> Result<()> {
        if step_offset(tensors) > self.shared.control.size() {
            // With some to spare, tensors that come one by one seldom need a new buffer.
            let roomy = tensors + tensors / 16 + 64;
            let room = if step_offset(roomy) <= self.gpu.binding_limit() { roomy } else { tensors };
            let ((), control) =
                self.submit_move(room, std::iter::once(0..tensors - added), |_, _| Ok(()))?;
            self.replace_control(control);
        }
        Ok(())
    }

    /// `positions` ascend.
    pub(super) fn remove_records(&mut self, tensors: usize, positions: &[usize]) -> Result<()> {
        let starts = [0].into_iter().chain(positions.iter().map(|position| position + 1));
        let kept =
            starts.zip(positions.iter().copied().chain([tensors])).map(|(start, end)| start..end);
        let ((), control) = self.submit_move(tensors - positions.len(), kept, |_, _| Ok(()))?;
        self.replace_control(control);
        Ok(())
    }

    /// Fills new lots in the layouts of `new`. With `origins`, rows go where those say.
    pub(super) fn start_move(
        &mut self,
        run: &Run<GpuHome>,
        new: &Description,
        lots: &[(Lot, Vec<usize>)],
        origins: Option<&BufferRange>,
    ) -> Result<Move> {
        let record = |this: &mut Self, encoder: &mut wgpu::CommandEncoder| {
            let (mut moved, mut segments) = (Vec::new(), Vec::new());
            for (lot, positions) in lots {
                let placed = this.new_segments(new, *lot, positions, false)?;
                moved.extend(
                    placed.into_iter().map(|(position, segments)| (*lot, position, segments)),
                );
                // Callers bind these lots, so the old banks must go, whoever else is in them.
                let old =
                    positions.iter().flat_map(|&at| &run.records[at].home.lots[*lot as usize]);
                let banks: FxHashSet<_> = old.map(|segment| Arc::as_ptr(&segment.bank)).collect();
                let is_left = |at, bank| {
                    *lot != Lot::State
                        && banks.contains(&bank)
                        && positions.binary_search(&at).is_err()
                };
                segments.extend(this.evacuate(run, *lot, is_left, encoder)?);
            }
            let lots = moved.iter().map(|(lot, position, targets)| {
                (*position, &run.records[*position].home.lots[*lot as usize][..], &targets[..])
            });
            match origins {
                Some(origins) => {
                    gather_rows(&this.gpu, &this.shared, &run.description, origins, lots, encoder)?
                }
                None => {
                    for (position, sources, targets) in lots {
                        let rule = new.group_of(&new.tensors[position]).rule.declaration();
                        for (source, target) in sources
                            .iter()
                            .flat_map(|source| targets.iter().map(move |target| (source, target)))
                        {
                            let is_same = |&(array, coding): &(Array, _)| {
                                source.layout[array] == Some(coding)
                            };
                            target
                                .layout
                                .codings()
                                .filter(is_same)
                                .for_each(|(array, _)| copy(encoder, array, source, target));
                            convert_state(
                                &this.gpu,
                                &this.shared,
                                rule.signed_code(),
                                source,
                                target,
                                encoder,
                            )?;
                        }
                    }
                }
            }
            Ok((moved, segments))
        };
        let tensors = run.records.len();
        let ((lots, segments), control) =
            self.submit_move(tensors, std::iter::once(0..tensors), record)?;
        Ok(Move { lots, segments, control })
    }

    /// Takes the new places, or frees them after a failure.
    pub(super) fn finish_move(
        &mut self,
        run: &mut Run<GpuHome>,
        moved: Result<Move>,
    ) -> Result<()> {
        let outcome = moved.map(|Move { lots, segments, control }| {
            for (lot, position, segments) in lots {
                run.records[position].home.lots[lot as usize] = segments;
            }
            for (lot, (position, index), segment) in segments {
                run.records[position].home.lots[lot as usize][index] = segment;
            }
            self.replace_control(control);
        });
        self.store.sweep();
        outcome
    }

    pub(super) fn compact(&mut self, run: &mut Run<GpuHome>) {
        self.store.sweep();
        for lot in Lot::ALL {
            let segments = run.records.iter().flat_map(|record| &record.home.lots[lot as usize]);
            let (banks, tensors) = (self.store.wasteful(lot, segments), run.records.len());
            if !banks.is_empty() {
                let record = |this: &mut Self, encoder: &mut _| {
                    this.evacuate(run, lot, |_, bank| banks.contains(&bank), encoder)
                };
                let moved = self.submit_move(tensors, std::iter::once(0..tensors), record);
                // Without room for the move, the tensors stay where they are, which is still right.
                let _ = self.finish_move(
                    run,
                    moved.map(|(segments, control)| Move { lots: Vec::new(), segments, control }),
                );
            }
        }
    }

    pub(super) async fn resize_on_device(
        &mut self,
        run: &mut Run<GpuHome>,
        new: &Description,
        positions: &[usize],
        origins: &BufferRange,
    ) -> Result<()> {
        let (device, lots) = (self.gpu.device.clone(), run.lots(positions));
        let moved = faults::guarded(&device, "a resize", || {
            self.start_move(run, new, &lots, Some(origins))
        })
        .await;
        self.finish_move(run, moved)?;
        for &position in positions {
            let Record { home, awaits_mask, .. } = &mut run.records[position];
            *awaits_mask |= home.mask.take().is_some();
            home.awaits_grads |= home.lent[Array::Grads.index()].is_some();
            home.lent = Default::default();
        }
        Ok(())
    }
}
