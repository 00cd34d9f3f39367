//! The engine's promises, checked through its public interface. They share one binary, which links only once.

mod bad_input;
mod cuda;
mod hub;
mod mock_hub;
mod random;
mod sampling;
mod steps;
mod support;
mod templates;
mod text;
mod transformers;
