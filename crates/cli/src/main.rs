//! The `tokenmill` command.

use std::process::ExitCode;

/// glibc's heap grows without end when adapters come and go between small things that stay.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    tokenmill::run_command(std::env::args_os().collect())
}
