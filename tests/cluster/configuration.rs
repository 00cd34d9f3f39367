//! The configuration file, and flags that cannot work.

use std::{
    fs,
    net::{TcpListener, UdpSocket},
};

use serde_json::json;

use crate::{common::*, rig::*};

#[test]
fn one_file_as_people_save_it_configures_workers_and_router_and_flags_override_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cluster.toml");
    let save = |workers: &str| {
        let text = format!(
            "\u{feff}version = 1\nmodel = '{TINY}'\nkey-file = 'cluster.key' # beside this file\n\n\
             [worker]\nrole = 'decode'\nlisten = '127.0.0.1:0'\npool_tokens = 2_048\nrequire-encryption = true\n\n\
             [router]\nport = 0\nworkers = [{workers}]\npolicy = 'split'\npeer-timeout = 5.5\n\
             slo = ['voice=200/15', 'chat=4000/200']\ndefault-slo = 'voice'\nno-link-feedback = false\n"
        );
        fs::write(&path, text.replace('\n', "\r\n")).unwrap();
    };
    fs::write(folder.path().join("cluster.key"), "0123456789abcdef0123\r\n").unwrap();
    let configured = |more: &[&str]| kvfabric(&[more, &["--config", path.to_str().unwrap()]].concat());
    save("");
    let decode = Process::start(&mut configured(&["worker"]));
    let prefill = Process::start(&mut configured(&["worker", "--role", "prefill", "--pool-tokens=4096"]));
    assert_eq!(decode.ready["cold_start_ms"].as_object().unwrap().len(), 4);
    save(&format!("'{}', '{}'", prefill.address(), decode.address()));
    let server = Server::new(&mut configured(&["router"]));
    server.await_workers(2);

    let pages =
        |worker| server.worker(worker)["pages"].as_object().unwrap().values().filter_map(|n| n.as_u64()).sum::<u64>();
    assert_eq!([pages(&prefill), pages(&decode)], [256u64, 128]);
    assert_eq!(server.ask(TEXT, &with(request(1, 50, 5), json!({ "slo": "voice" })))["kvfabric"]["route"], "split");
}

#[test]
fn a_bad_file_names_its_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        ("\n\nmodel = \"open", "line 3"),
        ("[router]\nport = 1\nport = 2", "line 3: duplicate"),
        ("[router]\n\nprot = 1", "line 3: router has no setting \"prot\""),
        ("[router]\nport = 70000", "line 2: invalid value '70000'"),
        ("[router]\nport = [1, 2]", "line 2"),
        ("[router]\npolicy = 'fast'", "line 2: invalid value 'fast'"),
        ("[router]\nworkers = ['a b']", "line 2: invalid value 'a b'"),
        ("[router]\nslo = ['voice=200']", "line 2: invalid value 'voice=200'"),
        ("[router]\nno-link-feedback = 'yes'", "line 2: no-link-feedback must be true or false"),
        ("[worker]\nthreads = 0", "line 2: invalid value '0'"),
        ("[worker]\ntransport = 'pigeon'", "line 2: invalid value 'pigeon'"),
        ("[worker]\nlink-gbps = -1", "line 2: invalid value '-1'"),
        ("\n[workers]\nthreads = 1", "line 2: there is no section [workers]"),
        ("config = 'other.toml'", "line 1: worker or router or store has no setting"),
        ("future = 1\nversion = 2", "line 2: this program reads only version 1"),
    ] {
        fs::write(file.path(), text).unwrap();
        assert_fails(kvfabric(&["router", "--config", file.path().to_str().unwrap()]).output().unwrap(), 2, cause);
    }
    assert_fails(kvfabric(&["worker", "--config", "/no/such.toml"]).output().unwrap(), 2, "cannot be read");
}

