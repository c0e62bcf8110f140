//! Reaches the tensors behind Burn's fusion layer.
//!
//! Any crate in a build can turn Burn's `fusion` feature on, so no feature of this crate can know
//! whether it is. Both tensor types implement [`Unfuse`], and the compiler picks the one in use.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use burn::backend::tensor::FloatTensor;
use burn::backend::{ExecutionError, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_fusion::stream::{Operation, StreamId};
use burn_fusion::{FusionBackend, FusionTensor, get_client};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

/// A float tensor of Burn's wgpu backend, as this build has it.
pub(crate) type Primitive = FloatTensor<Cube>;

/// Waits for tensors, and gives `None` if some of the work that makes them failed.
pub(crate) type Pending = Box<dyn FnOnce() -> Option<Vec<CubeTensor>>>;

/// Asks for the tensors that own the memory of `tensors`, which are all on one device.
pub(crate) fn into_cube(tensors: Vec<Primitive>) -> Pending {
    Unfuse::<CubeBackend>::into_cube(tensors)
}

pub(crate) fn from_cube(tensors: Vec<CubeTensor>) -> Vec<Primitive> {
    Unfuse::<CubeBackend>::from_cube(tensors)
}

/// `B` is always `CubeBackend`, which cannot be named as a `FusionBackend` when fusion is off.
trait Unfuse<B>: Sized {
    fn into_cube(tensors: Vec<Self>) -> Pending;
    fn from_cube(tensors: Vec<CubeTensor>) -> Vec<Self>;
}

impl Unfuse<CubeBackend> for CubeTensor {
    fn into_cube(tensors: Vec<Self>) -> Pending {
        Box::new(|| Some(tensors))
    }

    fn from_cube(tensors: Vec<CubeTensor>) -> Vec<Self> {
        tensors
    }
}

// Each direction is one operation for all tensors. Burn's `resolve_tensor_float` would wait for the
// fusion thread once per tensor, and leave an entry in its tables for each tensor it consumes.
impl<B> Unfuse<B> for FusionTensor<B::FusionRuntime>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::Device: From<CubeDevice>,
{
    fn into_cube(tensors: Vec<Self>) -> Pending {
        let Some(client) = tensors.first().map(|tensor| tensor.client.clone()) else {
            return Box::new(|| Some(Vec::new()));
        };
        let inputs: Vec<_> = tensors.into_iter().map(Self::into_ir).collect();
        let operation = OperationIr::Custom(CustomOpIr::new("fusestep_take", &inputs, &[]));
        let taken = Parcel::default();
        let take = Take::<B> { backend: PhantomData, inputs, taken: taken.clone() };
        client.register(StreamId::current(), operation, take);
        client.flush_queue();
        Box::new(move || {
            client.sync(|| ());
            taken.lock().ok()?.take()
        })
    }

    fn from_cube(tensors: Vec<CubeTensor>) -> Vec<Self> {
        let Some(first) = tensors.first() else {
            return Vec::new();
        };
        let client = get_client::<B>(&first.device.clone().into());
        let outputs: Vec<_> = tensors
            .iter()
            .map(|tensor| {
                TensorIr::uninit(client.create_empty_handle(), tensor.shape(), tensor.dtype)
            })
            .collect();
        let operation = OperationIr::Custom(CustomOpIr::new("fusestep_give", &[], &outputs));
        let given = Arc::new(Mutex::new(Some(tensors)));
        client.register(
            StreamId::current(),
            operation,
            Give::<B> { backend: PhantomData, outputs, given },
        )
    }
}

/// Tensors on their way between threads. They are moved, since a clone would count as a sharer.
type Parcel = Arc<Mutex<Option<Vec<CubeTensor>>>>;

#[derive(Debug)]
struct Take<B> {
    backend: PhantomData<B>,
    inputs: Vec<TensorIr>,
    taken: Parcel,
}

impl<B> Operation<B::FusionRuntime> for Take<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let take = |input| handles.get_float_tensor::<B>(input);
        let tensors = self.inputs.iter().map(take).collect();
        *self.taken.lock().expect("no holder panics") = Some(tensors);
        Ok(())
    }
}

#[derive(Debug)]
struct Give<B> {
    backend: PhantomData<B>,
    outputs: Vec<TensorIr>,
    given: Parcel,
}

impl<B> Operation<B::FusionRuntime> for Give<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let tensors = self.given.lock().expect("no holder panics").take();
        for (output, tensor) in self.outputs.iter().zip(tensors.into_iter().flatten()) {
            handles.register_float_tensor::<B>(&output.id, tensor);
        }
        Ok(())
    }
}
