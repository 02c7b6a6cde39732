//! Sizes, times and shares of a CPU read the same after they have been shown.
#![no_main]

use dago_common::units::{Cores, Size, Span};
use dago_fuzz::survives_showing;
use dago_jail::UidRange;

libfuzzer_sys::fuzz_target!(|text: &str| {
    survives_showing::<Size>(text);
    survives_showing::<Span>(text);
    survives_showing::<Cores>(text);
    survives_showing::<UidRange>(text);
});