#[test]
fn flags_that_cannot_work_are_refused_with_the_cure() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().port().to_string();
    for (name, flags, cause) in [
        ("router", &[][..], "give --workers, --etcd"),
        ("router", &["--etcd", "https://me:secret@127.0.0.1:2379"], "--etcd-user"),
        ("serve", &["--port", &taken], "another --port"),
        ("serve", &["--default-slo", "gold"], "agent, batch, chat"),
        ("serve", &["--prefill", "0", "--policy", "split"], "--prefill"),
        ("serve", &["--api-key", ""], "API key"),
        ("serve", &["--port", "0", "--pool-tokens", "1073741824", "--kv-dtype", "f32"], "GiB"),
        ("worker", &[], "--role"),
        ("worker", &["--role", "decode", "--listen", "0.0.0.0:0"], "key"),
        ("worker", &["--role", "decode", "--listen", "0.0.0.0:0", "--etcd", "127.0.0.1:1"], "--advertise"),
    ] {
        assert_fails(command(name, &[], flags).output().unwrap(), 2, cause);
    }
}

#[test]
fn a_worker_with_another_model_dtype_or_key_is_kept_out() {
    let first = worker("decode", &[]);
    let strangers = [
        worker("decode", &["--model", &format!("{GOLDENS}/tiny/llama-head-64")]),
        Process::start(worker_command("decode", &[]).env("KVFABRIC_KEY", "another key than the router's")),
        worker("decode", &["--kv-dtype", "f16"]),
    ];
    let list = [&first, &strangers[0], &strangers[1], &strangers[2]].map(Process::address).join(",");
    let log = tempfile::NamedTempFile::new().unwrap();
    let _router =
        Process::spawn(command("router", &[["--port", "0"], ["--workers", &list]], &[]).stderr(log.reopen().unwrap()));
    let said = || fs::read_to_string(log.path()).unwrap();
    eventually("it has said why", || {
        ["the same --model\n", "key", "--kv-dtype"].iter().all(|cure| said().contains(cure))
    });
    assert_eq!(said().matches("has joined").count(), 1, "{}", said());
}

#[test]
fn a_cluster_works_in_the_middle_of_a_change_of_keys() {
    let [old, new] = ["the old key, long enough", "the new key, long enough"];
    let keyed = |role, key, other| {
        Process::start(worker_command(role, &[]).env("KVFABRIC_KEY", key).env("KVFABRIC_OTHER_KEY", other))
    };
    let [prefill, decode] = [keyed("prefill", old, new), keyed("decode", new, old)];
    let list = tempfile::NamedTempFile::new().unwrap();
    fs::write(&list, format!("{}\n", decode.address())).unwrap();
    let workers = format!("dns+{},file:{}", prefill.address(), list.path().display());
    let mut router = command("router", &[["--port", "0"], ["--policy", "split"], ["--workers", &workers]], &[]);
    let server = Server::new(router.env("KVFABRIC_KEY", old).env("KVFABRIC_OTHER_KEY", ""));
    server.await_workers(2);
    assert_eq!(server.ask(TEXT, &request(1, 50, 5))["kvfabric"]["route"], "split");
}

#[test]
fn the_tcp_lane_is_dialled_at_the_advertised_port() {
    // Only the map's outer end is here, so the test sees the dial itself.
    let outer = TcpListener::bind("127.0.0.1:0").unwrap();
    outer.set_nonblocking(true).unwrap();
    let outer_port = outer.local_addr().unwrap().port().to_string();
    let workers = ["prefill", "decode"].map(|role| {
        let inner = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        worker(role, &["--transport", "tcp", "--tcp-port", &inner, "--advertise-tcp-port", &outer_port])
    });
    let addresses = format!("{},{}", workers[0].address(), workers[1].address());
    let _router = Server::new(&mut command("router", &[["--port", "0"], ["--workers", &addresses]], &[]));
    eventually("the outer port is dialled", || outer.accept().is_ok());
}

#[test]
fn other_workers_dial_the_advertised_kv_port() {
    let outer = UdpSocket::bind("127.0.0.1:0").unwrap();
    outer.set_read_timeout(Some(PATIENCE)).unwrap();
    let decode =
        worker("decode", &["--kv-port", "0", "--advertise-kv-port", &outer.local_addr().unwrap().port().to_string()]);
    let prefill = worker("prefill", &[]);
    let addresses = format!("{},{}", prefill.address(), decode.address());
    let _router = Server::new(&mut command("router", &[["--port", "0"], ["--workers", &addresses]], &[]));
    assert!(outer.recv(&mut [0; 2048]).unwrap() > 0);
}
