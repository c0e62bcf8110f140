//! One tensor's update as the manual describes it, one element at a time.

use super::backend::Vectors;
use super::muon::direction;
use crate::math::guards::Guards;
use crate::math::number::{HUGE, SQUARABLE};
use crate::model::layout::Array;
use crate::model::tensor::Tensor;
use crate::optimizer::run::TensorSettings;
use crate::rules::declaration::{ForKernel, Kernel, Step, Tick, Values};
use crate::rules::muon::Muon;
use crate::rules::norms::{NORMABLE, rescaled, surveying};
use crate::rules::pool::{FLOOR, PENALTY, Pool, SHARE};
use crate::rules::table::Rule;

/// The elements in the rows that the mask shows.
pub(super) fn visible<'a>(
    tensor: &Tensor,
    mask: &'a Option<Vec<u32>>,
) -> impl Iterator<Item = usize> + use<'a> {
    let row_len = tensor.row_len() as usize;
    (0..tensor.elements() as usize)
        .filter(move |element| mask.as_ref().is_none_or(|mask| mask[element / row_len] != 0))
}

/// The rule on one element: the step, the column's rate, the gradient and the old values.
struct Apply<'a>(&'a Step<f64>, f64, f64, Values<f64>);

impl ForKernel for Apply<'_> {
    type Output = Values<f64>;

    fn call<K: Kernel>(self) -> Values<f64> {
        K::apply(self.0, &mut Guards::Acting, self.1, self.2, self.3)
    }
}

/// Gives an element's second moment, from those of its row and its column.
struct Estimator {
    slot: usize,
    pool: Pool,
    /// For each matrix of a factored pool.
    divisors: Vec<f64>,
}

impl Estimator {
    fn estimate(&self, home: &Vectors, element: usize) -> f64 {
        let Pool { rows, columns, is_factored, .. } = self.pool;
        let (row, matrix) = (element / columns, element / columns / rows);
        let of_row = home.arrays[Array::State(self.slot)][row];
        if !is_factored || of_row == 0.0 {
            return of_row;
        }
        let of_columns = &home.arrays[Array::State(self.slot + 1)][matrix * columns..];
        HUGE.min(of_row * of_columns[element % columns] / self.divisors[matrix])
    }
}

pub(super) struct Update<'a> {
    pub tensor: &'a Tensor,
    pub rule: Rule,
    pub settings: &'a TensorSettings,
    pub lr_factor: f64,
    /// Unscales the gradients, and clips them by norm.
    pub grad_factor: f64,
    pub grad_limit: f64,
    pub max_weight: f64,
}

