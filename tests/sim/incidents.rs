//! Incident bundles.

use crate::Lab;
use crate::supervisor::supervise;
use proptest::prelude::*;
use relight::{Action, Code, Failure, Incident, Incidents, Job, Policy, Supervisor};
use std::path::PathBuf;
use support::common::*;

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/incident-format-1");

fn blamed(supervisor: &Supervisor<Kit>, job: &Job<'_>) -> Option<PathBuf> {
    match supervisor.run_job(job, |_, kit| kit.fault()) {
        Err(Failure::Blamed { incident, .. }) => incident,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_bundle_has_the_fault_the_ledger_the_recovery_and_the_input() {
    let (lab, folder) = (Lab::new(), tempfile::tempdir().unwrap());
    let incidents = Incidents::new(folder.path().join("new folder, é"));
    let supervisor = supervise(&lab, Policy::new().incidents(incidents.clone()));
    let name = "../\"quoted\"\n$(name)\0";
    let bundle = blamed(&supervisor, &Job::new(name).input(b"\0\xFFraw")).unwrap();
    assert_eq!(incidents.list().unwrap(), std::slice::from_ref(&bundle));
    let incident = Incident::read(&bundle).unwrap();
    assert_eq!((&*incident.job, incident.input().unwrap().unwrap()), (name, b"\0\xFFraw".to_vec()));
    let fault = incident.fault.unwrap();
    assert_eq!((fault.code, &*fault.suspects[0].kernel), (Some(Code::ILLEGAL_ADDRESS), "work_put"));
    assert!(
        incident.simulated && fault.driver_log.is_some() && incident.ledger.objects["module"] == 3
    );
    assert!(incident.recovery.iter().any(|step| step.name == "canary"));
    assert_eq!(incident.verdict.unwrap().action, Action::Continue);
}

#[test]
fn bundles_are_capped_in_size_and_number_and_other_files_are_left() {
    let (lab, folder) = (Lab::new(), tempfile::tempdir().unwrap());
    std::fs::create_dir(folder.path().join("incident-notes")).unwrap();
    let incidents = Incidents::new(folder.path()).most_bundles(2).most_input_bytes(3);
    let supervisor = supervise(&lab, Policy::new().incidents(incidents.clone()));
    let bundles: Vec<_> =
        (0..4).map(|_| blamed(&supervisor, &Job::new("").input(b"abcdef")).unwrap()).collect();
    assert_eq!(incidents.list().unwrap(), bundles[2..]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    let incident = Incident::read(bundles[3].join("incident.json")).unwrap();
    assert_eq!(
        (incident.input_bytes, incident.input().unwrap().unwrap()),
        (Some(6), b"abc".to_vec())
    );
}

#[test]
fn a_folder_that_cannot_be_written_does_not_hide_the_failure() {
    let lab = Lab::new();
    let supervisor =
        supervise(&lab, Policy::new().incidents(Incidents::new("/dev/null/incidents")));
    assert_eq!(blamed(&supervisor, &Job::new("")), None);
    assert_has(&supervisor.control().counters().problems[0], "bundle in /dev/null/incidents");
}

#[test]
fn a_pruned_bundle_keeps_its_note_and_is_neither_listed_nor_counted() {
    let (lab, folder) = (Lab::new(), tempfile::tempdir().unwrap());
    let incidents = Incidents::new(folder.path()).most_bundles(2);
    let supervisor = supervise(&lab, Policy::new().incidents(incidents.clone()));
    let add = |_| blamed(&supervisor, &Job::new("")).unwrap();
    let note = add(0).join("note.txt");
    std::fs::write(&note, "mine").unwrap();
    let later: Vec<_> = (0..3).map(add).collect();
    assert_eq!((incidents.list().unwrap(), note.exists()), (later[1..].to_vec(), true));
}

#[test]
fn input_of_another_length_than_was_saved_is_an_error() {
    let (lab, folder) = (Lab::new(), tempfile::tempdir().unwrap());
    let supervisor = supervise(&lab, Policy::new().incidents(Incidents::new(folder.path())));
    let bundle = blamed(&supervisor, &Job::new("").input(b"abc")).unwrap();
    for changed in ["ab", "abcd"] {
        std::fs::write(bundle.join("input.bin"), changed).unwrap();
        assert_invalid(Incident::read(&bundle).unwrap().input(), "the 3 bytes that were saved");
    }
}

#[test]
fn a_stored_bundle_of_format_1_opens_whole() {
    let incident = Incident::read(FORMAT_1).unwrap();
    let stored = std::fs::read(format!("{FORMAT_1}/incident.json")).unwrap();
    assert_eq!(
        serde_json::to_value(&incident).unwrap(),
        serde_json::from_slice::<serde_json::Value>(&stored).unwrap()
    );
    assert_eq!(incident.input().unwrap().unwrap().len() as u64, incident.saved_input_bytes);
}

fn read_bytes(bytes: impl AsRef<[u8]>) -> relight::Result<Incident> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Incident::read(&file)
}

#[test]
fn an_edited_bundle_opens_and_a_foreign_file_is_refused() {
    let text = std::fs::read_to_string(format!("{FORMAT_1}/incident.json")).unwrap();
    assert_eq!(read_bytes(format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap().format, 1);
    assert_invalid(read_bytes(r#"{"format": 2}"#), "format 2, not 1; upgrade");
    assert_invalid(read_bytes(""), "not an incident");
    assert_invalid(read_bytes(vec![b' '; 17 << 20]), "over 16 MiB");
    assert_has(Incident::read("/dev/zero").unwrap_err(), "not a regular file");
}

proptest! {
    #[test]
    fn a_damaged_bundle_is_read_or_refused(
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"09-e\"{}[],:n \xFF"[..])), 1..4),
    ) {
        let mut bytes = std::fs::read(format!("{FORMAT_1}/incident.json")).unwrap();
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        let read = read_bytes(bytes).map(|incident| incident.format);
        prop_assert!(matches!(read, Ok(1) | Err(relight::Error::Invalid(_))), "{read:?}");
    }
}
