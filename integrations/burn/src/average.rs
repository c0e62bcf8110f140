//! Puts averages into a copy of a module: the moving ones, or Schedule-Free's.

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Tensor, TensorData};
use rustc_hash::FxHashMap;

use crate::device::Handles;
use crate::fusion::into_cube;
use crate::parameters::Survey;
use crate::roster::Roster;
use crate::{Error, FusedConfig};

pub(crate) fn averaged<M: Module>(
    module: &M,
    roster: &Roster,
    config: &FusedConfig,
    handles: &Handles,
) -> Result<M, Error> {
    if roster.core.description().options.ema_decay.is_none() {
        return Err(Error::NoAverage);
    }
    let knows = |id, path: &str| roster.knows(id, path);
    let (survey, _) = Survey::of(module, GradientsParams::new(), handles, &knows)?;
    // Between a load and the next step, the averages are still unclaimed.
    let (mut unclaimed, mut ids, mut tensors) = (roster.unclaimed.clone(), Vec::new(), Vec::new());
    let mut is_stranger = roster.members.is_empty() && !unclaimed.is_empty();
    for parameter in survey.parameters.iter().chain(&survey.resting) {
        let tensor = if roster.members.contains_key(&parameter.id) {
            roster.fitting(parameter).map(|member| member.tensor)
        } else if let Some(saved) = unclaimed.claim(parameter)? {
            roster.check_fit(saved.tensor, parameter, config)?;
            is_stranger = false;
            saved.has_average.then_some(saved.tensor)
        } else {
            None
        };
        ids.extend(tensor.map(|_| parameter.id));
        tensors.extend(tensor);
    }
    let mut paths =
        survey.parameters.iter().map(|parameter| &parameter.path).chain(survey.frozen.values());
    if let (Some(path), true) = (paths.next(), is_stranger) {
        return Err(Error::OtherModule { path: path.clone() });
    }
    let averages = ids.into_iter().zip(roster.core.read_average(&tensors)?).collect();
    Ok(module.valid().map(&mut Averager { averages, device: &handles.burn }))
}

pub(crate) fn evaluated<M: Module>(
    module: &M,
    roster: &mut Roster,
    config: &FusedConfig,
    handles: &Handles,
) -> Result<M, Error> {
    let survey_of = |module: &M, roster: &Roster| {
        Survey::of(module, GradientsParams::new(), handles, &|id, path| roster.knows(id, path))
    };
    // They follow from the module's weights too, which the core has not seen since a load.
    roster.enrol(config, &survey_of(module, roster)?.0)?;
    let module = module.valid();
    let (survey, inputs) = survey_of(&module, roster)?;
    let weights = into_cube(inputs.resting)().expect("Burn failed to compute the parameters");
    let (ids, tensors): (Vec<_>, Vec<_>) = handles.exclusive(|mut lender| {
        let mut bound = Vec::new();
        for (parameter, weights) in survey.resting.iter().zip(&weights) {
            let Some(member) = roster.fitting(parameter) else { continue };
            bound.push((parameter.id, member.tensor));
            roster.bind_weights(parameter, lender.input(weights)?)?;
        }
        lender.submit().map(|()| bound.into_iter().unzip())
    })?;
    let averages = ids.into_iter().zip(roster.core.read_evaluation_weights(&tensors)?).collect();
    Ok(module.map(&mut Averager { averages, device: &handles.burn }))
}

struct Averager<'a> {
    averages: FxHashMap<ParamId, Vec<f32>>,
    device: &'a Device,
}

impl ModuleMapper for Averager<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(values) = self.averages.get(&param.id) else { return param };
        param.map(|weights| {
            let data = TensorData::new(values.clone(), weights.shape());
            Tensor::from_data(data, (self.device, weights.dtype()))
        })
    }
}
