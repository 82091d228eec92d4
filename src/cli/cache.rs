//! `ringfeed cache`.

use std::io::Write;
use std::path::PathBuf;

use bytesize::ByteSize;

use super::written_to_stdout;
use crate::error::Result;
use crate::storage::{Cache, Usage, check_is_cache, clear_cache};

#[derive(clap::Args)]
pub struct Arguments {
    /// The cache's folder [default: $RINGFEED_CACHE, or else ~/.cache/ringfeed]
    folder: Option<PathBuf>,
    /// Empty it first. Running programs keep their tokens, and fetch the rest again
    #[arg(long)]
    clear: bool,
    /// Print the sizes as JSON, in bytes
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if let Some(folder) = &arguments.folder {
        check_is_cache(folder)?;
    }
    let cache = Cache::open(arguments.folder.as_deref(), None)?;
    if arguments.clear {
        clear_cache(&cache)?;
    }
    let usage = Usage::of(&cache)?;
    let size = |bytes| ByteSize::b(bytes).display().si().to_string();
    let text = if arguments.json {
        serde_json::to_string(&usage).map_err(crate::error::Error::invalid)?
    } else {
        let parts = [
            ("remote files", usage.blocks),
            ("unpacked shards", usage.unpacked),
            ("indices", usage.indices),
            ("default limit of these", usage.limit),
            ("tokens", usage.tokens),
        ];
        let lines = parts.map(|(name, bytes)| format!("  {name:<24}{:>10}", size(bytes)));
        format!("{}\n{}", usage.folder.display(), lines.join("\n"))
    };
    written_to_stdout(writeln!(std::io::stdout(), "{text}"))
}
