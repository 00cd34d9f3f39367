//! Who gets a session, and what the others are told.

use std::{
    net::{SocketAddr, UdpSocket},
    task::Poll,
    time::Duration,
};

use kvfabric_transport::{Endpoint, Error, Key, Quic, Session, Tcp, Transport};
use tokio::io::AsyncWriteExt;

const PATIENCE: Duration = Duration::from_secs(30);

fn endpoint(address: &str, key: Option<&str>) -> Result<Endpoint, Error> {
    Endpoint::new(Some(address.parse().unwrap()), key.map(|key| Key::new(key).unwrap()), PATIENCE)
}

async fn meet(dialer: &Endpoint, listener: &Endpoint) -> (Result<Session, Error>, Result<Session, Error>) {
    let accept = async { listener.accept().await.unwrap() };
    tokio::join!(dialer.connect(listener.local_address().unwrap()), accept)
}

async fn pair() -> (Session, Session) {
    let both = endpoint("127.0.0.1:0", None).unwrap();
    let (dialer, listener) = meet(&both, &both).await;
    (dialer.unwrap(), listener.unwrap())
}

async fn open(session: &Session, transport: &dyn Transport) -> Result<String, Error> {
    let mut control = session.channel().await?;
    let opened = session.open_lane(&mut control, transport, 0, &[]).await?;
    control.exchange(&()).await?;
    opened.map(|lane| lane.describe())
}

#[tokio::test]
async fn a_wrong_or_missing_key_is_named_on_both_sides() {
    let listener = endpoint("127.0.0.1:0", Some("the right key, long enough")).unwrap();
    for key in [Some("another key, long enough"), None] {
        let (dialed, accepted) = meet(&endpoint("127.0.0.1:0", key).unwrap(), &listener).await;
        assert_eq!(dialed.unwrap_err(), Error::WrongKey(listener.local_address().unwrap()));
        assert!(matches!(accepted, Err(Error::WrongKey(_))));
    }
    assert!(meet(&listener, &listener).await.0.is_ok());
}

#[tokio::test]
async fn each_step_of_a_change_of_keys_meets_the_next_and_the_old_key_ends_up_out() {
    let key = |name: &str| Key::new(format!("the {name} key, long enough")).unwrap();
    let keys = [key("old"), key("old").also_accepting(key("new")), key("new").also_accepting(key("old")), key("new")];
    let steps = keys.map(|key| Endpoint::new(Some("127.0.0.1:0".parse().unwrap()), Some(key), PATIENCE).unwrap());
    for pair in steps.windows(2) {
        for (dialer, listener) in [(&pair[0], &pair[1]), (&pair[1], &pair[0])] {
            let (dialed, accepted) = meet(dialer, listener).await;
            assert!(dialed.is_ok() && accepted.is_ok(), "{dialed:?} {accepted:?}");
        }
    }
    assert!(matches!(meet(&steps[1], &steps[3]).await.0, Err(Error::WrongKey(_))));
}

#[tokio::test]
async fn only_loopback_goes_without_a_key() {
    assert!(matches!(endpoint("0.0.0.0:0", None), Err(Error::KeyNeeded(_))));
    assert!(Key::new("short").unwrap_err().to_string().contains("needs 16"));
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    assert_eq!(endpoint(&address.to_string(), None).unwrap_err(), Error::AddressInUse(address));
}

#[tokio::test]
async fn a_port_that_answers_garbage_is_named() {
    let babbler = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = babbler.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((_, from)) = babbler.recv_from(&mut [0; 2048]).await {
            let _ = babbler.send_to(b"HTTP/1.1 400 Bad Request\r\n\r\n", from).await;
        }
    });
    let timeout = Duration::from_millis(200);
    let refused = Endpoint::new(None, None, timeout).unwrap().connect(address).await;
    assert_eq!(refused.unwrap_err(), Error::NoAnswer(address, timeout));
}

