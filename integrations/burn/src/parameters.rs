//! Lists a module's parameters, and takes their gradients.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Shape, Tensor};
use burn_cubecl::Cube;
use fusestep::Format;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::device::Handles;
use crate::fusion::Primitive;

/// A float parameter. Tied copies, which share an id, count as the first of them.
#[derive(Clone, PartialEq)]
pub(crate) struct Parameter {
    pub id: ParamId,
    pub path: String,
    pub shape: Shape,
    pub format: Format,
}

impl Parameter {
    /// Whether one tensor of the core would suit both.
    pub fn is_like(&self, other: &Self) -> bool {
        self.shape == other.shape && self.format == other.format
    }
}

/// What a module asks of one step.
#[derive(Default)]
pub(crate) struct Survey {
    /// Those that require a gradient.
    pub parameters: Vec<Parameter>,
    /// For each of those, whether it has one.
    pub has_gradient: Vec<bool>,
    /// Where each id is in `parameters`.
    pub indices: FxHashMap<ParamId, usize>,
    /// The ids and paths of those that do not train, which may be copies of ones that do.
    pub frozen: FxHashMap<ParamId, String>,
    /// The frozen ones that have trained before, and whose averages therefore go on.
    pub resting: Vec<Parameter>,
    /// Whether any gradient was for a parameter of the module, even a frozen one.
    pub meets_gradient: bool,
}

/// The tensors that a step reads and the module need not give up.
#[derive(Default)]
pub(crate) struct Inputs {
    /// In the order of the parameters that have one.
    pub gradients: Vec<Primitive>,
    /// The weights of [`Survey::resting`].
    pub resting: Vec<Primitive>,
}

impl Survey {
    /// `has_trained` tells which frozen parameters are resting, by their ids and paths.
    pub fn of(
        module: &impl Module,
        grads: GradientsParams,
        handles: &Handles,
        has_trained: &dyn Fn(ParamId, &str) -> bool,
    ) -> Result<(Self, Inputs), Error> {
        let mut surveyor = Surveyor {
            handles,
            has_trained,
            gradients: Vec::with_capacity(grads.len()),
            grads,
            path: String::new(),
            parent_lengths: Vec::new(),
            untracked: Vec::new(),
            resting: Vec::new(),
            survey: Self::default(),
            outcome: Ok(()),
        };
        module.visit(&mut surveyor);
        let Surveyor { outcome, untracked, mut survey, gradients, mut resting, .. } = surveyor;
        outcome?;
        let trains = |id: &ParamId| survey.indices.contains_key(id);
        if let Some((_, path)) = untracked.into_iter().find(|(id, _)| !trains(id)) {
            return Err(Error::NoAutodiff { path });
        }
        resting.retain(|(parameter, _)| !trains(&parameter.id));
        let weights;
        (survey.resting, weights) = resting.into_iter().unzip();
        Ok((survey, Inputs { gradients, resting: weights }))
    }
}

struct Surveyor<'a> {
    handles: &'a Handles,
    has_trained: &'a dyn Fn(ParamId, &str) -> bool,
    grads: GradientsParams,
    path: String,
    parent_lengths: Vec<usize>,
    /// Parameters with a gradient and no autodiff. That is a mistake unless a tied copy trains.
    untracked: Vec<(ParamId, String)>,
    resting: Vec<(Parameter, Primitive)>,
    survey: Survey,
    gradients: Vec<Primitive>,
    outcome: Result<(), Error>,
}

impl Surveyor<'_> {
    fn describe<const D: usize>(
        &self,
        id: ParamId,
        weights: &Tensor<D>,
    ) -> Result<Parameter, Error> {
        self.handles.check(&self.path, weights)?;
        let path = self.path.clone();
        let format = match weights.dtype() {
            DType::F32 | DType::Flex32 => Format::F32,
            DType::F16 => Format::F16,
            DType::BF16 => Format::Bf16,
            dtype => return Err(Error::Dtype { path, dtype }),
        };
        Ok(Parameter { id, path, shape: weights.shape(), format })
    }

    fn add<const D: usize>(&mut self, id: ParamId, weights: &Tensor<D>) -> Result<(), Error> {
        let parameter = self.describe(id, weights)?;
        if let Some(&index) = self.survey.indices.get(&id) {
            let first = &self.survey.parameters[index];
            if first.is_like(&parameter) {
                return Ok(());
            }
            return Err(Error::TiedMismatch { first: first.path.clone(), second: parameter.path });
        }
        let gradient = self.grads.remove::<D>(id);
        self.survey.has_gradient.push(gradient.is_some());
        if let Some(gradient) = gradient {
            self.handles.check(format_args!("the gradient of {}", self.path), &gradient)?;
            if gradient.shape() != parameter.shape {
                return Err(Error::GradientShape {
                    path: parameter.path,
                    weights: parameter.shape.to_vec(),
                    gradient: gradient.shape().to_vec(),
                });
            }
            let dtype = weights.dtype();
            let gradient = if gradient.dtype() == dtype { gradient } else { gradient.cast(dtype) };
            self.gradients.push(into_primitive(gradient));
            self.survey.meets_gradient = true;
        }
        self.survey.indices.insert(id, self.survey.parameters.len());
        self.survey.parameters.push(parameter);
        Ok(())
    }

    fn add_frozen<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.grads.get::<D>(param.id).is_some() {
            self.survey.meets_gradient = true;
            self.untracked.extend((!param.is_autodiff()).then(|| (param.id, self.path.clone())));
        }
        if self.survey.frozen.contains_key(&param.id) {
            return;
        }
        self.survey.frozen.insert(param.id, self.path.clone());
        // One that has been quantized or moved since is beyond the optimizer's reach, which is no error.
        if (self.has_trained)(param.id, &self.path)
            && let Ok(parameter) = self.describe(param.id, param)
        {
            self.resting.push((parameter, into_primitive(param.val())));
        }
    }
}

impl ModuleVisitor for Surveyor<'_> {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.parent_lengths.push(self.path.len());
        if !self.path.is_empty() {
            self.path.push('.');
        }
        self.path.push_str(name);
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.truncate(self.parent_lengths.pop().unwrap_or(0));
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.outcome.is_err() {
            return;
        }
        if param.is_require_grad() {
            self.outcome = self.add(param.id, param);
        } else {
            self.add_frozen(param);
        }
    }
}

pub(crate) fn into_primitive<const D: usize>(tensor: Tensor<D>) -> Primitive {
    let primitive = tensor.without_autodiff().try_into_primitive::<Cube>();
    primitive.expect("the survey found a float tensor on a wgpu device")
}
