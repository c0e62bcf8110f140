//! Walks a module: lists the parameters that train, takes their tensors out, and puts them back.

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, GradientCheckpointingStrategy, Shape, Tensor};
use burn_cubecl::Cube;
use fusestep::Format;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::device::Handles;
use crate::fusion::Primitive;

/// A parameter that requires a gradient. Tied copies, which share an id, are listed once.
pub(crate) struct Parameter {
    pub id: ParamId,
    pub path: String,
    pub shape: Shape,
    pub format: Format,
    pub has_gradient: bool,
}

/// What a module asks of one step.
#[derive(Default)]
pub(crate) struct Survey {
    pub parameters: Vec<Parameter>,
    /// Where each id is in `parameters`.
    indices: FxHashMap<ParamId, usize>,
    /// The ids and paths of those that do not train, which may be copies of ones that do.
    pub frozen: FxHashMap<ParamId, String>,
}

impl Survey {
    /// Also gives the gradients, in the order of the parameters that have one.
    pub fn of(
        module: &impl Module,
        grads: GradientsParams,
        handles: &Handles,
    ) -> Result<(Self, Vec<Primitive>), Error> {
        let mut surveyor = Surveyor {
            handles,
            gradients: Vec::with_capacity(grads.len()),
            grads,
            path: String::new(),
            parent_lengths: Vec::new(),
            untracked: Vec::new(),
            survey: Self::default(),
            outcome: Ok(()),
        };
        module.visit(&mut surveyor);
        let Surveyor { outcome, untracked, survey, gradients, .. } = surveyor;
        outcome?;
        match untracked.into_iter().find(|(id, _)| !survey.indices.contains_key(id)) {
            Some((_, path)) => Err(Error::NoAutodiff { path }),
            None => Ok((survey, gradients)),
        }
    }
}

struct Surveyor<'a> {
    handles: &'a Handles,
    grads: GradientsParams,
    path: String,
    parent_lengths: Vec<usize>,
    /// Parameters with a gradient and no autodiff. That is a mistake unless a tied copy trains.
    untracked: Vec<(ParamId, String)>,
    survey: Survey,
    gradients: Vec<Primitive>,
    outcome: Result<(), Error>,
}

impl Surveyor<'_> {
    fn add<const D: usize>(&mut self, id: ParamId, weights: &Tensor<D>) -> Result<(), Error> {
        self.handles.check(&self.path, weights)?;
        let (shape, dtype) = (weights.shape(), weights.dtype());
        let format = match dtype {
            DType::F32 | DType::Flex32 => Format::F32,
            DType::F16 => Format::F16,
            DType::BF16 => Format::Bf16,
            _ => return Err(Error::Dtype { path: self.path.clone(), dtype }),
        };
        if let Some(&index) = self.survey.indices.get(&id) {
            let first = &self.survey.parameters[index];
            if first.shape == shape && first.format == format {
                return Ok(());
            }
            return Err(Error::TiedMismatch {
                first: first.path.clone(),
                second: self.path.clone(),
            });
        }
        let gradient = self.grads.remove::<D>(id);
        let has_gradient = gradient.is_some();
        if let Some(gradient) = gradient {
            self.handles.check(format_args!("the gradient of {}", self.path), &gradient)?;
            if gradient.shape() != shape {
                return Err(Error::GradientShape {
                    path: self.path.clone(),
                    weights: shape.to_vec(),
                    gradient: gradient.shape().to_vec(),
                });
            }
            let gradient = if gradient.dtype() == dtype { gradient } else { gradient.cast(dtype) };
            self.gradients.push(into_primitive(gradient));
        }
        self.survey.indices.insert(id, self.survey.parameters.len());
        let path = self.path.clone();
        self.survey.parameters.push(Parameter { id, path, shape, format, has_gradient });
        Ok(())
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
            return;
        }
        self.survey.frozen.insert(param.id, self.path.clone());
        if !param.is_autodiff() && self.grads.get::<D>(param.id).is_some() {
            self.untracked.push((param.id, self.path.clone()));
        }
    }
}

