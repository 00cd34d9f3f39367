//! The decisions of split LLM serving, with no I/O and no clock.
//!
//! A router owns a [`Placer`]. It tells it each worker's [`Load`], cache and [`Link`]s, and asks it where a [`Request`]
//! will get its first token soonest. A worker owns a [`CostFit`], which learns what its steps cost, and builds each step
//! with the [`Pace`] that follows from that.
//!
//! ```
//! use kvfabric_scheduler::{Link, Load, Pace, Placer, Policy, Request, Role, Route, Slo, StepCost, WorkerId};
//!
//! let pace = Pace::new(StepCost::new(5e-3, 1e-4, 0.0, 1e-4, 0.0), 8192);
//! let (prefill, decode) = (WorkerId(1), WorkerId(2));
//! let mut placer = Placer::new(Policy::Adaptive, 16, 128 << 10);
//! placer.join(prefill, Role::Prefill, Load::idle(pace, 4096), 0.0);
//! placer.join(decode, Role::Decode, Load::idle(pace, 4096), 0.0);
//!
//! placer.link(prefill, decode, Some(Link::new(1e-4, 25e9, 0.0)), 0.0);
//! let request = Request::new(2000, 100, Slo::CHAT, 0.0);
//! assert_eq!(placer.place(&request, 0.0).unwrap().chosen.route, Route::Split { prefill, decode });
//!
//! placer.link(prefill, decode, Some(Link::new(1e-4, 1e8, 0.0)), 0.0);
//! assert_eq!(placer.place(&request, 0.0).unwrap().chosen.route, Route::Deflected { decode });
//! ```

mod burden;
mod cache;
mod cost;
mod decision;
mod forecast;
mod least_squares;
mod link;
mod load;
mod member;
mod pace;
mod placer;
mod playback;
mod request;
mod search;
mod stores;
mod trial;
#[doc(hidden)]
pub mod worker;

pub use cost::{CostFit, Step, StepCost};
pub use decision::{Candidate, Decision, Prediction, Route, Unplaced};
pub use link::{Link, Probe};
pub use load::{Answers, Job, Load, Role, Task, WorkerId};
pub use pace::{Budget, Pace, Streams};
pub use placer::{Placer, Policy};
pub use request::{Request, Slo, pages_to_reserve};
pub use stores::StoreAccess;
pub use trial::Trial;

/// A span of time, or a moment on the caller's clock, which may start anywhere.
pub type Seconds = f64;
