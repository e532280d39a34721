//! What launchers, containers and log collectors put before each line of a program's output.

use regex::Regex;

/// A line's margin, and what the program printed. One of an unknown form stays with the text.
pub fn split(line: &str) -> (&str, &str) {
    let margin = regex!(
        r#"(?x-u) ^
        # Docker's JSON file; srun; Compose; pdsh; a Docker build; Kaggle
        (?: \{"log":\ ?" | \ *\d+:(?:\ |$) | [a-z][\w.-]*\ +\|(?:\ |$) | [a-z][a-z-]*\d[\d-]*:(?:\ |$)
          | \#\d+\ \d+\.\d+\ ? | \d+\.\ds\ \d+\ ? )?
        (?:
          (?: # A time, and what syslog or Kubernetes puts after it
              (?:[A-Z]{4,8}\ +)? \[? (?:[A-Z][a-z]{2}\ +\d+\ |[\d/-]{5,10}(?:T|,?\ ))?
              \d\d:\d\d:\d\d (?:[.,]\d+)? (?:Z|\ UTC|[+-]\d\d:?\d\d)? \]?
              (?: \ [\w.-]+\ [\w.-]+\[\d+\]: | \ std(?:err|out)\ [FP] )?
              # A rank, a pod or a process
            | \[(?:rank|default)\d+\]:? | \[\d+,\d+\]<std(?:err|out)>: | \[pod/[\w./-]+\]
            | \([\w.]*\ ?pid=\d+[\w\ ,.=]*\)
              # The stream, as a program that runs another may name it
            | (?i:error|std(?:err|out)): | \[(?i:std(?:err|out))\]
          ) \ ?
          # A logger's place, level and name
          (?: [\[{]?\w+\.py:\d+[\]}]\ ? )?
          (?: (?:[|-]\ )? (?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\ +[|-]\ ? (?:[\w.]+\ \|\ ?)? )?
        )*"#
    );
    line.split_at(margin.find(line).map_or(0, |margin| margin.end()))
}

/// Whether this is the rest of a JSON record whose text ended with its line feed.
pub fn is_end_of_record(line: &str) -> bool {
    regex!(r#"^"(?:, ?"\w+": ?"[^"]*")+\}$"#).is_match(line)
}

/// The tags by which a line tells which process printed it.
pub struct Speaker<'a> {
    tags: Vec<(&'static Regex, &'a str)>,
}

impl<'a> Speaker<'a> {
    pub fn of(line: &'a str) -> Self {
        let kinds = [
            regex!(r"\[rank[0-9]+\]"),
            regex!(r"\[default[0-9]+\]"),
            regex!(r"\((?-u:[\w.])* ?pid=[0-9]+"),
            regex!(r"\[[0-9]+,[0-9]+\]<"),
            regex!(r"^ *[0-9]+: "),
            regex!(r"^[a-z](?-u:[\w.-])* +\| "),
            regex!(r"^\[pod/[^\]]+\]"),
        ];
        let last = |kind: &'static Regex| Some((kind, kind.find_iter(line).last()?.as_str()));
        Self {
            tags: kinds.into_iter().filter_map(last).collect(),
        }
    }

    /// A line without tags may be anyone's.
    pub fn may_have_printed(&self, line: &str) -> bool {
        (self.tags.iter()).all(|(kind, own)| {
            !kind.is_match(line) || kind.find_iter(line).any(|tag| tag.as_str() == *own)
        })
    }
}
