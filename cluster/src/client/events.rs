//! A streamed answer's events.

use axum::body::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body;
use serde_json::Value;

use super::{Fault, MAX_BYTES, Result, complaint, parse};

/// Server-sent events that each hold one line of JSON.
pub struct Events<B> {
    body: B,
    unread: Vec<u8>,
}

impl<B: Body<Data = Bytes> + Unpin> Events<B> {
    /// The events of this body.
    pub fn new(body: B) -> Self {
        Self { body, unread: Vec::new() }
    }

    /// None after `[DONE]`, or once the stream has ended in any other way.
    pub async fn next(&mut self) -> Result<Option<Value>> {
        loop {
            while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    Some(b"[DONE]") => return Ok(None),
                    None | Some([]) => {}
                    Some(data) => {
                        let event = parse(data)?;
                        return complaint(&event).map_or(Ok(Some(event)), |message| Err(Fault::new(message)));
                    }
                }
            }
            if self.unread.len() > MAX_BYTES {
                return Err(Fault::new("an event of its stream has no end"));
            }
            let Some(Ok(frame)) = self.body.frame().await else { return Ok(None) };
            self.unread.extend(frame.data_ref().into_iter().flatten());
        }
    }
}
