//! Reading a request's body and letting it in, within the router's limits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::{StatusCode, request::Parts},
};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Charge, Visit,
    connections::Turn,
    error::{ApiError, Result},
};
use crate::router::Router;

const BODY_WITHIN: Duration = Duration::from_secs(30);
/// A body that is no further past the limit is read and dropped, since a client that is still sending hears nothing.
const DISCARDED_BYTES: usize = 32 << 20;

/// A request that has arrived whole.
pub(in crate::router) struct Admitted {
    pub(in crate::router) head: Parts,
    pub(in crate::router) body: Bytes,
    pub(in crate::router) came: Instant,
    pub(in crate::router) visit: Arc<Visit>,
    /// Keep it for as long as the body.
    pub(in crate::router) charge: Charge,
    /// Keep it until the answer has ended.
    pub(in crate::router) permit: OwnedSemaphorePermit,
}

pub(in crate::router) async fn admit(router: &Router, request: Request) -> Result<Admitted> {
    let (head, body) = request.into_parts();
    let (mut charge, displaced) = router.uploads.begin();
    let late = |cause: String| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", cause);
    let gave_way = || late("the body was slow, and its room went to later requests; send it again".into());
    let body = tokio::select! {
        biased;
        body = read(body, router.max_body_bytes, &charge) => body?,
        _ = displaced => return Err(gave_way()),
        () = tokio::time::sleep(BODY_WITHIN) => return Err(late(format!("the body took over {BODY_WITHIN:?}"))),
    };
    if !charge.settle() {
        return Err(gave_way());
    }
    head.extensions.get::<Turn>().inspect(|turn| turn.take());

    let permit = router.admitted.clone().try_acquire_owned();
    let most = router.flags.max_requests;
    let permit = permit.map_err(|_| overloaded(format!("{most} requests are under way, which is the limit")))?;
    let visit = head.extensions.get().cloned().ok_or_else(|| ApiError::internal("the request has no id"))?;
    Ok(Admitted { head, body, came: Instant::now(), visit, charge, permit })
}

async fn read(body: Body, limit: usize, charge: &Charge) -> Result<Bytes> {
    let announced = body.size_hint().lower();
    let too_large = || {
        let message = format!("the body is larger than the limit of {limit} bytes; send a shorter prompt");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    };
    if announced > (limit + DISCARDED_BYTES) as u64 {
        return Err(too_large());
    }
    let cut = |error| ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", format!("the body broke off ({error})"));
    let mut kept = if announced > limit as u64 { Err(too_large()) } else { Ok(Vec::new()) };
    let mut chunks = body.into_data_stream();
    let mut seen = 0;
    while seen <= limit + DISCARDED_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(cut)?;
        seen += chunk.len();
        match &mut kept {
            Ok(_) if seen > limit => kept = Err(too_large()),
            Ok(bytes) if charge.grow(chunk.len()) => bytes.extend_from_slice(&chunk),
            Ok(_) => kept = Err(overloaded("the bodies under way fill the router's memory for them".into())),
            Err(_) => {}
        }
    }
    kept.map(Bytes::from)
}

fn overloaded(cause: String) -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", format!("{cause}; retry soon"))
}
