//! `cargo install --git URL` reads every manifest in the repository, and stops if several packages have programs.

mod common;

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

fn packages_with_programs(manifest: &str) -> Vec<String> {
    let flags = ["metadata", "--no-deps", "--format-version", "1", "--manifest-path", manifest];
    let metadata = Command::new(env!("CARGO")).args(flags).output().unwrap();
    let metadata: Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let has_program =
        |package: &&Value| package["targets"].as_array().unwrap().iter().any(|target| target["kind"][0] == "bin");
    let packages = metadata["packages"].as_array().unwrap();
    packages.iter().filter(has_program).map(|package| package["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn only_one_package_has_programs() {
    let listed = Command::new("git").args(["ls-files", "*Cargo.toml"]).output();
    let manifests = listed.map(|listed| String::from_utf8(listed.stdout).unwrap()).unwrap_or_default();
    if manifests.is_empty() {
        return common::skip("installing from git", "git knows of no manifest here");
    }
    let packages: BTreeSet<String> = manifests.lines().flat_map(packages_with_programs).collect();
    assert_eq!(packages, BTreeSet::from(["kvfabric-cli".to_owned()]));
}
