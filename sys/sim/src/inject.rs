//! Making calls fail, or not return.

use relight_sys::Code;

/// A rule for failing calls: by default the next call of any function, once.
#[derive(Clone, Debug)]
#[must_use = "pass it to `Sim::inject`"]
pub struct Injection {
    effect: Effect,
    function: Option<String>,
    skip: u64,
    times: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    Fail(Code),
    Hang,
    /// A hang that ends when the copy is cut off.
    Stall,
    Crash,
}

impl Injection {
    /// Returns `code`.
    pub fn new(code: Code) -> Injection {
        Injection { effect: Effect::Fail(code), function: None, skip: 0, times: 1 }
    }

    /// Only from this function, by its exact name.
    pub fn at(self, function: &str) -> Injection {
        Injection { function: Some(function.into()), ..self }
    }

    /// Lets this many calls pass first.
    pub fn after(self, skip: u64) -> Injection {
        Injection { skip, ..self }
    }

    /// Fails this many calls in a row.
    pub fn times(self, times: u64) -> Injection {
        Injection { times, ..self }
    }

    /// Fails every call from then on.
    pub fn forever(self) -> Injection {
        self.times(u64::MAX)
    }

    pub(crate) fn parse(rule: &str, is_function: fn(&str) -> bool) -> Result<Injection, String> {
        let wrong = || format!("RELIGHT_SIM_FAIL has {rule:?}; write it like cuInit=803");
        let (which, effect) = rule.split_once('=').ok_or_else(wrong)?;
        let any = Injection::new(Code::UNKNOWN);
        let calls = match which.parse() {
            Ok(skip) => any.after(skip),
            Err(_) if is_function(which) => any.at(which).forever(),
            Err(_) => return Err(wrong()),
        };
        let effect = match effect {
            "hang" => Effect::Hang,
            "stall" => Effect::Stall,
            "crash" => Effect::Crash,
            number => Effect::Fail(Code(number.parse().map_err(|_| wrong())?)),
        };
        Ok(Injection { effect, ..calls })
    }

    /// Counts a call, and says what to do to it.
    pub(crate) fn strike(&mut self, function: &str) -> Option<Effect> {
        if self.function.as_ref().is_some_and(|only| only != function) {
            return None;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return None;
        }
        self.times = self.times.checked_sub(1)?;
        Some(self.effect)
    }
}
