//! Starting the ranks of one host, through `mpirun`.

use std::ffi::OsString;
use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::link::Link;
use super::{FailurePolicy, Ranks, confine};

pub const RANK_ENDED: &str = "one has died; mpirun's lines on standard error say which, and how";
const POLL: Duration = Duration::from_millis(50);
/// How long ranks get to end by themselves once their engine has hung up.
const GRACE: Duration = Duration::from_secs(2);

impl Ranks {
    /// Runs `command` as each of `size` ranks. It gets one more word, the socket that the first must connect to.
    ///
    /// The others may connect after it, to see the engine hang up.
    pub fn launch(size: usize, command: &[OsString], policy: FailurePolicy, allow_unconfined: bool) -> Result<Self> {
        let folder = private_folder()?;
        let session = private_folder()?;
        let path = folder.path().join("ranks");
        let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let mpirun = || {
            let mut mpirun = Command::new("mpirun");
            // The ranks divide the cores themselves, and talk through shared memory alone.
            mpirun.args(["--bind-to", "none", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]);
            // A cluster's job has a slot for the server, and none for its ranks.
            mpirun.args(["--mca", "ras", "^slurm,tm,lsf,gridengine", "--mca", "plm", "^slurm,tm,lsf"]);
            mpirun.arg("--allow-run-as-root");
            mpirun.args(["--host", &format!("localhost:{size}"), "-n", &size.to_string()]).args(command).arg(&path);
            // Two that start at once would race to make the usual one. It removes this one, even if we are killed.
            mpirun.env("OMPI_MCA_orte_top_session_dir", session.path());
            // Ctrl-C is for the engine, which first lets its requests finish.
            mpirun.process_group(0).stdin(Stdio::null()).stdout(std::io::stderr());
            mpirun
        };
        let mut child = match confine::confine(&mut mpirun()).spawn() {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                ensure!(
                    allow_unconfined,
                    "mpirun would take orders on every address, since it cannot have a network of its own ({error}); \
                     allow user namespaces, or pass --allow-unconfined-mpirun on a network that you trust"
                );
                tracing::warn!("mpirun listens on every address, since it cannot have a network of its own: {error}");
                mpirun().spawn()
            }
            spawned => spawned,
        }
        .context("cannot run mpirun, which --tensor-parallel-size needs; install Open MPI (apt install openmpi-bin)")?;

        let socket = accept(&listener, &mut child, policy.load_timeout())?;
        let link = Link::new(socket, FailurePolicy { on_end: || {}, ..policy });
        let watched = Arc::downgrade(&link);
        std::thread::Builder::new().name("mpirun".into()).spawn(move || {
            watch(child, &listener, &watched);
            drop(session);
            if let Some(link) = watched.upgrade() {
                link.mark_lost(RANK_ENDED);
                (policy.on_end)();
            }
        })?;
        Self::handshake(link)
    }
}

fn private_folder() -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix("tokenmill-").permissions(Permissions::from_mode(0o700)).tempdir();
    folder.context("cannot make a folder for the ranks")
}

fn accept(listener: &UnixListener, mpirun: &mut Child, timeout: Duration) -> Result<UnixStream> {
    listener.set_nonblocking(true)?;
    let began = Instant::now();
    loop {
        match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            accepted => return Ok(accepted?.0),
        }
        if let Some(status) = mpirun.try_wait()? {
            bail!("the ranks did not start: mpirun ended with {status}, and says why on standard error");
        }
        if began.elapsed() > timeout {
            confine::terminate(mpirun);
            mpirun.wait()?;
            bail!("the ranks did not start in {timeout:?} (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS), so one has stalled");
        }
        std::thread::sleep(POLL / 10);
    }
}

/// Returns when `mpirun` has ended. That is how an idle engine learns that a rank has died.
fn watch(mut mpirun: Child, listener: &UnixListener, link: &Weak<Link>) {
    let mut last_needed = Instant::now();
    let mut other_ranks = Vec::new();
    while let Ok(None) = mpirun.try_wait() {
        other_ranks.extend(listener.incoming().map_while(Result::ok));
        if link.upgrade().is_some_and(|link| link.check().is_ok()) {
            last_needed = Instant::now();
        } else if last_needed.elapsed() > GRACE {
            confine::terminate(&mpirun);
            return drop(mpirun.wait());
        }
        std::thread::sleep(POLL);
    }
}
