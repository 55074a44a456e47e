//! What a core dump and the sanitizer can each say of a fault.

/// Where in a kernel a fault was.
#[derive(Debug, Default, PartialEq, serde::Serialize)]
pub struct Place {
    pub file: Option<String>,
    pub line: Option<u64>,
    pub block: Option<[u32; 3]>,
    pub thread: Option<[u32; 3]>,
}
