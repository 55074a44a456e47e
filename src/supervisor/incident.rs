//! Bundles that record why a job was blamed.

use crate::{Device, Error, Fault, Inventory, Result, Step, Verdict};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub(super) const FORMAT: u32 = 1;
const PREFIX: &str = "incident-";
const UNFINISHED: &str = ".unfinished-incident-";
const REPORT: &str = "incident.json";
const INPUT: &str = "input.bin";
const IMAGE: &str = "image.bin";
const LONGEST_REPORT: u64 = 16 << 20;

/// A folder of incident bundles. Each is a folder with `incident.json` and, if the job had
/// input, `input.bin`. A bundle appears whole or not at all.
#[derive(Clone, Debug)]
#[must_use]
pub struct Incidents {
    pub(super) folder: PathBuf,
    most_bundles: usize,
    pub(super) most_input_bytes: usize,
}

/// The report in a bundle.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Incident {
    /// The version of the format: 1.
    pub format: u32,
    /// When it was written, in milliseconds since 1970.
    pub unix_millis: u64,
    /// The job's name, up to 4,096 characters.
    pub job: String,
    /// The error that the job was blamed for.
    pub error: String,
    /// The first fault, with its suspects and the driver's log, if the context was lost.
    pub fault: Option<Arc<Fault>>,
    /// What the ledger held.
    pub ledger: Inventory,
    /// The GPU.
    pub device: Device,
    /// Whether it happened on the simulator.
    pub simulated: bool,
    /// The driver's file.
    pub library: String,
    /// The driver's release, if known.
    pub driver_release: Option<String>,
    /// The driver's CUDA version.
    pub cuda_version: String,
    /// The version of relight.
    pub relight_version: String,
    /// The steps of the recovery that followed.
    pub recovery: Vec<Step>,
    /// Where that recovery ended.
    pub verdict: Option<Verdict>,
    /// The length of the job's input, if it had any.
    pub input_bytes: Option<u64>,
    /// How much of that is in the bundle.
    pub saved_input_bytes: u64,
    #[serde(skip)]
    pub(super) bundle: PathBuf,
}

impl Incidents {
    /// Bundles go in `folder`, which is made when needed. The latest 20 are kept, each with up
    /// to 64 MiB of input.
    pub fn new(folder: impl Into<PathBuf>) -> Incidents {
        Incidents { folder: folder.into(), most_bundles: 20, most_input_bytes: 64 << 20 }
    }

    /// How many bundles to keep: at least one.
    pub fn most_bundles(self, count: usize) -> Incidents {
        Incidents { most_bundles: count.max(1), ..self }
    }

    /// How much of a job's input to save. The report says if it was cut short.
    pub fn most_input_bytes(self, most_input_bytes: usize) -> Incidents {
        Incidents { most_input_bytes, ..self }
    }

