//! Takes the tensors that train out of a module, and puts them back.

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Device, GradientCheckpointingStrategy, Tensor};
use burn_cubecl::Cube;
use rustc_hash::FxHashMap;

use crate::fusion::Primitive;
use crate::parameters::{Survey, into_primitive};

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
