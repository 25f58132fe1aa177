//! Two builds may share memory only if they lay it out alike, so its version must follow any change.

use regex::Regex;
use sha2::{Digest, Sha256};

use crate::shm::{LAYOUT_VERSION, describe_layout};

/// Each version since 2, with the digest of its layout. A row never changes once it is released:
/// raise `LAYOUT_VERSION`, and add one.
const VERSIONS: &[(u64, &str)] = &[
    (2, "2c01d7fcf71d966e"),
    (3, "80a0461f08b23be2"),
    (4, "abde0004cc3d10ce"),
    (5, "ba7ee59f2c46444b"),
    (6, "76c3e1e6cb6241ba"),
    (7, "84002d6cd529aedb"),
];

/// The files whose constants have a meaning in shared memory, or on a queue's descriptors.
const WITH_CONSTANTS: &str = r"(shm/(cells|holds|layout|member|runs|voucher)|broadcast/(common|protocol|slots)|queue/(crowd|ends|holders|host|log/mod|outside|protocol|segment|state))\.rs$";

/// The definitions of all that lies in shared memory, without comments or spacing.
fn definitions() -> String {
    let with_constants = Regex::new(WITH_CONSTANTS).unwrap();
    let types =
        Regex::new(r"(?m)^(#\[repr\(C|pub\(super\) enum BlockKind)(?s:.)*?(^\}|\);$)").unwrap();
    let constants = Regex::new(r"const [A-Z_]+: \w+ = [^;]+;").unwrap();
    let padding = Regex::new(r"//.*|#\[derive.*|pub(\(\w+\))? |\s").unwrap();

    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src");
    let mut found = Vec::new();
    for entry in walkdir::WalkDir::new(source).into_iter().map(Result::unwrap) {
        let (path, text) = (entry.path().to_str().unwrap(), std::fs::read_to_string(entry.path()));
        let text = text.unwrap_or_default();
        let constants = constants.find_iter(&text).filter(|_| with_constants.is_match(path));
        let all = types.find_iter(&text).chain(constants);
        found.extend(all.map(|it| padding.replace_all(it.as_str(), "").into_owned()));
    }
    found.sort();
    found.join("\n")
}

#[test]
fn the_version_follows_the_layout() {
    let layout = format!("{}\n{}", definitions(), describe_layout());
    for part in ["structRecord<W>{", "structState{", "structRobustMutex{", "constHEADER_WORDS:"] {
        assert!(layout.contains(part), "{part} was not found in the source");
    }
    let digest: String =
        Sha256::digest(&layout)[..8].iter().map(|it| format!("{it:02x}")).collect();
    assert!(VERSIONS.is_sorted_by(|earlier, later| earlier.0 < later.0));
    assert_eq!(
        VERSIONS.last(),
        Some(&(LAYOUT_VERSION, digest.as_str())),
        "the shared layout has changed: raise LAYOUT_VERSION, and add its digest to VERSIONS"
    );
}
