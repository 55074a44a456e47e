//! A launch that was saved for `relight replay`. It is an incident bundle of its own kind: a folder
//! with the report, the kernel's image, and the saved parts of memory one after another.
#![allow(missing_docs, clippy::missing_errors_doc)]

use super::{Assertion, Launch, Shape};
use crate::{Code, Error, Incidents, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

const KIND: &str = "launch";

/// No address is this high, so no sum of two overflows.
const END_OF_ADDRESSES: u64 = 1 << 57;

/// Memory that a replay must have at its old addresses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    pub addresses: Range<u64>,
    pub pinned: bool,
}

/// What `incident.json` has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedLaunch {
    pub relight_version: String,
    pub simulated: bool,
    pub code: Code,
    /// For a kernel that was killed, how long that was after its launch.
    pub killed_after: Option<Duration>,
    pub assertion: Option<Assertion>,
    pub culprit: Launch,
    /// The kernel's name in its image.
    pub symbol: String,
    pub shape: Shape,
    pub arguments: Vec<Vec<u8>>,
    pub regions: Vec<Region>,
    /// The parts of those whose bytes are saved.
    pub saved: Vec<Range<u64>>,
    /// Whether that is all the memory which the arguments lead to.
    pub is_whole: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Seal {
    bytes: u64,
    crc32: u32,
}

impl Seal {
    fn of(file: &[u8]) -> Seal {
        Seal { bytes: file.len() as u64, crc32: crc32fast::hash(file) }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    kind: String,
    unix_millis: u64,
    image: Seal,
    input: Seal,
    #[serde(flatten)]
    launch: SavedLaunch,
}

#[derive(Clone, Debug)]
pub struct Bundle {
    pub launch: SavedLaunch,
    pub image: Vec<u8>,
    pub input: Vec<u8>,
}

impl SavedLaunch {
    /// What is wrong with the memory that it describes, of which `input_bytes` are saved.
    fn flaw(&self, input_bytes: u64) -> Option<&'static str> {
        let is_sound = |it: &Range<u64>| it.start < it.end && it.end <= END_OF_ADDRESSES;
        let is_placed = |part: &Range<u64>| {
            let mut regions = self.regions.iter().map(|region| &region.addresses);
            is_sound(part) && regions.any(|it| it.start <= part.start && part.end <= it.end)
        };
        let length = |sum: u64, part: &Range<u64>| sum.saturating_add(part.end - part.start);
        if !(self.regions.iter().all(|it| is_sound(&it.addresses))
            && self.saved.iter().all(is_placed))
        {
            Some("its addresses make no sense")
        } else if self.saved.iter().fold(0, length) != input_bytes {
            Some("its parts of memory do not add up")
        } else {
            self.symbol.contains('\0').then_some("its kernel's name has a NUL")
        }
    }
}

impl Bundle {
    /// Writes it so that only its owner can read it. It takes the place of an `earlier` bundle.
    pub fn write(&self, incidents: &Incidents, earlier: Option<&Path>) -> std::io::Result<PathBuf> {
        let unix_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let report = serde_json::to_vec_pretty(&Stored {
            format: Incidents::FORMAT,
            kind: KIND.into(),
            unix_millis,
            image: Seal::of(&self.image),
            input: Seal::of(&self.input),
            launch: self.launch.clone(),
        })?;
        let files = [(Incidents::IMAGE, &*self.image), (Incidents::INPUT, &*self.input)];
        incidents.write_files(unix_millis, &report, &files, true, earlier)
    }

    /// Reads a bundle, given its folder or its `incident.json`.
    pub fn read(path: &Path) -> Result<Bundle> {
        let (folder, report) = Incidents::read_report(path)?;
        let damaged = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!(
                "{} is damaged ({why}); copy the bundle again",
                folder.display()
            ))
        };
        if report["kind"] != KIND {
            return Error::invalid(format!(
                "{} has no saved launch; `relight run --incidents DIR` makes bundles that have",
                folder.display()
            ));
        }
        let stored = Stored::deserialize(report).map_err(|error| damaged(&error))?;
        if let Some(flaw) = stored.launch.flaw(stored.input.bytes) {
            return Err(damaged(&flaw));
        }
        let read = |name: &str, seal: Seal| {
            let bytes = Incidents::read_up_to(&folder.join(name), seal.bytes.saturating_add(1))?;
            match Seal::of(&bytes) {
                found if found == seal => Ok(bytes),
                found if found.bytes < seal.bytes => Err(damaged(&format!("{name} is truncated"))),
                _ => Err(damaged(&format!("{name} is not as it was saved"))),
            }
        };
        let (image, input) =
            (read(Incidents::IMAGE, stored.image)?, read(Incidents::INPUT, stored.input)?);
        Ok(Bundle { launch: stored.launch, image, input })
    }

    /// Each saved part's address and bytes.
    pub fn parts(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut rest = &*self.input;
        self.launch.saved.iter().map_while(move |part| {
            let bytes;
            (bytes, rest) = rest.split_at_checked(part.end.checked_sub(part.start)? as usize)?;
            Some((part.start, bytes))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn bundle() -> Bundle {
        let launch = SavedLaunch {
            relight_version: "0.1.0".into(),
            simulated: true,
            code: Code::ILLEGAL_ADDRESS,
            killed_after: None,
            assertion: None,
            culprit: Launch::default(),
            symbol: "kernel".into(),
            shape: Shape::new([1; 3], [1; 3], 0),
            arguments: vec![vec![1; 8]],
            regions: vec![Region { addresses: 4096..8192, pinned: false }],
            saved: vec![4096..4100, 5000..5002],
            is_whole: false,
        };
        Bundle { launch, image: b"image".into(), input: b"abcdef".into() }
    }

    proptest! {
        #[test]
        fn a_damaged_bundle_is_refused_or_still_makes_sense(
            file in 0..3usize,
            edits in prop::collection::vec((any::<prop::sample::Index>(), 0..14usize), 1..4),
        ) {
            let folder = tempfile::tempdir().unwrap();
            let path = bundle().write(&Incidents::new(folder.path()), None).unwrap();
            let file = path.join(["incident.json", "image.bin", "input.bin"][file]);
            let mut bytes = std::fs::read(&file).unwrap();
            for (at, edit) in edits {
                let at = at.index(bytes.len() + 1);
                match b"0179-e\"[}\0\xff".get(edit) {
                    Some(&byte) => _ = bytes.splice(at..(at + 1).min(bytes.len()), [byte]),
                    None if edit == 11 => bytes.truncate(at),
                    None => _ = bytes.splice(at..at, *b"999999999999999"),
                }
            }
            std::fs::write(&file, bytes).unwrap();
            match Bundle::read(&path) {
                Err(error) => prop_assert!(error.to_string().contains(path.to_str().unwrap())),
                Ok(read) => {
                    prop_assert_eq!((&read.image, &read.input), (&bundle().image, &bundle().input));
                    prop_assert_eq!(read.parts().map(|it| it.1.len()).sum::<usize>(), 6);
                }
            }
        }
    }
}
