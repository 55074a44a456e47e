//! As much reading of a module as the simulator needs. It assembles nothing.

use relight_sys::Code;
use std::ffi::CStr;

/// Copies an image, finding its end as the driver does: by trusting it.
///
/// # Safety
/// `start` must point to PTX that ends in NUL, or to a whole cubin or fatbin.
pub(crate) unsafe fn copy_image(start: *const u8) -> Vec<u8> {
    // SAFETY: passed on to the caller. PTX cannot begin with the first byte of either format.
    unsafe {
        let wide = |at| start.add(at).cast::<u64>().read_unaligned() as usize;
        let narrow = |at| usize::from(start.add(at).cast::<u16>().read_unaligned());
        let length = match *start {
            0x7F => (wide(40) + narrow(58) * narrow(60)).max(wide(32) + narrow(54) * narrow(56)),
            0x50 => narrow(6) + wide(8),
            _ => CStr::from_ptr(start.cast()).count_bytes(),
        };
        std::slice::from_raw_parts(start, length).to_vec()
    }
}

fn is_binary(image: &[u8]) -> bool {
    matches!(image.first(), Some(0x7F | 0x50))
}

/// The words of PTX, without comments and punctuation. A binary has none.
fn words(image: &[u8]) -> Vec<&str> {
    let text = str::from_utf8(image).ok().filter(|_| !is_binary(image)).unwrap_or_default();
    let code = text.lines().map(|line| line.split_once("//").map_or(line, |(code, _)| code));
    code.flat_map(|line| line.split([' ', '\t', '(', ')', ',', ';']))
        .filter(|it| !it.is_empty())
        .collect()
}

/// The code and the log of a module that does not load.
pub(crate) fn check(image: &[u8]) -> Result<(), (Code, &'static str)> {
    let words = words(image);
    let count = |brace| words.iter().map(|word| word.matches(brace).count()).sum::<usize>();
    let target = words.windows(2).find(|pair| pair[0] == ".target").and_then(|pair| {
        pair[1].strip_prefix("sm_")?.trim_end_matches(char::is_alphabetic).parse::<u32>().ok()
    });
    match target {
        _ if is_binary(image) => Ok(()),
        _ if !image.is_ascii() => {
            Err((Code::INVALID_PTX, "simulated ptxas: fatal: a character is not ASCII"))
        }
        None => Err((Code::INVALID_PTX, "simulated ptxas: fatal: there is no .target")),
        Some(91..) => {
            Err((Code::INVALID_PTX, "simulated ptxas: fatal: the .target is above sm_90"))
        }
        _ if count('{') != count('}') => {
            Err((Code::INVALID_PTX, "simulated ptxas: fatal: syntax error"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn has_kernel(image: &[u8], name: &str) -> bool {
    let in_table = [b"\0", name.as_bytes(), b"\0"].concat();
    words(image).windows(2).any(|pair| pair == [".entry", name])
        || is_binary(image) && image.windows(in_table.len()).any(|bytes| bytes == in_table)
}

/// The name and size of each variable declared as `.global .align N .TYPE name[count]`.
pub(crate) fn globals(image: &[u8]) -> Vec<(String, usize)> {
    let declared = |words: &[&str]| {
        let [".global" | ".const", ".align", _, kind, name] = words else { return None };
        let bits: usize = kind.get(2..)?.parse().ok()?;
        let (name, count) = name.split_once('[').unwrap_or((name, "1]"));
        Some((name.to_string(), (bits / 8).checked_mul(count.strip_suffix(']')?.parse().ok()?)?))
    };
    words(image).windows(5).filter_map(declared).collect()
}

/// Whether `variable` is declared with a device function as its initial value.
pub(crate) fn points_to_function(image: &[u8], variable: &str) -> bool {
    let words = words(image);
    let is_function = |name| words.windows(2).any(|pair| pair == [".func", name]);
    words.windows(3).any(|it| it[..2] == [variable, "="] && is_function(it[2]))
}
