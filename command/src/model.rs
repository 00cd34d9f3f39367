//! Fetching a model's weights, with a progress bar.

use indicatif::{ProgressBar, ProgressStyle};
use kvfabric_engine::Checkpoint;

use crate::{failure::Result, output};

pub fn fetch_weights(checkpoint: &Checkpoint) -> Result<()> {
    let template = "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let mut bar: Option<ProgressBar> = None;
    checkpoint.fetch_weights(|progress| {
        bar.take_if(|bar| bar.message() != progress.file);
        let bar = bar.get_or_insert_with(|| {
            // The bar is drawn only on a terminal, so a log gets this line alone.
            let size = progress.total.map_or(String::new(), |total| format!(" ({})", output::size(total as usize)));
            output::progress(&format!("Downloading {}{size}", progress.file));
            ProgressBar::no_length().with_style(style.clone()).with_message(progress.file.to_owned())
        });
        bar.set_length(progress.total.unwrap_or(progress.done));
        bar.set_position(progress.done);
    })?;
    Ok(())
}
