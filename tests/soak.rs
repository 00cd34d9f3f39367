//! A short round of the soak.

mod common;

use common::json;

#[test]
fn every_lane_comes_through_every_kind_of_fault() {
    let soaked = json(&["soak", "--handoffs", "3000", "--faults", "72", "--seed", "1", "--peer-timeout", "0.5"]);
    let lanes = soaked["lanes"].as_array().unwrap();
    for name in ["shm", "tcp", "quic"] {
        let lane = lanes.iter().find(|lane| lane["lane"] == name).unwrap();
        let ended: u64 = lane["outcomes"].as_object().unwrap().values().filter_map(|count| count.as_u64()).sum();
        assert!(lane["handoffs"] == ended && lane["after"]["pages"] == 0, "{lane}");
        assert!(["whole", "given_up"].iter().all(|outcome| lane["outcomes"][outcome].as_u64() > Some(0)), "{lane}");
        assert!(lane["caches"].as_u64() > Some(0), "{lane}");
        let kinds = ["kill", "freeze", "partition", "loss", "full_pool"];
        assert!(kinds.iter().all(|kind| lane["faults"][kind].as_u64() > Some(0)), "{lane}");
    }
}