fn into_primitive<const D: usize>(tensor: Tensor<D>) -> Primitive {
    let primitive = tensor.without_autodiff().try_into_primitive::<Cube>();
    primitive.expect("the survey found a float tensor on a wgpu device")
}

/// A module that lacks some of its tensors. While it held them, every tensor would look shared.
pub(crate) struct Emptied<M> {
    module: M,
    /// For each float parameter in the module's order, which of the taken tensors belongs there.
    places: Vec<Option<usize>>,
    leaves: Vec<Leaf>,
}

/// How a taken tensor stood in the autodiff graph.
#[derive(Clone, Default)]
struct Leaf {
    strategy: Option<GradientCheckpointingStrategy>,
    tied: bool,
}

impl<M: Module> Emptied<M> {
    /// Takes the tensors of the surveyed parameters, and returns them in their order.
    pub fn take(module: M, survey: &Survey, device: &Device) -> (Self, Vec<Primitive>) {
        let count = survey.parameters.len();
        let mut taker = Taker {
            survey,
            placeholder: Tensor::<1>::empty([1], device).into_dispatch(),
            tensors: vec![None; count],
            leaves: vec![Leaf::default(); count],
            places: Vec::with_capacity(count),
        };
        let module = module.map(&mut taker);
        let Taker { tensors, leaves, places, .. } = taker;
        let tensors = tensors.into_iter().map(|tensor| tensor.expect(SAME_PARAMETERS));
        (Self { module, places, leaves }, tensors.collect())
    }

    /// Puts `tensors` in the places of those taken, as new leaves of the autodiff graph.
    pub fn refill(self, tensors: Vec<Primitive>) -> M {
        self.module.map(&mut Refiller {
            places: self.places.into_iter(),
            tensors: tensors.into_iter().map(Some).collect(),
            leaves: self.leaves,
            tied: FxHashMap::default(),
        })
    }
}

const SAME_PARAMETERS: &str = "a module's `visit` and `map` reach the same parameters";

struct Taker<'a> {
    survey: &'a Survey,
    placeholder: DispatchTensor,
    tensors: Vec<Option<Primitive>>,
    leaves: Vec<Leaf>,
    places: Vec<Option<usize>>,
}

impl ModuleMapper for Taker<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // The lookup comes first because `is_require_grad` clones the tensor.
        let trains = !self.survey.frozen.contains_key(&param.id) || param.is_require_grad();
        let place = self.survey.indices.get(&param.id).copied().filter(|_| trains);
        self.places.push(place);
        let Some(index) = place else { return param };
        param.map(|tensor| {
            if self.tensors[index].is_some() {
                self.leaves[index].tied = true;
            } else {
                self.leaves[index].strategy = tensor.gradient_checkpointing_strategy();
                self.tensors[index] = Some(into_primitive(tensor));
            }
            Tensor::from_dispatch(self.placeholder.clone())
        })
    }
}

struct Refiller {
    places: std::vec::IntoIter<Option<usize>>,
    tensors: Vec<Option<Primitive>>,
    leaves: Vec<Leaf>,
    /// Tied copies get the same leaf, so that their gradients go on adding up.
    tied: FxHashMap<usize, DispatchTensor>,
}

impl Refiller {
    fn leaf<const D: usize>(&mut self, index: usize) -> Tensor<D> {
        let Some(tensor) = self.tensors[index].take() else {
            return Tensor::from_dispatch(self.tied[&index].clone());
        };
        let mut leaf = Tensor::<D>::from_primitive::<Cube>(tensor).autodiff();
        if let Some(strategy) = self.leaves[index].strategy {
            leaf = leaf.with_gradient_checkpointing_strategy(strategy);
        }
        let leaf = leaf.require_grad();
        if self.leaves[index].tied {
            self.tied.insert(index, leaf.clone().into_dispatch());
        }
        leaf
    }
}

impl ModuleMapper for Refiller {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.places.next().expect(SAME_PARAMETERS) {
            Some(index) => param.map(|_| self.leaf(index)),
            None => param,
        }
    }
}
