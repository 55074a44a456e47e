//! Gathering what is known of a blamed job into an incident.

use super::Job;
use super::engine::Engine;
use super::incident::{FORMAT, Incident};
use super::unit::Description;
use crate::{Deadline, Error, Fault};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

const LONGEST_NAME: usize = 4096;

impl Engine {
    pub(super) fn records_incidents(&self) -> bool {
        self.policy.incidents.is_some()
    }

    /// A rerun apart needs no recovery, so its bundle has the one after the job's `first_fault`.
    pub(super) fn record(
        &self,
        job: &Job<'_>,
        error: &Error,
        first_fault: Option<&Arc<Fault>>,
        description: Option<Description>,
    ) -> Option<PathBuf> {
        let (incidents, (device, version, ledger)) =
            self.policy.incidents.as_ref().zip(description)?;
        let patience = Deadline::current_or(Duration::from_secs(30));
        let _ = self.await_state(&patience, |state| !state.is_recovering());
        let is_ours =
            |its| error.fault().into_iter().chain(first_fault).any(|it| Arc::ptr_eq(it, &its));
        let recovery =
            self.lock().last_recovery.clone().filter(|it| it.fault.clone().is_some_and(is_ours));
        let input = job.input.map(|input| &input[..input.len().min(incidents.most_input_bytes)]);
        let driver = self.builder.driver();
        let incident = Incident {
            format: FORMAT,
            unix_millis: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            job: job.name.chars().take(LONGEST_NAME).collect(),
            error: error.to_string(),
            fault: error.fault().cloned(),
            ledger,
            device,
            simulated: driver.is_simulated(),
            library: driver.path().to_string_lossy().into_owned(),
            driver_release: driver.release().map(str::to_owned),
            cuda_version: version.to_string(),
            relight_version: env!("CARGO_PKG_VERSION").into(),
            recovery: recovery.iter().flat_map(|recovery| recovery.steps.clone()).collect(),
            verdict: recovery.map(|recovery| recovery.verdict.clone()),
            input_bytes: job.input.map(|input| input.len() as u64),
            saved_input_bytes: input.map_or(0, |input| input.len() as u64),
            bundle: PathBuf::new(),
        };
        let folder = incidents.folder.display();
        let written = incidents.write(&incident, input);
        written
            .map_err(Error::system(format!("write an incident bundle in {folder}")))
            .inspect_err(|error| self.problems.add(error.to_string()))
            .ok()
    }
}