    /// The bundles in the folder, oldest first.
    ///
    /// # Errors
    /// If the folder exists and cannot be read.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        self.bundles().map_err(Error::system(format!("list {}", self.folder.display())))
    }

    /// The folder of a bundle that was pruned is still there if someone has left a note in it.
    fn bundles(&self) -> io::Result<Vec<PathBuf>> {
        Ok(self.named(PREFIX)?.into_iter().filter(|it| it.join(REPORT).exists()).collect())
    }

    fn named(&self, prefix: &str) -> io::Result<Vec<PathBuf>> {
        let is_ours = |name: &str| {
            let numbers =
                name.strip_prefix(prefix).map(|rest| rest.split('-').map(str::parse::<u128>));
            numbers.is_some_and(|numbers| numbers.map(|number| number.is_ok()).eq([true; 3]))
        };
        let mut paths = Vec::new();
        match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            entries => {
                for entry in entries? {
                    let entry = entry?;
                    if entry.file_name().to_str().is_some_and(is_ours)
                        && entry.file_type()?.is_dir()
                    {
                        paths.push(entry.path());
                    }
                }
            }
        }
        paths.sort();
        Ok(paths)
    }

    pub(super) fn write(&self, incident: &Incident, input: Option<&[u8]>) -> io::Result<PathBuf> {
        let (report, input) = (serde_json::to_vec_pretty(incident)?, input.map(|it| (INPUT, it)));
        self.write_files(incident.unix_millis, &report, input.as_slice(), false, None)
    }

    /// Writes a bundle of any kind. Only its owner can read one that `is_private`. It takes the
    /// place of an `earlier` one.
    pub(crate) fn write_files(
        &self,
        unix_millis: u64,
        report: &[u8],
        files: &[(&str, &[u8])],
        is_private: bool,
        earlier: Option<&Path>,
    ) -> io::Result<PathBuf> {
        static SEQUENCE: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "{unix_millis:015}-{}-{:08}",
            std::process::id(),
            SEQUENCE.fetch_add(1, Relaxed)
        );
        let draft = self.folder.join(format!("{UNFINISHED}{name}"));
        let mut bundle = self.folder.join(format!("{PREFIX}{name}"));
        let save = |&(file, bytes): &(&str, &[u8])| {
            let mut file = File::create_new(draft.join(file))?;
            restrict(is_private.then_some(&file), 0o600)?;
            relight_sys::resize(&file, bytes.len())?;
            file.write_all(bytes).and_then(|()| file.sync_all())
        };
        fs::create_dir_all(&draft)?;
        is_private
            .then(|| File::open(&draft))
            .transpose()
            .and_then(|folder| restrict(folder.as_ref(), 0o700))
            .and_then(|()| [(REPORT, report)].iter().chain(files).try_for_each(save))
            .and_then(|()| fs::rename(&draft, &bundle))
            .inspect_err(|_| remove(&draft))?;
        if let Some(earlier) = earlier {
            remove(earlier);
            bundle = fs::rename(&bundle, earlier).map_or(bundle, |()| earlier.into());
        }
        self.prune(&bundle);
        Ok(bundle)
    }

    /// The folder of a bundle of any kind, and its report, given either.
    pub(crate) fn read_report(path: &Path) -> Result<(PathBuf, serde_json::Value)> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let file = if path.is_dir() { path.join(REPORT) } else { path.to_owned() };
        let name = file.display();
        let bytes = Incidents::read_up_to(&file, LONGEST_REPORT + 1)?;
        if bytes.len() as u64 > LONGEST_REPORT {
            return Error::invalid(format!(
                "{name} is over 16 MiB, so no incident; check the path"
            ));
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let Versioned { format } =
            serde_json::from_slice(text).map_err(|it| damaged(&file, &it))?;
        if format != FORMAT {
            return Error::invalid(format!(
                "{name} is of format {format}, not {FORMAT}; upgrade relight"
            ));
        }
        let report = serde_json::from_slice(text).map_err(|it| damaged(&file, &it))?;
        Ok((file.parent().unwrap_or(path).to_owned(), report))
    }

    pub(crate) fn read_up_to(path: &Path, most: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut read = || match path.metadata()?.is_file() {
            true => File::open(path)?.take(most).read_to_end(&mut bytes),
            false => Err(io::Error::other("it is not a regular file")),
        };
        read().map_err(Error::system(format!("read {}", path.display())))?;
        Ok(bytes)
    }

    fn prune(&self, newest: &Path) {
        let mut bundles = self.bundles().unwrap_or_default();
        bundles.retain(|bundle| bundle != newest);
        bundles.iter().rev().skip(self.most_bundles - 1).for_each(|old| remove(old));
        // Drafts of a process that died while writing.
        for draft in self.named(UNFINISHED).unwrap_or_default() {
            let age =
                draft.metadata().and_then(|it| it.modified()).ok().and_then(|at| at.elapsed().ok());
            if age.is_some_and(|age| age > Duration::from_secs(3600)) {
                remove(&draft);
            }
        }
    }
}

/// For the drop-in's saved launches.
#[cfg(feature = "dropin")]
impl Incidents {
    pub(crate) const FORMAT: u32 = FORMAT;
    pub(crate) const INPUT: &str = INPUT;
    pub(crate) const IMAGE: &str = IMAGE;
}

fn damaged(file: &Path, error: &serde_json::Error) -> Error {
    let name = file.display();
    Error::Invalid(format!("{name} is not an incident ({error}); check the path, or copy it again"))
}

#[cfg(unix)]
fn restrict(file: Option<&File>, mode: u32) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    file.map_or(Ok(()), |file| file.set_permissions(fs::Permissions::from_mode(mode)))
}

/// Only Linux has the drop-in, whose bundles are private.
#[cfg(not(unix))]
fn restrict(_: Option<&File>, _: u32) -> io::Result<()> {
    Ok(())
}

/// Removes only what relight wrote, and so leaves any notes that someone has added.
fn remove(bundle: &Path) {
    let _ = [REPORT, INPUT, IMAGE].map(|file| fs::remove_file(bundle.join(file)));
    let _ = fs::remove_dir(bundle);
}

impl Incident {
    /// Reads a bundle, given its folder or its `incident.json`.
    ///
    /// # Errors
    /// If it cannot be read, is over 16 MiB, is damaged, or is of a later format.
    pub fn read(path: impl AsRef<Path>) -> Result<Incident> {
        let (bundle, report) = Incidents::read_report(path.as_ref())?;
        if report["kind"] == "launch" {
            let name = bundle.display();
            return Error::invalid(format!(
                "{name} is a saved launch; give it to `relight replay`"
            ));
        }
        let read =
            Incident::deserialize(report).map_err(|it| damaged(&bundle.join(REPORT), &it))?;
        Ok(Incident { bundle, ..read })
    }

    /// The job's input, as far as it was saved, or `None` if it had none.
    ///
    /// # Errors
    /// If `input.bin` cannot be read, or is not of the length that was saved.
    pub fn input(&self) -> Result<Option<Vec<u8>>> {
        if self.input_bytes.is_none() {
            return Ok(None);
        }
        let (file, saved) = (self.bundle.join(INPUT), self.saved_input_bytes);
        match Incidents::read_up_to(&file, saved.saturating_add(1))? {
            bytes if bytes.len() as u64 == saved => Ok(Some(bytes)),
            _ => Error::invalid(format!(
                "{} does not have the {saved} bytes that were saved; copy the bundle again",
                file.display()
            )),
        }
    }
}
