//! What a load test or a simulation found, and the forms in which it is given.

mod charts;
mod finding;
mod page;
mod parts;
mod perfetto;
mod record;
mod sample;
mod serving;
mod summary;
mod terminal;
mod units;

use std::{
    fs::{File, OpenOptions},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

pub(crate) use record::{Level, Record, Source, WorkerStart};
pub(crate) use sample::Sample;
use serde_json::json;
pub(crate) use serving::{Serving, Stack};
pub use summary::quantiles;
pub(crate) use summary::{Percentiles, Summary};

use crate::{
    failure::{Failure, Result},
    output::Output,
};

#[derive(clap::Args)]
pub(crate) struct ResultFlags {
    /// Write a report, as one HTML file
    #[arg(long, value_name = "F.html")]
    report: Option<PathBuf>,
    /// Write the run's record, with every request
    #[arg(long, value_name = "F.json")]
    record: Option<PathBuf>,
    /// Write the timelines, for ui.perfetto.dev
    #[arg(long, value_name = "F.json")]
    perfetto: Option<PathBuf>,
    /// Show this earlier record beside the run
    #[arg(long, value_name = "F.json")]
    compare: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Args {
    /// A record of `bench serve` or `simulate`
    #[arg(value_name = "RECORD")]
    run: PathBuf,
    #[command(flatten)]
    results: ResultFlags,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    let record = Record::read(&args.run)?;
    args.results.prepare()?.give(&record, output)
}

/// Makes every form of a record and drops it. Returns whether the record was accepted.
pub fn show_unseen(path: &Path) -> bool {
    Record::read(path).is_ok_and(|record| {
        drop((terminal::render(&[&record]), perfetto::trace(&record), finding::of(&record)));
        page::render(&[&record]).is_ok()
    })
}

/// Flags that have been checked, so that no run is lost to a wrong path.
pub(crate) struct Results<'a> {
    flags: &'a ResultFlags,
    other: Option<Record>,
}

impl ResultFlags {
    pub(crate) fn names_a_file(&self) -> bool {
        self.report.is_some() || self.record.is_some() || self.perfetto.is_some()
    }

    pub(crate) fn prepare(&self) -> Result<Results<'_>> {
        let other = self.compare.as_deref().map(Record::read).transpose()?;
        let paths = Vec::from_iter([&self.report, &self.record, &self.perfetto].into_iter().flatten());
        for (index, path) in paths.iter().enumerate() {
            if paths[..index].contains(path) {
                return Err(Failure::input(format!("{} is named for two results; give each its own", path.display())));
            }
            check_writable(path)?;
        }
        Ok(Results { flags: self, other })
    }
}

impl Results<'_> {
    /// Writes the files that were asked for.
    pub(crate) fn save(&self, record: &Record) -> Result<()> {
        let runs = Vec::from_iter([record].into_iter().chain(&self.other));
        if let Some(path) = &self.flags.record {
            write(path, |file| Ok(serde_json::to_writer(file, record)?))?;
        }
        if let Some(path) = &self.flags.report {
            write(path, |file| Ok(file.write_all(page::render(&runs)?.as_bytes())?))?;
        }
        if let Some(path) = &self.flags.perfetto {
            write(path, |file| Ok(serde_json::to_writer(file, &perfetto::trace(record))?))?;
        }
        Ok(())
    }

    pub(crate) fn give(&self, record: &Record, output: Output) -> Result<()> {
        self.save(record)?;
        let runs = Vec::from_iter([record].into_iter().chain(&self.other));
        let mut document = json!(record.summary);
        let Record { source, warm_up, levels, highest_rate, .. } = record;
        let more = [
            ("finding", json!(finding::of(record))),
            ("slowest_stage_shares", json!(parts::shares(record).map(parts::by_name))),
            ("source", json!(source)),
            ("token_bytes", json!(record.token_bytes)),
            ("warm_up", json!(warm_up)),
            ("levels", json!(levels)),
            ("highest_rate", json!(highest_rate)),
        ];
        more.into_iter().for_each(|(name, value)| document[name] = value);
        output.result(&document, &terminal::render(&runs))
    }
}

/// It leaves the file as it was.
pub fn check_writable(path: &Path) -> Result<()> {
    let existed = path.exists();
    let opened = OpenOptions::new().append(true).create(true).open(path);
    opened
        .map_err(|error| Failure::input(format!("{} cannot be written ({error}); check the path", path.display())))?;
    Ok(if existed { Ok(()) } else { std::fs::remove_file(path) }?)
}

pub fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let attempt = || {
        let mut file = BufWriter::new(File::create(path)?);
        fill(&mut file).and_then(|()| Ok(file.flush()?))
    };
    attempt().map_err(|why| Failure::runtime(format!("{} could not be written: {}", path.display(), why.message)))
}
