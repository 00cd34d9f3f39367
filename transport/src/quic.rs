//! The `quic` lane: frames on streams of the session itself.

use std::{collections::VecDeque, future::poll_fn, sync::Arc};

use parking_lot::Mutex;
use quinn::{RecvStream, SendStream};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    BoxFuture, Capacity, Error, Lane, Port, Role, Setup, Slice, Transport, codec, frame,
    session::{paired_stream, probe_udp, read_exact, stream_ended, unreadable, unwritable},
};

/// Pages are gathered into buffers of this size, because quinn keeps what it is given until it is acknowledged, and a
/// cancelled hand-off must get its pages back sooner than that.
const CHUNK_BYTES: usize = 64 << 10;

/// Encrypted, and needs nothing but the session's UDP port.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Quic;

impl Transport for Quic {
    fn name(&self) -> &str {
        "quic"
    }

    fn is_confidential(&self) -> bool {
        true
    }

    fn shares_staging(&self) -> bool {
        true
    }

    fn probe(&self) -> Result<String, Error> {
        probe_udp()
    }

    fn open<'a>(&'a self, setup: &'a mut Setup) -> BoxFuture<'a, Result<Box<dyn Lane>, Error>> {
        Box::pin(async move {
            // A stream that only one side has taken would confuse the next lane's set-up, so both agree first.
            setup.channel.exchange(&()).await?;
            let first = paired_stream(&setup.connection, setup.role).await?;
            let second = paired_stream(&setup.connection, setup.role).await?;
            let (outgoing, incoming) = if setup.role == Role::Dialer { (first, second) } else { (second, first) };
            // Answers must not queue behind this side's own data.
            let _ = incoming.0.set_priority(1);
            let (queue, queued) = mpsc::unbounded_channel();
            let idle = Some(Idle { outgoing, incoming, queued });
            Ok(Box::new(QuicLane { queue, idle, tasks: JoinSet::new() }) as Box<dyn Lane>)
        })
    }
}

struct QuicLane {
    queue: mpsc::UnboundedSender<Slice>,
    idle: Option<Idle>,
    tasks: JoinSet<()>,
}

/// What the lane's tasks take over when it starts.
struct Idle {
    outgoing: (SendStream, RecvStream),
    incoming: (SendStream, RecvStream),
    queued: mpsc::UnboundedReceiver<Slice>,
}

impl Lane for QuicLane {
    fn start(&mut self, port: Arc<dyn Port>) -> Result<(), Error> {
        let Some(Idle { outgoing: (frames, answers), incoming, queued }) = self.idle.take() else { return Ok(()) };
        let sender_port = port.clone();
        self.tasks.spawn(async move {
            let (port, unanswered) = (&*sender_port, Mutex::default());
            let sending = tokio::try_join!(send(frames, queued, &unanswered, port), hear(answers, &unanswered, port));
            sending.map_or_else(|error| port.failed(error), drop);
        });
        self.tasks.spawn(async move { receive(incoming, &*port).await.unwrap_or_else(|error| port.failed(error)) });
        Ok(())
    }

    fn send(&self, slice: Slice) {
        // The queue closes only after the lane has reported its failure.
        let _ = self.queue.send(slice);
    }

    fn reaches_any_memory(&self) -> bool {
        true
    }

    fn capacity(&self) -> Capacity {
        Capacity { codes: true, ..Capacity::new(1, 256 << 10, 1e9) }
    }

    fn describe(&self) -> String {
        "encrypted, on the session's UDP port".into()
    }
}

async fn send(
    mut stream: SendStream,
    mut queued: mpsc::UnboundedReceiver<Slice>,
    unanswered: &Mutex<VecDeque<Slice>>,
    port: &dyn Port,
) -> Result<(), Error> {
    while let Some(slice) = queued.recv().await {
        let Some(mut source) = port.source(slice) else {
            port.delivered(slice, false);
            continue;
        };
        unanswered.lock().push_back(slice);
        let (codec, mut sent) = (source.codec(), 0);
        let mut chunk = codec::coded_header(slice, codec).to_vec();
        while source.remaining() > 0 {
            match codec {
                Some(codec) => codec::pack(codec, &mut source, &mut chunk),
                None => source.read(&mut chunk, CHUNK_BYTES),
            }
            sent += chunk.len();
            stream.write_chunk(std::mem::take(&mut chunk).into()).await.map_err(unwritable)?;
        }
        if codec.is_some() {
            port.coded(slice, sent - size_of::<frame::Header>());
        }
        // Let the connection send this slice while it is in the cache, before the next is gathered.
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn hear(mut stream: RecvStream, unanswered: &Mutex<VecDeque<Slice>>, port: &dyn Port) -> Result<(), Error> {
    loop {
        let mut answer = [0];
        read_exact(&mut stream, &mut answer).await?;
        let (slice, kept) = frame::answered(&mut unanswered.lock(), answer[0])?;
        port.delivered(slice, kept);
    }
}

async fn receive((mut answers, mut frames): (SendStream, RecvStream), port: &dyn Port) -> Result<(), Error> {
    loop {
        let mut header = frame::EMPTY_HEADER;
        read_exact(&mut frames, &mut header).await?;
        let (slice, kind) = frame::parse(header)?;
        let codec = codec::of_kind(kind, slice)?;
        let mut sink = poll_fn(|context| codec::poll_place(slice, codec, port, context.waker())).await?;
        while sink.remaining() > 0 {
            if let Some(codec) = codec {
                let mut size = [0; 4];
                read_exact(&mut frames, &mut size).await?;
                let mut block = vec![0; codec::block_len(size)?];
                read_exact(&mut frames, &mut block).await?;
                codec::unpack(codec, &block, &mut sink)?;
            } else {
                let chunk = frames.read_chunk(sink.remaining(), true).await.map_err(unreadable)?;
                sink.write(&chunk.ok_or_else(stream_ended)?.bytes);
            }
        }
        answers.write_all(&[port.landed(slice).into()]).await.map_err(unwritable)?;
    }
}
