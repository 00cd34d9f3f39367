//! The OpenAI API before our own workers, which take tokens and give tokens.

mod answer;
mod completion;
mod dial;
mod fields;
mod generation;
mod request;
mod stops;

use std::{path::Path, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{self, Request, State},
    http::StatusCode,
    routing::{get, post},
};
use kvfabric::{Key, transport::Endpoint};
use kvfabric_command::{failure::Result, output::Output};
use kvfabric_engine::{Checkpoint, Config, Tokenizer};
use request::Api;
use serde_json::{Value, json};

use super::{Listeners, Router, RouterFlags, front::error::ApiError};
use crate::{discovery::Lists, messages::Shape};

const MAX_BODY_BYTES: usize = 2 << 20;

/// A router before our own workers.
pub struct Native {
    router: Arc<Router>,
    /// What clients call the model.
    name: String,
    config: Config,
    tokenizer: Tokenizer,
}

type Shared = State<Arc<Native>>;

impl Native {
    /// It reads only the model's tokenizer.
    pub fn new(flags: RouterFlags, model: &Path, checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self {
            name: flags.served_model_name.clone().unwrap_or(model.display().to_string()),
            config: checkpoint.config().clone(),
            tokenizer: Tokenizer::load(checkpoint)?,
            router: Router::new(flags, Some(Shape::of(checkpoint.config())), MAX_BODY_BYTES),
        })
    }

    /// It is not ready until this many workers of each role have joined and linked.
    pub fn await_workers(&self, prefill: usize, decode: usize) {
        self.router.fleet.expect(prefill, decode);
    }

    /// Serves until it is told to stop.
    pub fn serve(
        self,
        listeners: Listeners,
        workers: Lists<String>,
        key: Option<Key>,
        peer_timeout: Duration,
        output: Output,
    ) -> Result<()> {
        let native = Arc::new(self);
        let routes = axum::Router::new()
            .route("/v1/completions", post(|native: Shared, request| completion::create(native, Api::Text, request)))
            .route(
                "/v1/chat/completions",
                post(|native: Shared, request| completion::create(native, Api::Chat, request)),
            )
            .route("/v1/models", get(models))
            .route("/v1/models/{*name}", get(model))
            .fallback(async |request: Request| ApiError::no_route(StatusCode::NOT_FOUND, &request))
            .with_state(native.clone());
        let router = native.router.clone();
        let attend = async { dial::follow(router, workers, Endpoint::new(None, key, peer_timeout)?).await };
        native.router.clone().serve(listeners, routes, attend, Some(&native.name), output)
    }

    fn card(&self) -> Value {
        let created = answer::unix_time();
        let context = self.config.context;
        json!({ "id": self.name, "object": "model", "created": created, "owned_by": "kvfabric", "max_model_len": context })
    }
}

async fn models(State(native): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [native.card()] }))
}

async fn model(State(native): Shared, extract::Path(name): extract::Path<String>) -> Result<Json<Value>, ApiError> {
    request::check_model(&native, &name).map(|()| Json(native.card()))
}
