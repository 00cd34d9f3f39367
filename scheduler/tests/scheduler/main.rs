//! The scheduler's promises, on made-up clusters.

mod batching;
mod cluster;
mod costs;
mod placing;
mod predicting;
mod rules;
