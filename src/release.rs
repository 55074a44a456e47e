//! Finding a driver's release number in file names and banners.

use std::path::Path;

/// The version in the name of the file that `library` leads to, as in `libcuda.so.580.178.04`.
pub(crate) fn release_of(library: &Path) -> Option<String> {
    let target = library.canonicalize().ok()?;
    version_in(target.file_name()?.to_str()?.split_once(".so.")?.1)
}

/// The first word of the first line that looks like a driver's version. The open and the
/// proprietary modules word that line differently, and the next one has the compiler's version.
pub(crate) fn version_in(text: &str) -> Option<String> {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_version = |word: &&str| {
        word.split_once('.').is_some_and(|(branch, _)| branch.len() >= 3)
            && word.split('.').all(is_number)
    };
    text.lines().next()?.split_whitespace().find(is_version).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::version_in;

    #[test]
    fn versions_are_found_in_both_modules_banners() {
        let proprietary =
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.261.03  Sat Jun 14\n";
        let open = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.144  Release\r\n";
        assert_eq!(version_in(proprietary).as_deref(), Some("535.261.03"));
        assert_eq!(version_in(open).as_deref(), Some("570.144"));
        assert_eq!(version_in("NVRM version: none\nGCC version: 120.2.0"), None);
        assert_eq!(version_in("1.1"), None);
    }
}