impl Update<'_> {
    pub fn run(mut self, home: &mut Vectors) {
        let Self { tensor, rule, settings, .. } = self;
        let (spec, row_len) = (rule.spec(), tensor.row_len() as usize);
        self.grad_factor *= if spec.maximize { -1.0 } else { 1.0 };
        home.step = home.step.saturating_add(1);
        let lr = spec.lr * self.lr_factor * f64::from(settings.lr_scale);
        let tick = Tick { count: home.step.into(), lr };
        let mut step = Step {
            options: spec.options,
            scalars: (rule.declaration().prepare)(spec.options, tick, &mut home.running),
            keeps: rule.arrays().map(|array| array.is_some()),
        };
        let estimator = self.pool(home, &mut step);
        if let Some(rate_factor) = rule.declaration().rate_factor {
            let [weights, direction] = self.survey(home, &step, &estimator);
            let factor = rate_factor(step.options, weights, direction);
            step.scalars[0] = rescaled(step.scalars[0], factor);
        }

        let direction = spec.iteration.map(|iteration| {
            let start = |(&grad, &momentum): (&f64, &f64)| match grad.is_finite() {
                true => Muon::start(&step, self.clipped(grad * self.grad_factor), momentum),
                false => 0.0,
            };
            let starts = home.arrays[Array::Grads].iter().zip(&home.arrays[Array::State(0)]);
            direction(&iteration, tensor.matrix_shape(), starts.map(start).collect())
        });

        let mut squares = [0.0; 3];
        let stored = estimator.as_ref().map_or(Array::STATE.len(), |estimator| estimator.slot);
        for element in visible(tensor, &home.mask) {
            let Some((grad, old)) = self.inputs(home, &estimator, element) else { continue };
            let column = match (&direction, &settings.column_rates) {
                (Some(direction), _) => direction[element],
                (_, Some(rates)) => rates[element % row_len].into(),
                _ => 1.0,
            };
            let new = rule.for_kernel(Apply(&step, column, self.clipped(grad), old));
            let weight = new.weight.clamp(-self.max_weight, self.max_weight);
            home.arrays[Array::Weights][element] = weight;
            for (array, value) in Array::STATE.into_iter().zip(new.state).take(stored) {
                if let Some(stored) = home.arrays[array].get_mut(element) {
                    *stored = value;
                }
            }
            for (sum, value) in squares.iter_mut().zip([grad, weight, weight - old.weight]) {
                *sum += value * value;
            }
        }
        home.norms = Some(squares.map(f64::sqrt));
    }

    fn clipped(&self, grad: f64) -> f64 {
        grad.clamp(-self.grad_limit, self.grad_limit)
    }

    /// The element's scaled gradient and its old values, unless it must stay as it is.
    fn inputs(
        &self,
        home: &Vectors,
        estimator: &Option<Estimator>,
        element: usize,
    ) -> Option<(f64, Values<f64>)> {
        let [grad, weight] = [Array::Grads, Array::Weights].map(|of| home.arrays[of][element]);
        let mut state = Array::STATE.map(|of| home.arrays[of].get(element).copied().unwrap_or(0.0));
        if let Some(estimator) = estimator {
            state[estimator.slot] = estimator.estimate(home, element);
        }
        (grad.is_finite() && weight.is_finite())
            .then_some((grad * self.grad_factor, Values { weight, state }))
    }

    /// Moves the moments of rows and columns on, if the tensor has such, and takes the new
    /// gradients' share out of `step`.
    fn pool(&self, home: &mut Vectors, step: &mut Step<f64>) -> Option<Estimator> {
        let (slot, pool) = (self.rule.pooling()?.slot, self.rule.pool(&self.tensor.shape)?);
        let (Pool { rows, columns, .. }, share) = (pool, std::mem::take(&mut step.scalars[SHARE]));
        let [mut of_rows, mut of_columns] = pool.moments().map(|len| vec![None; len]);
        for element in visible(self.tensor, &home.mask) {
            let square = self.inputs(home, &None, element).map_or(0.0, |(grad, old)| {
                let penalized = self.clipped(grad) + step.options[PENALTY] * old.weight;
                penalized.abs().min(SQUARABLE).powi(2)
            });
            let row = element / columns;
            *of_rows[row].get_or_insert(0.0) += square / columns as f64;
            if let Some(mean) = of_columns.get_mut(row / rows * columns + element % columns) {
                *mean.get_or_insert(0.0) += square / rows as f64;
            }
        }
        for (slot, means) in [(slot, of_rows), (slot + 1, of_columns)] {
            for (moment, mean) in home.arrays[Array::State(slot)].iter_mut().zip(means) {
                *moment = mean.map_or(*moment, |mean| (1.0 - share) * *moment + share * mean);
            }
        }
        let divisor = |of: &[f64]| step.options[FLOOR].max(of.iter().sum::<f64>() / rows as f64);
        let divisors = home.arrays[Array::State(slot)].chunks(rows.max(1)).map(divisor).collect();
        Some(Estimator { slot, pool, divisors })
    }

    /// The root mean squares of the weights and of the rule's direction.
    fn survey(&self, home: &Vectors, step: &Step<f64>, estimator: &Option<Estimator>) -> [f64; 2] {
        let (step, mut squares) = (Step { scalars: surveying(step.scalars), ..*step }, [0.0; 2]);
        for element in visible(self.tensor, &home.mask) {
            let Some((grad, old)) = self.inputs(home, estimator, element) else { continue };
            let direction = self.rule.for_kernel(Apply(&step, 1.0, self.clipped(grad), old)).weight;
            for (sum, value) in squares.iter_mut().zip([old.weight, direction]) {
                *sum += value.abs().min(NORMABLE).powi(2);
            }
        }
        squares.map(|sum| (sum / self.tensor.elements().max(1) as f64).sqrt())
    }
}
