//! What the kernel lets this process have.

use std::fs;
use std::io;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};

/// The largest file that this process may make. Going past it is a fatal signal, not an error.
pub(crate) fn file_size() -> u64 {
    soft_limit(Resource::RLIMIT_FSIZE)
}

/// The most address space that this process may map.
pub(crate) fn address_space() -> u64 {
    soft_limit(Resource::RLIMIT_AS)
}

/// The address space that this process has mapped.
pub(crate) fn address_space_in_use() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_whitespace().skip_while(|&word| word != "VmSize:").nth(1)?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft)
}

/// The machine's memory.
pub(crate) fn machine_memory() -> io::Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()?.ram_total())
}

/// The machine's memory, or the tightest limit on this process's control group or one above it.
pub fn usable_memory() -> io::Result<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(&memberships, Path::new("/sys/fs/cgroup")).unwrap_or(u64::MAX);
    Ok(machine_memory()?.min(limit))
}

fn cgroup_limit(memberships: &str, root: &Path) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, file) = match controllers {
            "" => ("", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups
            .filter_map(|group| {
                fs::read_to_string(root.join(hierarchy).join(group).join(file)).ok()
            })
            .filter_map(|text| text.trim().parse::<u64>().ok())
            .min()
    };
    memberships.lines().filter_map(limit_of).min()
}

/// Identifies this process's PID namespace, by the number in a link such as `pid:[4026531836]`.
///
/// On Linux that is also the link's inode, but under gVisor the inode differs for each process.
pub(crate) fn pid_namespace() -> io::Result<u64> {
    let link = fs::read_link("/proc/self/ns/pid")?;
    let number = link.to_string_lossy().trim_matches(|it: char| !it.is_ascii_digit()).parse();
    number.map_err(|_| io::Error::other(format!("{link:?} does not name a PID namespace")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tightest_limit_on_the_way_up_counts_in_both_cgroup_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/job/memory.max", "max\n"),
            ("pod/memory.max", "4096\n"),
            ("memory/old/memory.limit_in_bytes", "2048\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        assert_eq!(cgroup_limit("0::/pod/job\n", root.path()), Some(4096));
        assert_eq!(cgroup_limit("4:cpu,memory:/old\n0::/\n", root.path()), Some(2048));
        assert_eq!(cgroup_limit("3:cpu:/old\n0::/\n", root.path()), None);
    }
}
