//! How much memory this process can still take.

use std::path::Path;

use anyhow::{Context, Result};

/// Kept free for activations, logits, tokenizers and requests in flight, or a quarter of what there is if less.
const WORKING_BYTES: usize = 1 << 30;

/// How much of `available` weights and KV caches may take.
pub fn usable_bytes(available: usize) -> usize {
    available - WORKING_BYTES.min(available / 4)
}

/// Memory that is free or only caches files, within the machine and within every enclosing control group.
pub fn available_bytes() -> Result<usize> {
    available_under(Path::new("/")).context("cannot read the free memory from /proc/meminfo")
}

fn available_under(root: &Path) -> Option<usize> {
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    let number = |path: &Path| read(path)?.trim().parse::<usize>().ok();
    let field = |path: &Path, name: &str| {
        read(path)?.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<usize>().ok())
    };
    let mut available = field(&root.join("proc/meminfo"), "MemAvailable:")? * 1024;
    for line in read(&root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, limit, usage, prefix, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", "memory.current", "", group),
            [_, "memory", group] => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", group)
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(group);
            let Some(limit) = number(&folder.join(limit)) else { continue };
            let files = ["active_file ", "inactive_file "]
                .map(|name| field(&folder.join("memory.stat"), &format!("{prefix}{name}")));
            let used = number(&folder.join(usage)).unwrap_or(0).saturating_sub(files.into_iter().flatten().sum());
            available = available.min(limit.saturating_sub(used));
        }
    }
    Some(available)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   50 kB\n")].iter().chain(files) {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn the_tightest_limit_counts_and_cached_files_are_free() {
        assert_eq!(available_with(&[]), Some(51_200));
        let nested = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "5000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2000\ninactive_file 1000\nactive_file 2000\n"),
        ];
        assert_eq!(available_with(&nested), Some(7000));
        let first_version = [
            ("proc/self/cgroup", "3:cpu:/x\n2:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"),
        ];
        assert_eq!(available_with(&first_version), Some(3500));
    }
}
