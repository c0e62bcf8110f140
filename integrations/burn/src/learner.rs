//! Carries a [`FusedOptimizer`] through Burn's `Learner`, which only holds a `ModuleOptimizer`.
//!
//! A `ModuleOptimizer` steps tensor by tensor and does not hand out what is inside it. So
//! [`optimize`] steps it on one stand-in parameter, and that step passes the real optimizer back.
//! The stand-in's state is the real optimizer's checkpoint, which the `Learner` saves and restores.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, Param, ParamGroup, ParamId};
use burn::optim::{
    DynOptimizer, DynState, GradientsParams, LearningRate, ModuleOptimizer, SgdConfig, StateSink,
    StateSource,
};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, Tensor, TensorData};
use fusestep::Checkpoint;

use crate::FusedOptimizer;

const STAND_IN: u64 = u64::from_be_bytes(*b"fusestep");
const RECORD_KEY: &str = "fusestep";

#[derive(Clone)]
struct Carrier(Arc<Mutex<FusedOptimizer>>);

thread_local! {
    /// Present while [`optimize`] asks for the optimizer, and filled by the answer.
    static REQUEST: RefCell<Option<Option<Carrier>>> = const { RefCell::new(None) };
}

/// Wraps an optimizer for `Learner::new`. The model's `TrainStep::optimize` must call [`optimize`].
///
/// Keep a clone of the `Arc` to scale the loss or read reports while the `Learner` runs.
pub fn for_learner(optimizer: Arc<Mutex<FusedOptimizer>>) -> ModuleOptimizer {
    // A `ModuleOptimizer` takes a `DynOptimizer` only as a later group, which here covers the first.
    SgdConfig::new().init().with_group(ParamGroup::all(), Carrier(optimizer), None)
}

impl FusedOptimizer {
    /// [`for_learner`], when nothing else needs the optimizer.
    pub fn into_learner(self) -> ModuleOptimizer {
        for_learner(Arc::new(Mutex::new(self)))
    }
}

/// The body of `TrainStep::optimize` for a model that trains with [`for_learner`]'s optimizer.
///
/// # Panics
///
/// If `optimizer` is one of Burn's own, and where [`FusedOptimizer::step`] does.
pub fn optimize<M: Module>(
    module: M,
    optimizer: &mut ModuleOptimizer,
    lr: ModuleLearningRate,
    grads: GradientsParams,
) -> M {
    let Some(device) = module.devices().pop() else { return module };
    let tensor = Tensor::<1>::empty([1], &device.without_autodiff());
    let mut stand_in_grads = GradientsParams::new();
    stand_in_grads.register(ParamId::from(STAND_IN), tensor.clone());
    REQUEST.set(Some(None));
    optimizer.step(0.0, Param::initialized(STAND_IN.into(), tensor.autodiff()), stand_in_grads);
    let carrier = REQUEST.take().flatten();
    let carrier = carrier.expect(
        "`fusestep_burn::optimize` needs the optimizer that `into_learner` or `for_learner` made",
    );
    carrier.lock().step(lr, module, grads)
}

impl Carrier {
    fn lock(&self) -> MutexGuard<'_, FusedOptimizer> {
        self.0.lock().expect("an earlier use of the optimizer panicked")
    }
}

// This trait cannot return errors, and the `Learner` too panics when a checkpoint fails.
impl DynOptimizer for Carrier {
    fn step_dyn(
        &self,
        rank: usize,
        _: LearningRate,
        tensor: BridgeTensor,
        _: BridgeTensor,
        _: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        let asked = REQUEST
            .with_borrow_mut(|request| request.as_mut().map(|answer| *answer = Some(self.clone())));
        asked.expect("this optimizer steps all parameters of one device at once: make the model's `TrainStep::optimize` call `fusestep_burn::optimize`");
        (tensor, Some(DynState::create((), rank)))
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _: &DynState, out: &mut StateSink) {
        let bytes = self
            .lock()
            .to_bytes()
            .unwrap_or_else(|error| panic!("cannot save the optimizer: {error}"));
        let shape = [bytes.len()];
        out.push_tensor(prefix, RECORD_KEY, TensorData::new(bytes, shape));
    }

    fn state_unflatten(
        &self,
        rank: usize,
        prefix: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        let data = source
            .take_tensor(prefix, RECORD_KEY)
            .expect("the optimizer's record was not saved by fusestep");
        let checkpoint = Checkpoint::from_bytes(data.as_bytes()).map_err(Into::into);
        let loaded = checkpoint.and_then(|checkpoint| self.lock().load_from(&checkpoint));
        loaded.unwrap_or_else(|error| panic!("cannot load the optimizer: {error}"));
        Some(DynState::create((), rank))
    }
}
