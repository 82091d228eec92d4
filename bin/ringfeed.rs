//! The `ringfeed` command.

fn main() -> std::process::ExitCode {
    ringfeed::cli::main(std::env::args_os()).into()
}
