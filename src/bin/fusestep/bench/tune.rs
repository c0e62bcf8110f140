//! `--tune`: finds a kernel shape that is faster than the default by more than noise.
//!
//! The fastest of a dozen equal shapes always looks faster than the default. So the first times
//! only pick challengers, and a challenger must then win every one of several rematches. Each is
//! in new memory, since where memory happens to lie can be worth a few percent.

use anyhow::Result;
use fusestep::{Gpu, KernelShape};

use super::case::shape_name;
use super::measure::time_again;
use super::record::Record;

const CHALLENGERS: usize = 3;
const REMATCHES: usize = 5;
/// A challenger wins if the default takes at least this many times as long.
const MARGIN: f64 = 1.02;

/// The shapes to time, the default first.
pub fn shapes(gpu: &Gpu) -> Vec<KernelShape> {
    let (threads, rounds): (_, &[u32]) = match gpu.is_software() {
        true => ([8, 32, 128], &[4, 16, 32]),
        false => ([64, 128, 256], &[1, 2, 4, 8]),
    };
    let grid = threads
        .into_iter()
        .flat_map(|threads| rounds.iter().map(move |&rounds| KernelShape { threads, rounds }));
    std::iter::once(gpu.shape()).chain(grid.filter(|&shape| shape != gpu.shape())).collect()
}

/// Holds the rematches after every case has been timed in every shape, and names the winner.
pub fn advise(gpu: &Gpu, records: &[Record], seconds: f64) -> Result<String> {
    let with = |shape| records.iter().filter(move |record| record.case.shape == Some(shape));
    let first_time = |shape| (shape, geometric_mean(with(shape).map(|record| record.median_ms)));
    let first_times = shapes(gpu).into_iter().map(first_time).collect();
    let winner = winner(first_times, |shape| {
        let times = with(shape).map(|record| time_again(gpu, &record.case, seconds / 2.0));
        Ok(geometric_mean(times.collect::<Result<Vec<_>>>()?))
    })?;
    let (shape, reason) = match winner {
        Some((shape, gain)) => {
            let (percent, default) = (100.0 * (gain - 1.0), shape_name(gpu.shape()));
            (shape, format!("It was at least {percent:.0}% faster than the default, {default},"))
        }
        None => {
            let percent = 100.0 * (MARGIN - 1.0);
            (gpu.shape(), format!("That is the default: no other shape was {percent:.0}% faster"))
        }
    };
    Ok(format!(
        "Fastest: --shape {}, or `gpu.with_shape({shape:?})` in the library.\n{reason} in each of {REMATCHES} rematches.",
        shape_name(shape)
    ))
}

/// With this mean, every workload counts equally.
fn geometric_mean(times: impl IntoIterator<Item = f64>) -> f64 {
    let logs: Vec<_> = times.into_iter().map(f64::ln).collect();
    (logs.iter().sum::<f64>() / logs.len() as f64).exp()
}

/// The shape that beats the default, which is the first, and its smallest gain in a rematch.
fn winner<Shape: Copy>(
    mut first_times: Vec<(Shape, f64)>,
    mut time: impl FnMut(Shape) -> Result<f64>,
) -> Result<Option<(Shape, f64)>> {
    let (default, _) = first_times.remove(0);
    first_times.sort_by(|a, b| a.1.total_cmp(&b.1));
    for (challenger, _) in first_times.into_iter().take(CHALLENGERS) {
        let mut least_gain = f64::INFINITY;
        for rematch in 0..REMATCHES {
            // They take turns to go first, so that a steady drift cannot win for either.
            let gain = match rematch % 2 {
                0 => time(default)? / time(challenger)?,
                _ => time(challenger)?.recip() * time(default)?,
            };
            least_gain = least_gain.min(gain);
            if gain < MARGIN {
                break;
            }
        }
        if least_gain >= MARGIN {
            return Ok(Some((challenger, least_gain)));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 1000 tunings each of 12 shapes is advised, if shape 5 takes `time_of_fifth`
    /// and the others 1. Times stray by up to 3%, and each is `drift` times as long as the last.
    fn advised(time_of_fifth: f64, drift: f64) -> [u32; 12] {
        let (mut random, mut counts) = (fastrand::Rng::with_seed(1), [0; 12]);
        for _ in 0..1000 {
            let mut pace = 1.0;
            let mut time = |shape: usize| {
                pace *= drift;
                pace * (0.97 + 0.06 * random.f64()) * if shape == 5 { time_of_fifth } else { 1.0 }
            };
            let first_times = (0..12).map(|shape| (shape, time(shape))).collect();
            let winner = winner(first_times, |shape| Ok(time(shape))).unwrap();
            counts[winner.map_or(0, |(shape, _)| shape)] += 1;
        }
        counts
    }

    #[test]
    fn noise_and_drift_do_not_unseat_the_default() {
        for drift in [1.0, 0.95, 1.05] {
            assert!(advised(1.0, drift)[0] >= 990, "{:?}", advised(1.0, drift));
        }
    }

    #[test]
    fn a_real_gain_is_found() {
        assert_eq!(advised(0.9, 1.0)[5], 1000);
    }
}
