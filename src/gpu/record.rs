//! Keeps a step's program while nothing changes, and records the step.

use super::backend::OnGpu;
use super::faults;
use super::parts::parts_in_step;
use super::program::Program;
use super::store::GpuHome;
use super::variant::Pass;
use crate::error::Result;
use crate::optimizer::engine::Engine;
use crate::optimizer::run::Run;

impl OnGpu {
    /// Rebuilds what is out of date. All checks happen here, before anything is recorded.
    pub(super) fn refresh(
        &mut self,
        run: &mut Run<GpuHome>,
    ) -> Result<(&Program, &wgpu::BindGroup)> {
        if self.program_is_stale {
            let parts = parts_in_step(&self.gpu, run, self.knows_grads)?;
            let trains =
                |&at: &usize| parts[at].is_some_and(|variant| variant.pass == Pass::Update);
            self.provide_state(run, (0..parts.len()).filter(trains))?;
            let build =
                || Program::new(&self.gpu, &self.shared, run, &parts, self.program.as_ref());
            self.program =
                Some(faults::guarded_now(&self.gpu.device, "the plan of a step", build)?);
            (self.program_is_stale, self.settings) = (false, None);
        }
        let program = self.program.as_ref().expect("a new optimizer's program is stale");
        let bind = || program.bind_settings(&self.gpu, &self.shared, &run.description);
        let settings = match self.settings.take() {
            Some(settings) => settings,
            None => faults::guarded_now(&self.gpu.device, "the settings of a step", bind)?,
        };
        Ok((program, self.settings.insert(settings)))
    }

    pub(super) fn record(
        &mut self,
        run: &mut Run<GpuHome>,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<()> {
        let (program, settings) = self.refresh(run)?;
        program.record(settings, encoder);
        self.has_kept_statistics |= run.description.options.statistics;
        Ok(())
    }
}
