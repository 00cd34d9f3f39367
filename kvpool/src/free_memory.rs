//! How much memory this process can still take without meeting the OOM killer.

use std::{fs, path::Path};

/// The files of one version of cgroups.
struct Version {
    /// What follows the hierarchy's number in `/proc/self/cgroup`.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count the page cache, which the kernel frees before it kills.
    page_cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "::/",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        page_cache: ["active_file", "inactive_file"],
    },
    Version {
        controller: ":memory:/",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        page_cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The least that is left on the host, and in each cgroup that this process is in. `root` is `/` but in tests.
pub(crate) fn available_bytes(root: &Path) -> Option<usize> {
    let on_host = field(&fs::read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")? << 10;
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let left_in_cgroups = VERSIONS.iter().flat_map(|version| {
        let own = memberships.lines().find_map(|line| Some(line.split_once(version.controller)?.1));
        let groups = Path::new(own.unwrap_or("")).ancestors();
        groups.filter_map(|group| version.left_in(&root.join(version.mount).join(group)))
    });
    Some(left_in_cgroups.fold(on_host, usize::min))
}

impl Version {
    /// Gives none for a cgroup with no limit.
    fn left_in(&self, folder: &Path) -> Option<usize> {
        let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
        let limit: usize = read(self.limit).trim().parse().ok()?;
        let usage: usize = read(self.usage).trim().parse().unwrap_or(0);
        let statistics = read("memory.stat");
        let page_cache = self.page_cache.iter().filter_map(|name| field(&statistics, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(page_cache)))
    }
}

/// The number on the line that starts with the word `name`.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&first| first == name).and(words.next()))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:    4 kB\n")].iter().chain(files) {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        available_bytes(root.path())
    }

    #[test]
    fn a_pool_must_fit_what_is_left_of_every_cgroup_above_it() {
        assert_eq!(available(&[]), Some(4096));
        let nested = [
            ("proc/self/cgroup", "0::/pod/worker\n"),
            ("sys/fs/cgroup/pod/worker/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "3000\n"),
            ("sys/fs/cgroup/pod/memory.current", "2500\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 2200\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(available(&nested), Some(800));
        let first_version = [
            ("proc/self/cgroup", "4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3100\n"),
        ];
        assert_eq!(available(&first_version), Some(0));
    }
}
