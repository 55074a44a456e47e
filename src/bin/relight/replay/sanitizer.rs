//! Reading the first bad access that compute-sanitizer reports.

use super::place::Place;

pub const COMMAND: [&str; 3] = ["compute-sanitizer", "--print-limit", "4"];

fn index(text: &str) -> Option<[u32; 3]> {
    let numbers = text.strip_prefix('(')?.strip_suffix(')')?.split(',').map(|it| it.parse().ok());
    numbers.collect::<Option<Vec<u32>>>()?.try_into().ok()
}

/// Its file is left out, since that comes without its folder.
pub(super) fn find_fault(printed: &str) -> Option<Place> {
    let lines: Vec<_> = printed.lines().map(|line| line.trim_start_matches(['=', ' '])).collect();
    lines.windows(2).find_map(|pair| {
        let (thread, block) =
            pair[1].trim_end().strip_prefix("by thread ")?.split_once(" in block ")?;
        let line = pair[0].rsplit_once(':').and_then(|it| it.1.trim().parse().ok());
        Some(Place { file: None, line, block: Some(index(block)?), thread: Some(index(thread)?) })
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_access_gives_its_thread_and_no_cut_makes_a_wrong_one() {
        let printed = "========= Invalid __global__ write of size 4 bytes\n\
                       =========     at fill(int *, long)+0xd0 in culprit.cu:5\n\
                       =========     by thread (40,0,0) in block (2,1,0)\n";
        let found = super::find_fault(printed).unwrap();
        assert_eq!(
            (found.line, found.block, found.thread),
            (Some(5), Some([2, 1, 0]), Some([40, 0, 0]))
        );
        assert!((0..printed.len() - 1).all(|end| super::find_fault(&printed[..end]).is_none()));
    }
}
