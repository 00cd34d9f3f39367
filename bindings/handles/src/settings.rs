//! A fabric's settings, by name and as text, so that a new one changes no signature in either language.

use std::{collections::HashMap, env, num::NonZeroU16, str::FromStr, time::Duration};

use kvfabric::{
    Key, Options,
    transport::{Rdma, Shm, Tcp},
};

use crate::{Kind, Result, address};

/// These describe one cache, so only its caller can give them.
const OF_THE_CACHE: [&str; 7] = ["model", "axes", "dtype", "paired", "first_layer", "first_head", "replicas"];

/// One that is not given comes from the environment, where `tcp_port` is `KVFABRIC_TCP_PORT`.
const OF_THE_NETWORK: [&str; 21] = [
    "listen",
    "advertise",
    "key",
    "key_file",
    "other_key",
    "other_key_file",
    "lane",
    "require_encryption",
    "peer_timeout",
    "stall_timeout",
    "link_gbps",
    "coding",
    "streams",
    "tcp_port",
    "advertise_tcp_port",
    "tcp_rails",
    "rdma_devices",
    "rdma_gid_index",
    "rdma_mtu",
    "rdma_traffic_class",
    "rdma_service_level",
];

pub(crate) const WHOLE: &str = "a whole number, 0 or more";
pub(crate) const FLAG: &str = "true or false";
const BYTE: &str = "a whole number from 0 to 255";
const MAX_KEY_FILE_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Settings(HashMap<&'static str, Vec<u8>>);

/// A value, and what its user knows it by: the setting's name, or the variable's.
struct Found {
    name: String,
    value: Vec<u8>,
}

impl Settings {
    pub(crate) fn set(&mut self, name: &str, value: &[u8]) -> Result<()> {
        let names = [&OF_THE_CACHE[..], &OF_THE_NETWORK].concat();
        let unknown = || Kind::Argument.because(format!("there is no setting {name:?}; use {}", names.join(", ")));
        self.0.insert(names.iter().find(|known| **known == name).ok_or_else(unknown)?, value.to_vec());
        Ok(())
    }

    /// `form` says in words what a `T` is.
    pub(crate) fn get<T: FromStr>(&self, name: &str, form: &str) -> Result<Option<T>> {
        self.parse(name, form, |text| text.parse().ok())
    }

    pub(crate) fn needed(&self, name: &str) -> Result<String> {
        self.get(name, "text")?.ok_or_else(|| Kind::Argument.because(format!("the setting {name} is missing")))
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let mut options = Options::new(self.needed("model")?)
            .with_lane(self.get("lane", "text")?.unwrap_or_else(|| "auto".to_owned()))
            .with_replicas(self.get("replicas", WHOLE)?.unwrap_or(1))
            .with_required_encryption(self.get("require_encryption", FLAG)?.unwrap_or(false))
            .with_coding(self.get("coding", "auto, off, lossless or fp8")?.unwrap_or_default())
            .with_link_gbps(self.get::<f64>("link_gbps", "a number")?);
        let listen = self.get::<String>("listen", "text")?.map(|text| address::to_listen_on(&text)).transpose()?;
        if let Some(listen) = listen {
            options = options.with_listen(listen);
        }
        // A variable that is meant for a host's listeners is nothing to a fabric that only dials.
        let advertise = self.get::<String>("advertise", "text")?;
        if let Some(text) = advertise.filter(|_| listen.is_some() || self.0.contains_key("advertise")) {
            options = options.with_advertised(address::to_advertise(&text, listen)?);
        }
        if let Some(key) = self.key()? {
            options = options.with_key(key);
        }
        if let Some(timeout) = self.seconds("peer_timeout")? {
            options = options.with_peer_timeout(timeout);
        }
        if let Some(timeout) = self.seconds("stall_timeout")? {
            options = options.with_stall_timeout(timeout);
        }
        Ok(self.with_streams(options)?.with_transport(self.rdma()?))
    }

    /// Sets up `shm` and `tcp`.
    fn with_streams(&self, options: Options) -> Result<Options> {
        let mut shm = Shm::default();
        let mut tcp = Tcp::default().with_rails(self.list("tcp_rails", "IP addresses, with commas between them")?);
        if let Some(streams) = self.within("streams", 1, 64)? {
            shm = shm.with_threads(streams.into());
            tcp = tcp.with_streams(streams.into());
        }
        if let Some(port) = self.get::<NonZeroU16>("tcp_port", "a port from 1 to 65535")? {
            tcp = tcp.with_ports(port.get()..=port.get());
        }
        if let Some(port) = self.get::<NonZeroU16>("advertise_tcp_port", "a port from 1 to 65535")? {
            tcp = tcp.with_advertised_port(port.get());
        }
        Ok(options.with_transport(shm).with_transport(tcp))
    }

    fn rdma(&self) -> Result<Rdma> {
        let mut rdma = Rdma::default()
            .with_devices(self.list::<String>("rdma_devices", "names, with commas between them")?)
            .with_traffic_class(self.get("rdma_traffic_class", BYTE)?.unwrap_or(0))
            .with_service_level(self.within("rdma_service_level", 0, 15)?.unwrap_or(0));
        if let Some(index) = self.get("rdma_gid_index", BYTE)? {
            rdma = rdma.with_gid_index(index);
        }
        let mtu = |text: &str| text.parse().ok().filter(|bytes| [256, 512, 1024, 2048, 4096].contains(bytes));
        if let Some(bytes) = self.parse("rdma_mtu", "256, 512, 1024, 2048 or 4096", mtu)? {
            rdma = rdma.with_mtu(bytes);
        }
        Ok(rdma)
    }

    fn key(&self) -> Result<Option<Key>> {
        let key = |secret: Vec<u8>| Key::new(secret.trim_ascii()).map_err(|error| Kind::Argument.because(error));
        let other = self.secret("other_key", "other_key_file")?.filter(|other| !other.trim_ascii().is_empty());
        match (self.secret("key", "key_file")?, other) {
            (Some(own), Some(other)) => Ok(Some(key(own)?.also_accepting(key(other)?))),
            (Some(own), None) => key(own).map(Some),
            (None, Some(_)) => Err(Kind::Argument.because("there is an other_key, but no key; give both")),
            (None, None) => Ok(None),
        }
    }

    fn secret(&self, name: &str, file: &str) -> Result<Option<Vec<u8>>> {
        if self.0.contains_key(name) && self.0.contains_key(file) {
            return Err(Kind::Argument.because(format!("both {name} and {file} are given; give one")));
        }
        match self.get::<String>(file, "a path")? {
            Some(path) if !self.0.contains_key(name) => read_key(&path).map(Some),
            _ => Ok(self.find(name).map(|found| found.value)),
        }
    }

    fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        self.parse(name, "a time-out in seconds", |text| Duration::try_from_secs_f64(text.parse().ok()?).ok())
    }

    fn within(&self, name: &str, min: u8, max: u8) -> Result<Option<u8>> {
        let form = format!("a whole number from {min} to {max}");
        self.parse(name, &form, |text| text.parse().ok().filter(|value| (min..=max).contains(value)))
    }

    fn list<T: FromStr>(&self, name: &str, form: &str) -> Result<Vec<T>> {
        let items = |text: &str| text.split_terminator(',').map(|item| item.trim().parse().ok()).collect();
        Ok(self.parse(name, form, items)?.unwrap_or_default())
    }

    fn parse<T>(&self, name: &str, form: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let Some(Found { name, value }) = self.find(name) else { return Ok(None) };
        let text = String::from_utf8_lossy(&value);
        parse(&text).map(Some).ok_or_else(|| Kind::Argument.because(format!("{name} is {text:?}, but must be {form}")))
    }

    fn find(&self, name: &str) -> Option<Found> {
        if let Some(value) = self.0.get(name) {
            return Some(Found { name: name.into(), value: value.clone() });
        }
        let variable = OF_THE_NETWORK.contains(&name).then(|| format!("KVFABRIC_{}", name.to_uppercase()))?;
        let value = env::var_os(&variable)?.as_encoded_bytes().trim_ascii().to_vec();
        (!value.is_empty()).then_some(Found { name: variable, value })
    }
}

fn read_key(path: &str) -> Result<Vec<u8>> {
    let text = kvfabric_text::read(path.as_ref(), "key file", MAX_KEY_FILE_BYTES);
    Ok(text.map_err(|why| Kind::Argument.because(why))?.into_bytes())
}
