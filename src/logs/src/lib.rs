//! Reads a traceback, terminal output, a notebook or dmesg, and gives a verdict.
//!
//! The log streams through in blocks, so neither its size nor the length of a line matters:
//!
//! 1. `input` and `notebook` decode it, and `escapes` removes colours and entities.
//! 2. `skeleton` keeps only letters and digits, which wrapping and requoting leave alone, and
//!    `scan` searches them for all of `patterns` at once.
//! 3. Only around a match is the text itself read: `excerpt` and `margin` restore its lines for
//!    `quoted`, `traceback` and `assertion`.
//! 4. `cause` picks the first cause among the findings, and `report` words it.

/// A regular expression that is compiled on first use.
macro_rules! regex {
    ($pattern:expr) => {{
        static COMPILED: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
            regex::Regex::new($pattern).expect("the pattern is a literal that the tests compile")
        });
        &*COMPILED
    }};
}

mod assertion;
mod blocks;
mod cause;
mod error;
mod escapes;
mod excerpt;
mod finding;
mod hit;
mod input;
mod margin;
mod notebook;
mod patterns;
mod quoted;
mod report;
mod scan;
mod skeleton;
mod traceback;
mod xid;

use std::io::Read;

use cublame_blame::verdict::{Assertion, Verdict};
pub use error::LogError;

/// The verdict on a log. One that shows no CUDA failure has the diagnosis `none`.
pub fn explain(input: impl Read) -> Result<Verdict, LogError> {
    Ok(report::verdict(&scan::read(input)?))
}

/// The first device-side assert of a log, with the number of threads that printed it.
pub fn find_assertion(input: impl Read) -> Result<Option<Assertion>, LogError> {
    let evidence = scan::read(input)?;
    Ok(evidence.asserts.first().map(|seen| seen.assertion.clone()))
}
