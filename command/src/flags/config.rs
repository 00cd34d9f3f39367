//! The cluster's configuration file, whose keys are the flags of `worker`, `router` and `store`.
//!
//! It becomes arguments, so that a value means the same and is checked the same wherever it was written.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    ops::Range,
    path::{Path, PathBuf},
};

use clap::{Arg, Command, error::ErrorKind, parser::ValueSource};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::{
    failure::{Failure, Result},
    text_file,
};

const VERSION: &str = "1";
/// The flags whose entries may be `file:PATH`.
const LISTS: [&str; 4] = ["workers", "vllm-prefill", "vllm-decode", "store"];
const SECTIONS: [&str; 3] = ["worker", "router", "store"];

/// Adds what `--config` names to the arguments, except for flags that they have already.
pub fn expand(program: Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let given = program.clone().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let Some((name, given)) = given.as_ref().and_then(|given| given.subcommand()) else { return Ok(arguments) };
    let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") else { return Ok(arguments) };

    let text = text_file::read(path, "configuration file", 1 << 20)?;
    let file = File { path, text: &text, program: &program };
    let overridden = |id: &str| matches!(given.value_source(id), Some(ValueSource::CommandLine));
    arguments.extend(file.arguments(name)?.into_iter().filter(|(id, _)| !overridden(id)).flat_map(|(_, flags)| flags));
    Ok(arguments)
}

struct File<'a> {
    path: &'a Path,
    text: &'a str,
    program: &'a Command,
}

impl File<'_> {
    /// By the flag's id. Every key is checked, whichever command it is for.
    fn arguments(&self, command: &str) -> Result<BTreeMap<String, Vec<OsString>>> {
        let malformed = |error: toml::de::Error| self.fault(error.span().unwrap_or(0..0), error.message());
        let top = DeTable::parse(self.text).map_err(malformed)?.into_inner();
        // The version comes first, since a later one may have keys that this one refuses.
        if let Some(version) = top.get("version").filter(|version| &self.text[version.span()] != VERSION) {
            return Err(self.fault(version.span(), &format!("this program reads only version {VERSION}; upgrade it")));
        }
        let (mut shared, mut own) = (Vec::new(), Vec::new());
        for (key, value) in top.iter().filter(|(key, _)| key.get_ref() != "version") {
            match (SECTIONS.iter().find(|section| key.get_ref() == *section), value.get_ref()) {
                (Some(section), DeValue::Table(table)) => own.extend(table.iter().map(|entry| (vec![*section], entry))),
                (None, DeValue::Table(_)) => {
                    return Err(self.fault(
                        key.span(),
                        &format!("there is no section [{key}]; use [worker], [router] or [store]"),
                    ));
                }
                _ => shared.push((SECTIONS.to_vec(), (key, value))),
            }
        }

        let mut arguments = BTreeMap::new();
        for (sections, (key, value)) in shared.into_iter().chain(own) {
            let long = key.get_ref().replace('_', "-");
            let owners: Vec<_> = sections.iter().filter_map(|section| self.flag(section, &long)).collect();
            if owners.is_empty() {
                let sections = sections.join(" or ");
                return Err(self.fault(key.span(), &format!("{sections} has no setting {long:?}; see its --help")));
            }
            for (owner, flag) in owners {
                let flags = self.check(owner, self.words(flag, &long, value)?, value.span())?;
                arguments.extend((owner.get_name() == command).then(|| (flag.get_id().to_string(), flags)));
            }
        }
        Ok(arguments)
    }

    fn flag(&self, command: &str, long: &str) -> Option<(&Command, &Arg)> {
        let command = self.program.find_subcommand(command).filter(|_| long != "config")?;
        Some((command, command.get_arguments().find(|flag| flag.get_long() == Some(long))?))
    }

    fn words(&self, flag: &Arg, long: &str, value: &Spanned<DeValue<'_>>) -> Result<Vec<OsString>> {
        let text: OsString = match (value.get_ref(), flag.get_action().takes_values()) {
            (DeValue::Boolean(on), false) => return Ok(Vec::from_iter(on.then(|| format!("--{long}").into()))),
            (_, false) => return Err(self.fault(value.span(), &format!("{long} must be true or false"))),
            (DeValue::Array(items), _) => {
                let words: Result<Vec<_>> = items.iter().map(|item| self.words(flag, long, item)).collect();
                return Ok(words?.concat());
            }
            (DeValue::String(text), _) => {
                // A path counts from the file's folder, wherever the program is started.
                let beside = |path: &str| self.path.with_file_name("").join(path);
                let list = text.strip_prefix("file:").filter(|path| path.parse::<u16>().is_err());
                match list {
                    Some(path) if LISTS.contains(&long) => {
                        OsString::from_iter(["file:".into(), beside(path).into_os_string()])
                    }
                    _ if long.ends_with("-file")
                        || ["disk", "dax"].contains(&long)
                        || long == "model" && beside(text).is_dir() =>
                    {
                        beside(text).into()
                    }
                    _ => (**text).into(),
                }
            }
            (DeValue::Integer(_) | DeValue::Float(_), _) => self.text[value.span()].replace('_', "").into(),
            _ => return Err(self.fault(value.span(), &format!("{long} must be a text, a number or a list of those"))),
        };
        Ok(vec![OsString::from_iter([format!("--{long}=").into(), text])])
    }

    fn check(&self, command: &Command, flags: Vec<OsString>, span: Range<usize>) -> Result<Vec<OsString>> {
        match command.clone().no_binary_name(true).try_get_matches_from(&flags) {
            Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
                Err(self.fault(span, &Failure::usage(&error).message))
            }
            _ => Ok(flags),
        }
    }

    fn fault(&self, span: Range<usize>, what: &str) -> Failure {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        Failure::input(format!("{}, line {line}: {}", self.path.display(), what.trim().replace('\n', "; ")))
    }
}
