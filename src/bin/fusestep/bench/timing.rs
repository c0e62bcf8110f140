//! Taking samples fairly on a machine whose speed drifts.

use std::time::{Duration, Instant};

use anyhow::Result;

/// How long one contestant runs before the next has its turn.
const TURN: Duration = Duration::from_millis(10);
/// The median of fewer turns would be at the mercy of one hiccup.
const MIN_ROUNDS: usize = 3;
/// A trial gives up on [`MIN_ROUNDS`] samples after this long, since no hiccup explains that.
const LONG_TRIAL: Duration = Duration::from_millis(100);
/// How long the work of one submit should last. Submitting and waiting cost about a tenth of a
/// millisecond, which is as long as a whole step on a fast GPU.
const SUBMIT_MS: f64 = 5.0;

/// Times in milliseconds, in ascending order. Never empty.
pub struct Samples(Vec<f64>);

impl Samples {
    /// `None` if there are no times.
    pub fn new(times: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort_by(f64::total_cmp);
        (!times.is_empty()).then_some(Self(times))
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let at = share * (self.0.len() - 1) as f64;
        let (low, high) = (self.0[at as usize], self.0[at.ceil() as usize]);
        low + (high - low) * at.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// The milliseconds that `work` takes by the wall clock.
pub fn wall_ms(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    // A clock may not tick at all during the shortest kernels.
    Ok(start.elapsed().max(Duration::from_nanos(1)).as_secs_f64() * 1e3)
}

/// Samples for one turn. In a turn of several, the first only refills the caches.
fn turn(mut time: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    let (start, mut samples) = (Instant::now(), vec![time()?]);
    while start.elapsed() < TURN {
        samples.push(time()?);
    }
    Ok(samples.split_off(usize::from(samples.len() > 1)))
}

/// The shortest of a few times.
fn best_of_few(mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let (start, mut best, mut samples) = (Instant::now(), time()?, 1);
    while start.elapsed() < if samples < MIN_ROUNDS { LONG_TRIAL } else { TURN } {
        (best, samples) = (best.min(time()?), samples + 1);
    }
    Ok(best)
}

/// How often to repeat some work in one submit, and a first estimate of its time.
#[derive(Clone, Copy)]
pub struct Trial {
    pub repeats: u32,
    pub ms_each: f64,
}

/// Finds the repeats that last about [`SUBMIT_MS`]. `ms_each` submits that many, and returns the
/// time of one. With few repeats that is mostly the submit's own cost, so it takes several tries.
pub fn trial(max_repeats: u32, mut ms_each: impl FnMut(u32) -> Result<f64>) -> Result<Trial> {
    let mut repeats = 1;
    loop {
        let ms_each = best_of_few(|| ms_each(repeats))?;
        let wanted = ((SUBMIT_MS / ms_each).round() as u32).min(max_repeats);
        if wanted <= repeats + repeats / 8 {
            return Ok(Trial { repeats: repeats.max(wanted), ms_each });
        }
        repeats = wanted;
    }
}

/// Gives the contestants turns until they have had `seconds` each, on average.
pub fn interleave<C: Copy>(
    contestants: &[C],
    seconds: f64,
    mut time: impl FnMut(C) -> Result<f64>,
) -> Result<Vec<Samples>> {
    let mut samples = vec![Vec::new(); contestants.len()];
    let end = Instant::now() + Duration::from_secs_f64(seconds * contestants.len() as f64);
    for _ in (0..).take_while(|&round| round < MIN_ROUNDS || Instant::now() < end) {
        for (&contestant, samples) in contestants.iter().zip(&mut samples) {
            samples.extend(turn(|| time(contestant))?);
        }
    }
    Ok(samples.into_iter().map(|times| Samples::new(times).expect("a turn has a time")).collect())
}

/// The median time of something that has no rival, over about `seconds`.
pub fn median_alone(seconds: f64, mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    Ok(interleave(&[()], seconds, |()| time())?[0].median())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The repeats on a device where a submit costs 0.15 ms, and the first one stalls.
    fn repeats_for(step_ms: f64) -> f64 {
        let mut stall = 20.0;
        let device =
            |repeats| Ok(step_ms + (0.15 + std::mem::take(&mut stall)) / f64::from(repeats));
        trial(1000, device).unwrap().repeats.into()
    }

    #[test]
    fn a_submit_lasts_about_five_milliseconds_whatever_its_own_cost() {
        for step_ms in [0.006, 0.02, 0.15, 1.2] {
            let work_ms = repeats_for(step_ms) * step_ms;
            assert!((4.5..5.5).contains(&work_ms), "{work_ms} ms of steps that take {step_ms}");
        }
        assert_eq!(repeats_for(400.0), 1.0);
        assert_eq!(repeats_for(0.001), 1000.0);
    }
}
