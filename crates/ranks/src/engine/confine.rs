//! Keeps `mpirun` off the network. It listens on every address, even for one host, and takes orders from anybody.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io::{Error, Result};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Gives the command a network with only loopback. Spawning fails where the system allows none.
pub fn confine(command: &mut Command) -> &mut Command {
    // SAFETY: these calls cannot fail. The closure makes only system calls, with values that were made before the fork.
    unsafe {
        let [user, group] = [libc::geteuid(), libc::getegid()].map(|id| format!("{id} {id} 1"));
        command.pre_exec(move || {
            if libc::unshare(libc::CLONE_NEWNET) != 0 {
                checked(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET))?;
                write(c"/proc/self/setgroups", "deny")?;
                write(c"/proc/self/uid_map", &user)?;
                write(c"/proc/self/gid_map", &group)?;
            }
            let socket = OwnedFd::from_raw_fd(checked(libc::socket(libc::AF_INET, libc::SOCK_DGRAM, 0))?);
            let mut loopback: libc::ifreq = std::mem::zeroed();
            loopback.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as _));
            loopback.ifr_ifru.ifru_flags = libc::IFF_UP as _;
            checked(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &loopback)).map(drop)
        })
    }
}

/// Unlike SIGKILL, this lets `mpirun` end its ranks.
pub fn terminate(child: &Child) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    unsafe { libc::kill(child.id() as _, libc::SIGTERM) };
}

fn write(path: &CStr, text: &str) -> Result<()> {
    // SAFETY: the path ends with a zero, and the descriptor is new.
    let file = unsafe { OwnedFd::from_raw_fd(checked(libc::open(path.as_ptr(), libc::O_WRONLY))?) };
    std::io::Write::write_all(&mut std::fs::File::from(file), text.as_bytes())
}

fn checked(result: libc::c_int) -> Result<libc::c_int> {
    if result < 0 { Err(Error::last_os_error()) } else { Ok(result) }
}
