//! Tensors on a GPU, which the tests in C and Python cannot have.

use std::time::Duration;

use kvfabric::Device;
use kvfabric_cuda::{Buffer, Gpu, Stream};
use kvfabric_handles::{Config, Failure, Kind, Location, Node, Operation, Outcome, Result, Tensor, To};

const SHAPE: [i64; 4] = [2, 3, 16, 64];
const BYTES: usize = 2 * 3 * 16 * 64;

fn start(address: usize, device: Device) -> Result<Node> {
    let mut config = Config::default();
    for (name, value) in [("model", "m"), ("axes", "BHNC"), ("dtype", "fp8"), ("listen", "127.0.0.1:0")] {
        config.set(name, value.as_bytes())?;
    }
    config.tensors.push(Tensor { address, device, shape: SHAPE.into(), strides: None });
    // SAFETY: each caller closes the node before its memory goes.
    unsafe { config.start(()) }
}

fn wait(operation: &Operation) -> Outcome {
    operation.wait(Duration::from_secs(60)).unwrap().unwrap()
}

#[test]
fn a_commit_follows_the_callers_stream() {
    if !kvfabric_stand_in::load() {
        return;
    }
    let (gpu, mut landed) = (Gpu::open(0).unwrap(), vec![0u8; BYTES]);
    let (buffer, stream) = (Buffer::new(gpu, BYTES).unwrap(), Stream::new(gpu).unwrap());
    let sender = start(buffer.address(), Device::Cuda(0)).unwrap();
    let receiver = start(landed.as_mut_ptr() as usize, Device::Host).unwrap();
    let address = sender.address().unwrap().unwrap().to_string();
    let Outcome::Peers(peers) = wait(&receiver.connect(&address).unwrap()) else { panic!("no peers") };

    let sequence = || Location::Sequence { pages: &[1, 0], tokens: 32, cached: 0 };
    let receiving = receiver.receive(To::Ranks(&peers), 7, sequence(), 60.0).unwrap();
    let sending = sender.send(None, 7, sequence(), 60.0).unwrap();
    // SAFETY: the buffer and the stream outlive the hand-off.
    unsafe {
        stream.fill(buffer.address(), BYTES, 9).unwrap();
        sending.commit(&[], stream.as_raw()).unwrap();
    }
    [sending, receiving].iter().for_each(|operation| drop(wait(operation)));
    [sender, receiver].iter().for_each(Node::close);
    assert_eq!(landed, [9; BYTES]);
}

#[test]
fn host_memory_that_is_said_to_be_on_a_gpu_is_refused() {
    if kvfabric_stand_in::load() {
        let mut memory = vec![0u8; BYTES];
        assert!(matches!(start(memory.as_mut_ptr() as usize, Device::Cuda(0)), Err(Failure(Kind::Tensor, _))));
    }
}