#[tokio::test]
async fn garbage_on_the_udp_port_disturbs_nobody() {
    let listener = endpoint("127.0.0.1:0", None).unwrap();
    let (stranger, mut random) = (UdpSocket::bind("127.0.0.1:0").unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..100 {
        let garbage: Vec<u8> = (0..random.usize(..1400)).map(|_| random.u8(..)).collect();
        stranger.send_to(&garbage, listener.local_address().unwrap()).unwrap();
    }
    let (dialer, accepted) = meet(&listener, &listener).await;
    assert!(dialer.is_ok() && accepted.is_ok());
}

#[tokio::test]
async fn a_stranger_on_the_tcp_port_gets_no_stream() {
    let address: SocketAddr = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let tcp = Tcp::default().with_streams(2).with_ports(address.port()..=address.port());
    let (dialer, listener) = pair().await;
    let strangers_first = async {
        let mut control = dialer.channel().await.unwrap();
        let slow = AmongStrangers(tcp.clone(), address);
        let opened = dialer.open_lane(&mut control, &slow, 0, &[]).await.unwrap();
        control.exchange(&()).await.unwrap();
        opened.map(|lane| lane.describe())
    };
    let (dialed, accepted) = tokio::join!(strangers_first, open(&listener, &tcp));
    assert_eq!([dialed.unwrap(), accepted.unwrap()], ["plain bytes, 2 streams each way"; 2]);
}

/// Opens TCP while a silent stranger and a babbling one try the same port.
struct AmongStrangers(Tcp, SocketAddr);

impl Transport for AmongStrangers {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn probe(&self) -> Result<String, Error> {
        self.0.probe()
    }

    fn open<'a>(
        &'a self,
        setup: &'a mut kvfabric_transport::Setup,
    ) -> kvfabric_transport::BoxFuture<'a, Result<Box<dyn kvfabric_transport::Lane>, Error>> {
        Box::pin(async move {
            let mut opening = self.0.open(setup);
            // Polled one step at a time, so that the strangers get in between the port's opening and our own sockets.
            let _silent = loop {
                if let Ok(stranger) = std::net::TcpStream::connect(self.1) {
                    break stranger;
                }
                assert!(std::future::poll_fn(|cx| Poll::Ready(opening.as_mut().poll(cx))).await.is_pending());
                tokio::time::sleep(Duration::from_millis(1)).await;
            };
            let mut babbling = tokio::net::TcpStream::connect(self.1).await?;
            babbling.write_all(&[7; 100]).await?;
            opening.await
        })
    }
}

#[tokio::test]
async fn a_lane_that_fails_on_one_side_fails_on_both_and_leaves_the_session_usable() {
    let (dialer, listener) = pair().await;
    let (bad, good) = (Tcp::default().with_streams(0), Tcp::default());
    let (dialed, accepted) = tokio::join!(open(&dialer, &bad), open(&listener, &good));
    assert_eq!(dialed.unwrap_err().to_string(), "the stream count is 0, but must be between 1 and 64");
    assert!(accepted.is_err());
    let quic = Quic::default();
    assert!(tokio::try_join!(open(&dialer, &quic), open(&listener, &quic)).is_ok());
}

#[tokio::test]
async fn the_peer_hears_why_a_session_was_closed() {
    let (dialer, listener) = pair().await;
    dialer.close("going\nhome");
    assert_eq!(listener.closed().await.to_string(), r"the peer closed the session: going\nhome");
}

#[tokio::test]
async fn a_newer_minor_version_is_served_and_another_major_one_is_named_on_both_sides() {
    let (old, new) = pair().await;
    let (old, new) = tokio::try_join!(old.greet("test", [1, 2]), new.greet("test", [1, 11])).unwrap();
    assert_eq!((old.1, new.1), (2, 2));
    for (protocol, major) in [("test", 10), ("other", 1)] {
        let (ours, theirs) = pair().await;
        let refuse = async |session: Session, protocol, major| session.greet(protocol, [major, 0]).await.unwrap_err();
        let (here, there) = tokio::join!(refuse(ours, "test", 1), refuse(theirs, protocol, major));
        let names = ["kvfabric test 1.0".to_owned(), format!("kvfabric {protocol} {major}.0")];
        let error = |ours: usize| Error::Incompatible { ours: names[ours].clone(), theirs: names[1 - ours].clone() };
        assert_eq!((here, there), (error(0), error(1)));
    }
}
