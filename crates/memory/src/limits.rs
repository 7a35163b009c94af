//! The limits that the kernel puts on this process's memory, and how much of each is free.

use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    /// As messages have it.
    pub name: &'static str,
    pub total: usize,
    /// With what only caches files.
    pub free: usize,
    /// Whether memory counts from when it is mapped, and not from when it is first touched.
    pub counts_mappings: bool,
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number after `name`, on the line that starts with it.
fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn kibibytes(text: &str, name: &str) -> Option<usize> {
    field(text, name)?.checked_mul(1024)
}

/// `root` has `proc` and `sys`. `None` if not even the machine's memory can be read.
pub fn read_all(root: &Path) -> Option<Vec<Limit>> {
    let mut limits = machine(root)?;
    limits.extend(control_groups(root));
    limits.extend(process(root));
    Some(limits)
}

fn machine(root: &Path) -> Option<Vec<Limit>> {
    const STRICT_OVERCOMMIT: &str = "2";
    let info = read(&root.join("proc/meminfo"));
    let total = kibibytes(&info, "MemTotal:")?;
    let free = kibibytes(&info, "MemAvailable:")?;
    let mut limits = vec![Limit { name: "the machine's memory", total, free, counts_mappings: false }];
    if read(&root.join("proc/sys/vm/overcommit_memory")).trim() == STRICT_OVERCOMMIT
        && let Some((total, used)) = kibibytes(&info, "CommitLimit:").zip(kibibytes(&info, "Committed_AS:"))
    {
        let free = total.saturating_sub(used);
        limits.push(Limit { name: "the kernel's CommitLimit", total, free, counts_mappings: true });
    }
    Some(limits)
}

/// Of the process's own group and each that encloses it.
fn control_groups(root: &Path) -> Vec<Limit> {
    // Past `memory.high` the kernel kills nothing, but it throttles the group until it all but stops.
    const V2: &[(&str, &str)] =
        &[("memory.max", "the cgroup's memory.max"), ("memory.high", "the cgroup's memory.high")];
    const V1: &[(&str, &str)] = &[("memory.limit_in_bytes", "the cgroup's memory.limit_in_bytes")];
    let mut limits = Vec::new();
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, files, usage, prefix, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", V2, "memory.current", "", group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", V1, "memory.usage_in_bytes", "total_", group)
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            let number = |file: &str| field(&read(&folder.join(file)), "");
            for &(file, name) in files {
                let Some(total) = number(file) else { continue };
                let stat = read(&folder.join("memory.stat"));
                let cached = ["active_file ", "inactive_file "].map(|name| field(&stat, &format!("{prefix}{name}")));
                let used = number(usage).unwrap_or(0).saturating_sub(cached.into_iter().flatten().sum());
                limits.push(Limit { name, total, free: total.saturating_sub(used), counts_mappings: false });
            }
        }
    }
    limits
}

/// The soft limits, which are the ones that the kernel enforces.
fn process(root: &Path) -> impl Iterator<Item = Limit> {
    let table = read(&root.join("proc/self/limits"));
    let rows = [("Max data size", "VmData:", "RLIMIT_DATA"), ("Max address space", "VmSize:", "RLIMIT_AS")];
    rows.into_iter().filter_map(move |(row, usage, name)| {
        let total = field(&table, row)?;
        let used = kibibytes(&read(&root.join("proc/self/status")), usage).unwrap_or(0);
        Some(Limit { name, total, free: total.saturating_sub(used), counts_mappings: true })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: &str = "MemTotal: 99 kB\nMemAvailable:   50 kB\nCommitLimit: 40 kB\nCommitted_AS: 30 kB\n";

    /// Those besides the machine's memory.
    fn limits_with(files: &[(&str, &str)]) -> Vec<(&'static str, usize, bool)> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", MEMINFO)].iter().chain(files) {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        let limits = read_all(root.path()).unwrap();
        assert_eq!((limits[0].total, limits[0].free), (99 << 10, 50 << 10));
        limits[1..].iter().map(|limit| (limit.name, limit.free, limit.counts_mappings)).collect()
    }

    #[test]
    fn every_enclosing_group_counts_and_cached_files_are_free() {
        assert_eq!(limits_with(&[]), []);
        let nested = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/app/memory.high", "3000\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "1000\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.high", "max\n"),
            ("sys/fs/cgroup/pod/memory.current", "5000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 1000\nactive_file 2000\n"),
        ];
        let expected = [("the cgroup's memory.high", 2000, false), ("the cgroup's memory.max", 7000, false)];
        assert_eq!(limits_with(&nested), expected);
        let first_version = [
            ("proc/self/cgroup", "3:cpu:/x\n2:blkio,memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"),
        ];
        assert_eq!(limits_with(&first_version), [("the cgroup's memory.limit_in_bytes", 3500, false)]);
    }

    #[test]
    fn soft_process_limits_and_strict_overcommit_count_mappings() {
        let status = ("proc/self/status", "VmSize:\t 3 kB\nVmData:\t 1 kB\n");
        let table = "Max data size   4096   unlimited   bytes\nMax address space   unlimited   unlimited   bytes\n";
        assert_eq!(limits_with(&[("proc/self/limits", table), status]), [("RLIMIT_DATA", 3072, true)]);
        let table = "Max address space   4096   8192   bytes\n";
        assert_eq!(limits_with(&[("proc/self/limits", table), status]), [("RLIMIT_AS", 1024, true)]);
        let strict = limits_with(&[("proc/sys/vm/overcommit_memory", "2\n")]);
        assert_eq!(strict, [("the kernel's CommitLimit", 10 << 10, true)]);
    }
}
