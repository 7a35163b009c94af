//! The generator's machine, as inference-benchmarker's results describe it.

use serde_json::{Value, json};

pub fn describe() -> Value {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let fields = |path: &str, name: &str| -> Vec<String> {
        let value = |line: &str| {
            let (key, value) = line.split_once([':', '='])?;
            (key.trim() == name).then(|| value.trim().trim_matches('"').to_owned())
        };
        read(path).lines().filter_map(value).collect()
    };
    json!({
        "cpu": fields("/proc/cpuinfo", "model name"),
        "memory": fields("/proc/meminfo", "MemTotal").first(),
        "os_name": fields("/etc/os-release", "NAME").first(),
        "os_version": fields("/etc/os-release", "VERSION_ID").first(),
        "kernel": read("/proc/sys/kernel/osrelease").trim(),
        "hostname": read("/proc/sys/kernel/hostname").trim(),
    })
}
