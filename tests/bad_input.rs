//! Bad input exits 2 with one sentence that names the cause, and prints nothing on standard output.

mod common;

use std::{fs, net::UdpSocket, path::Path};

use common::*;

fn assert_refused(arguments: &[&str], cause: &str) {
    let output = kvfabric(arguments).arg("--json").output().unwrap();
    assert_eq!(
        (&output.stdout[..], output.stderr.iter().filter(|&&byte| byte == b'\n').count()),
        (&[][..], 1),
        "{output:?}"
    );
    assert_fails(output, 2, cause);
}

fn damaged_model(folder: &Path, file: &str, damage: impl Fn(Vec<u8>) -> Vec<u8>) -> String {
    for entry in fs::read_dir(TINY).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    fs::write(folder.join(file), damage(fs::read(folder.join(file)).unwrap())).unwrap();
    folder.to_str().unwrap().into()
}

#[test]
fn a_model_that_cannot_run_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(&["demo", "--model", "./no/such/folder"], "neither a folder nor a hub id");
    assert_refused(&["demo", "--model", folder.path().to_str().unwrap()], "has no config.json");
    let other = damaged_model(folder.path(), "config.json", |json| {
        String::from_utf8(json).unwrap().replace("\"llama\"", "\"gpt2\"").into()
    });
    assert_refused(&["demo", "--model", &other], "gpt2");
    let cut = damaged_model(folder.path(), "model.safetensors", |bytes| bytes[..bytes.len() / 2].into());
    assert_refused(&["demo", "--model", &cut], "model.safetensors");
    assert_refused(&["bench", "engine", "--model", &cut], "model.safetensors");
}

#[test]
fn a_prompt_or_flag_that_the_demo_cannot_use_is_named() {
    let (folder, long) = (tempfile::tempdir().unwrap(), "word ".repeat(2000));
    let file = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name).to_str().unwrap().to_owned()
    };
    let cases = [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", &long], "the model's context holds 1024"),
        (["--max-tokens", "1000"], "exceed the model's context"),
        (["--max-tokens", "0"], "use a whole number from 1"),
        (["--prompt-file", &file("empty", b"")], "is empty"),
        (["--prompt-file", &file("latin-1", b"Gr\xFC\xDFe")], "save it as UTF-8"),
        (["--prompt-file", "/dev/zero"], "larger than the limit of 4 MiB"),
        (["--prompt-file", "no-such-file"], "no-such-file cannot be read"),
        (["--transport", "pigeon"], "use auto or one of cuda-ipc, shm, rdma, tcp, quic, ucx"),
        (["--link-gbps", "-1"], "the link rate is -1"),
        (["--kv-dtype", "int4"], "possible values: bf16, f16, f32"),
        (["--device", "cuda"], "NVIDIA driver"),
        (["--transport", "cuda-ipc"], "NVIDIA driver"),
        (["--gpus", "first"], "write it like 0, or 0,1"),
        (["--top-p", "2"], "top-p is 2"),
        (["--promt", "x"], "a similar argument exists: '--prompt'"),
    ];
    for (flags, cause) in cases {
        assert_refused(&[&["demo", "--model", TINY], &flags[..]].concat(), cause);
    }
}

#[test]
fn a_shape_address_or_key_that_the_benchmark_cannot_use_is_named() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let cases: [(&[&str], _); 7] = [
        (&["--shape", "huge"], "possible values: llama8b-2k"),
        (&["--layers", "2"], "--blocks"),
        (&["--layers", "1000", "--blocks", "10000", "--page-bytes", "1048576"], "use fewer pages"),
        (&["--shape", "tiny", "--listen", &taken], "is already in use"),
        (&["--shape", "tiny", "--listen", "0.0.0.0:0"], "needs a cluster key"),
        (&["--shape", "tiny", "--listen", "7700"], "write it like 10.0.0.2:7700"),
        (&["--shape", "tiny", "--listen", "127.0.0.1:0", "--key-file", "/dev/null"], "the cluster key has 0 bytes"),
    ];
    for (flags, cause) in cases {
        assert_refused(&[&["bench", "transfer"], flags].concat(), cause);
    }
}
