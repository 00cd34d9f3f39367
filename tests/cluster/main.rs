//! Routers and workers as real processes, seen as a client and an operator see them.

mod answers;
mod bad_requests;
#[path = "../common/mod.rs"]
mod common;
mod configuration;
mod etcd;
mod faults;
mod feedback;
mod forwarding;
mod load;
mod measured;
mod mock_vllm;
mod rig;
mod sglang;
mod store;
mod vllm_fleet;
