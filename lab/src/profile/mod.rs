//! Profiles, which say how fast a worker is. `kvfabric profile` measures one, or prints a built-in one.

mod costs;
mod file;
mod flags;
mod gpu;
mod measure;
mod modelled;
mod sizes;

use std::path::PathBuf;

pub(crate) use costs::Costs;
pub(crate) use file::Batching;
use file::Profile;
use flags::ModelFlags;
pub(crate) use flags::{Hardware, HardwareFlags};
use gpu::Gpu;

use crate::{
    failure::Result,
    load::TargetFlags,
    output::Output,
    results::{check_writable, write},
};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(value_name = "F.json", required_unless_present = "show")]
    file: Option<PathBuf>,
    /// Measure nothing, and print this GPU's built-in profile. --model is then a config.json, a folder or a hub id
    #[arg(long, value_name = "a100|h100|h200|b200|mi300x", value_parser = Gpu::parse)]
    show: Option<&'static Gpu>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten, next_help_heading = "Measuring")]
    measure: measure::Flags,
    #[command(flatten)]
    target: TargetFlags,
}

pub fn run(args: Args, output: Output) -> Result<()> {
    args.file.as_deref().map(check_writable).transpose()?;
    let profile = match args.show {
        Some(gpu) => {
            let model = args.model.open(args.target.model.as_ref().map(AsRef::as_ref))?;
            modelled::profile(&model, gpu, args.model.tp)?
        }
        None => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(measure::profile(&args.target, &args.measure, &args.model))?
        }
    };
    let document = serde_json::to_string_pretty(&profile)? + "\n";
    let Some(path) = &args.file else { return output.result(&profile, &document) };
    write(path, |file| Ok(std::io::Write::write_all(file, document.as_bytes())?))?;
    output.result(&profile, &format!("Wrote {}: {}", path.display(), profile.describe(args.measure.prompt_tokens)))
}
