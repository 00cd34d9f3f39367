// The C interface of kvfabric. Generated from bindings/c/src: after a change, run the tests with KVFABRIC_BLESS=1.
//
// - A call that can fail returns a kvf_status, and kvf_last_error() then names the cause.
// - A null pointer where one is needed gives KVF_ARGUMENT. Any other pointer must be valid for its stated length.
// - Any thread may use a handle, but must not free it while another still does. Freeing null does nothing.
// - After kvf_fabric_free, or in a forked child, that fabric's peers and unfinished operations give KVF_CLOSED.

#ifndef KVFABRIC_H
#define KVFABRIC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The device of a tensor in main memory. Any other is a CUDA ordinal.
#define KVF_HOST -1

// For kvf_release: all of the sequence's tokens.
#define KVF_ALL_TOKENS 4294967295

// How a call ended. Later versions may add codes.
typedef enum kvf_status {
  // Success.
  KVF_OK = 0,
  // Only from a wait: what it waited for goes on.
  KVF_PENDING = 1,
  // An argument or a setting cannot work.
  KVF_ARGUMENT = 2,
  // A tensor's shape, strides or device cannot work.
  KVF_TENSOR = 3,
  // A page id is out of range, or in use by another hand-off.
  KVF_PAGE = 4,
  // The two sides, or the ranks of one, disagree.
  KVF_MISMATCH = 5,
  // A peer cannot be reached, or is gone.
  KVF_PEER = 6,
  // The hand-off's time-out passed.
  KVF_DEADLINE = 7,
  // One of the sides gave the hand-off up.
  KVF_CANCELLED = 8,
  // Memory, a GPU or a limit has run out.
  KVF_RESOURCE = 9,
  // The fabric has been freed, or belongs to the parent of this process.
  KVF_CLOSED = 10,
  // A fault in kvfabric.
  KVF_INTERNAL = 11,
} kvf_status;

// Settings and tensors. One thread at a time may change it.
typedef struct kvf_config kvf_config;

// One rank's cache, and its connections.
typedef struct kvf_fabric kvf_fabric;

// It lets peers write under one id.
typedef struct kvf_fence kvf_fence;

// Host memory that a peer on this host can read at full speed.
typedef struct kvf_memory kvf_memory;

// A send, a receive, a batch write or a meeting. It goes on whether or not it is waited for.
typedef struct kvf_operation kvf_operation;

// Another worker: one peer, or all of its ranks that share heads and layers with this one.
typedef struct kvf_peers kvf_peers;

// Gives the ids of operations as they end. It can serve several fabrics.
typedef struct kvf_queue kvf_queue;

// Memory that batches may be written from and into.
typedef struct kvf_region kvf_region;

// The name that both sides give a hand-off. Use a new one for each attempt at each request.
typedef struct kvf_id {
  // The upper 64 bits.
  uint64_t high;
  // The lower 64 bits.
  uint64_t low;
} kvf_id;

// Where a sequence lies in the cache.
typedef struct kvf_sequence {
  // Its page table, from position 0. It is copied.
  const uint32_t *pages;
  // The length of the table.
  size_t page_count;
  // The length of the sequence.
  size_t tokens;
} kvf_sequence;

// One tensor of a layer, such as its K, its scales or its recurrent state. Leave a field zero for its default.
typedef struct kvf_plane {
  // Peers match layers by name. kvf_release counts them from 0, in the order in which they were first named.
  const char *layer;
  // Peers match a layer's planes by name.
  const char *name;
  // A letter for each axis: B pages or S slots, N a page's rows, H the axis on which ranks share it, and last any
  // number of D, for contiguous elements.
  const char *axes;
  // The name of the element format, such as "bf16" or "float8_e4m3fn". Any name will do.
  const char *format;
  // The size of an element. It is needed only for a format of your own.
  size_t element_bytes;
  // Its first element. It must stay valid until every fabric made from the configuration has been freed.
  void *data;
  // KVF_HOST, or a CUDA ordinal. Zero is the first GPU.
  int32_t device;
  // The size of each axis.
  const int64_t *shape;
  // In elements, or null for a contiguous tensor.
  const int64_t *strides;
  // The model's number for the first index of H that this rank holds.
  size_t first_head;
  // How many ranks of this worker hold these same heads. The default is 1.
  size_t replicas;
  // Moves pages only whole, because a token's bytes do not lie in its row alone.
  bool opaque;
} kvf_plane;

// Where a request lies in one group. Leave a field zero for its default.
typedef struct kvf_table {
  // The pages from position 0, or the one slot. They are copied.
  const uint32_t *pages;
  // The length of the table.
  size_t page_count;
  // The length of the sequence, also for a slot. A sender may give 0 until it extends the hand-off.
  size_t tokens;
  // The positions before it do not move: a receiver has them or needs none, and a sender lacks them.
  size_t start;
  // How many positions from `start` on a receiver can do without, as before a sliding window.
  size_t spare_at_start;
  // How many of the last positions a receiver can do without.
  size_t spare_at_end;
} kvf_table;

// One rail of a hand-off or of a peer. Each text ends in a zero, and is cut if it is too long.
typedef struct kvf_rail {
  // Its lane, followed by a number if that has several rails, such as "rdma/1".
  char name[64];
  // For a peer's rail, how it works or why it is down.
  char description[256];
  // The bytes that it has carried: for a peer's rail in both directions, since the session began.
  uint64_t bytes;
  // For a peer's rail, whether it works now.
  bool up;
  // For a peer's rail, whether it is used only while no other is up.
  bool standby;
} kvf_rail;

// A contiguous piece of memory.
typedef struct kvf_segment {
  // Its first byte.
  void *data;
  // Its length.
  size_t bytes;
} kvf_segment;

// One range of a batch. Each end lies within one segment of a region.
typedef struct kvf_range {
  // The first byte on this side.
  const void *from;
  // Its address in the peer's process.
  uint64_t to;
  // The length.
  size_t bytes;
} kvf_range;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// An empty configuration.
struct kvf_config *kvf_config_new(void);

// Sets a value, as text. "model" is needed, and for plain tensors "axes" and "dtype". docs/integration.md lists them
// all, and those that come from the environment if they are not set.
enum kvf_status kvf_config_set(struct kvf_config *config, const char *name, const char *value);

// Adds the next layer's tensor. `strides` counts elements, and is null for a contiguous tensor.
//
// The memory must stay valid until every fabric made from this configuration has been freed.
enum kvf_status kvf_config_add_tensor(struct kvf_config *config,
                                      void *data,
                                      int32_t device,
                                      size_t axes,
                                      const int64_t *shape,
                                      const int64_t *strides);

// Fabrics that were made from it go on.
void kvf_config_free(struct kvf_config *config);

// Allocates zeroed memory. Put all of one fabric's tensors in one allocation.
enum kvf_status kvf_memory_new(size_t bytes, struct kvf_memory **out);

// Its first byte.
void *kvf_memory_data(const struct kvf_memory *memory);

// A fabric over it keeps it for as long as it needs it.
void kvf_memory_free(struct kvf_memory *memory);

// Starts the fabric's threads, and listens if the configuration says so.
enum kvf_status kvf_fabric_new(const struct kvf_config *config, struct kvf_fabric **out);

// Like kvf_fabric_new, with no tensors, for batch writes between regions on `device`. It meets only fabrics of its kind.
enum kvf_status kvf_fabric_for_regions(const struct kvf_config *config,
                                       int32_t device,
                                       struct kvf_fabric **out);

// Adds the tensors of `config`, which must have the shape of the fabric's own, with any number of pages. It returns once
// the lanes reach them. The result has the same peers, and freeing it takes only these tensors out.
enum kvf_status kvf_fabric_add_cache(const struct kvf_fabric *fabric,
                                     const struct kvf_config *config,
                                     struct kvf_fabric **out);

// The "host:port" at which peers reach it, for as long as it lives, or null if it only dials.
const char *kvf_fabric_address(const struct kvf_fabric *fabric);

// Cancels what is under way and leaves the peers. Once it returns, nothing touches the tensors.
void kvf_fabric_free(struct kvf_fabric *fabric);

// Starts to dial the ranks of another worker, each "host:port". Wait, and then call kvf_peers_of.
enum kvf_status kvf_connect(const struct kvf_fabric *fabric,
                            const char *const *addresses,
                            size_t count,
                            struct kvf_operation **out);

// Starts to wait for the next peer that dials this fabric. Wait, and then call kvf_peers_of.
enum kvf_status kvf_accept(const struct kvf_fabric *fabric, struct kvf_operation **out);

// The seconds that `bytes` bytes for each of the peers would take now. It fails if one of them is gone.
enum kvf_status kvf_estimate(const struct kvf_peers *peers, size_t bytes, double *seconds);

// Tells the peers that this side will not send `id`, so that their receive fails now.
enum kvf_status kvf_reject(const struct kvf_peers *peers, struct kvf_id id, const char *reason);

// Tells the peers that this side will not receive `id`, so that their send or offer ends now.
enum kvf_status kvf_decline(const struct kvf_peers *peers, struct kvf_id id, const char *reason);

// Tells the peers that this side still means to take their offer `id`, whose time-out then starts again.
enum kvf_status kvf_renew(const struct kvf_peers *peers, struct kvf_id id);

// The sessions go on.
void kvf_peers_free(struct kvf_peers *peers);

// Starts a send, with nothing released yet. If `to` is null, it is an offer to whichever worker asks for `id`.
enum kvf_status kvf_send(const struct kvf_fabric *fabric,
                         const struct kvf_peers *to,
                         struct kvf_id id,
                         struct kvf_sequence sequence,
                         double timeout_s,
                         struct kvf_operation **out);

// Starts to receive the positions from `cached` on. Leave the pages alone until it has ended or been freed.
enum kvf_status kvf_receive(const struct kvf_fabric *fabric,
                            const struct kvf_peers *from,
                            struct kvf_id id,
                            struct kvf_sequence sequence,
                            size_t cached,
                            double timeout_s,
                            struct kvf_operation **out);

// Starts the next group: layers that share a page table, or a slot. Use it in place of kvf_config_add_tensor.
//
// `block_tokens` is the tokens of a page. Give 0 for slots, or to take the size of N in the group's first plane.
enum kvf_status kvf_config_add_group(struct kvf_config *config, const char *name, size_t block_tokens);

// Says that in the last group, `ranks` ranks take turns to hold `tokens` positions each, and that this is `rank`.
enum kvf_status kvf_config_set_stripe(struct kvf_config *config, size_t tokens, size_t ranks, size_t rank);

// Adds a plane to the last group. All but its memory is copied.
enum kvf_status kvf_config_add_plane(struct kvf_config *config, const struct kvf_plane *plane);

// Like kvf_send, with a table for each of the `count` groups.
enum kvf_status kvf_send_state(const struct kvf_fabric *fabric,
                               const struct kvf_peers *to,
                               struct kvf_id id,
                               const struct kvf_table *tables,
                               size_t count,
                               double timeout_s,
                               struct kvf_operation **out);

// Like kvf_extend, with a table for each of the `count` groups.
enum kvf_status kvf_extend_state(const struct kvf_operation *send, const struct kvf_table *tables, size_t count);

// Like kvf_receive, with a table for each of the `count` groups. It fails unless the sender has all that they need.
enum kvf_status kvf_receive_state(const struct kvf_fabric *fabric,
                                  const struct kvf_peers *from,
                                  struct kvf_id id,
                                  const struct kvf_table *tables,
                                  size_t count,
                                  double timeout_s,
                                  struct kvf_operation **out);

// Lets the positions before `end` of `layer` go: they are written, and will not be again. It returns at once.
//
// On a GPU they go once the `cudaStream_t` `stream` has done what it has queued. On the host it is ignored. A slot
// waits for KVF_ALL_TOKENS, and so does a row or an opaque page that goes on past `end`.
enum kvf_status kvf_release(const struct kvf_operation *send, size_t layer, size_t end, void *stream);

// Lengthens a send to `sequence`, whose table must start with the one that it has.
enum kvf_status kvf_extend(const struct kvf_operation *send, struct kvf_sequence sequence);

// Releases what is left, as kvf_release does, and sends a note of up to 64 KiB along. It returns at once.
enum kvf_status kvf_commit(const struct kvf_operation *send, const void *note, size_t note_bytes, void *stream);

// How the operation ended, or KVF_PENDING if it has not within `timeout_s`. 0 polls, and a negative one never passes.
enum kvf_status kvf_wait(const struct kvf_operation *operation, double timeout_s);

// Like kvf_wait, but it keeps the core busy and moves slices meanwhile, which spares a short hand-off its wake-ups.
enum kvf_status kvf_spin(const struct kvf_operation *operation, double timeout_s);

// Ends it, and tells the other side `reason`. It returns once the pages are the caller's again.
enum kvf_status kvf_cancel(const struct kvf_operation *operation, const char *reason);

// Cancels it first, unless it has ended.
void kvf_operation_free(struct kvf_operation *operation);

// The peers of a meeting that has ended.
enum kvf_status kvf_peers_of(const struct kvf_operation *meeting, struct kvf_peers **out);

// A figure of a hand-off that has ended: "start" and "end" (the positions that moved), "bytes", "wire_bytes",
// "rerouted", or "queued", "wire" and "exposed" in seconds.
enum kvf_status kvf_report(const struct kvf_operation *handoff, const char *name, double *value);

// The positions that moved in one group of a hand-off that has ended, from `start` up to `end`.
enum kvf_status kvf_report_group(const struct kvf_operation *handoff, size_t group, size_t *start, size_t *end);

// The sender's note, from a receive that has ended. It is valid until the receive is freed.
enum kvf_status kvf_note(const struct kvf_operation *receive, const void **note, size_t *note_bytes);

// An empty queue.
enum kvf_status kvf_queue_new(struct kvf_queue **out);

// A descriptor for poll or epoll that is readable while an id may be waiting, or else -1. Neither read nor close it.
int kvf_queue_descriptor(const struct kvf_queue *queue);

// Has the queue give `id` once, when the operation has ended or been freed. kvf_wait then says how it ended.
enum kvf_status kvf_queue_add(const struct kvf_queue *queue, const struct kvf_operation *operation, struct kvf_id id);

// The next id, or KVF_PENDING if there is none within `timeout_s`. 0 polls, and a negative one never passes.
enum kvf_status kvf_queue_next(const struct kvf_queue *queue, double timeout_s, struct kvf_id *id);

// Its operations go on.
void kvf_queue_free(struct kvf_queue *queue);

// The rails that carried a hand-off that has ended. It stores up to `room` of them, and in `count` how many there are.
enum kvf_status kvf_report_rails(const struct kvf_operation *handoff,
                                 struct kvf_rail *rails,
                                 size_t room,
                                 size_t *count);

// Like kvf_report_rails, for the rails of each of the peers in turn, as they are now.
enum kvf_status kvf_peers_rails(const struct kvf_peers *peers, struct kvf_rail *rails, size_t room, size_t *count);

// Registers memory on the fabric's device, once for all peers. It returns once the lanes reach it.
//
// The memory must stay valid until the region or the fabric has been freed. While a fence is open, a peer may write any
// of it.
enum kvf_status kvf_register(const struct kvf_fabric *fabric,
                             int32_t device,
                             const struct kvf_segment *segments,
                             size_t count,
                             struct kvf_region **out);

// Makes a region larger. The segments must contain all that it has. No batch is disturbed.
enum kvf_status kvf_region_grow(const struct kvf_region *region,
                                int32_t device,
                                const struct kvf_segment *segments,
                                size_t count);

// Fails the batches that use it. Once it returns, nothing touches the memory.
void kvf_region_free(struct kvf_region *region);

// Lets peers write into this fabric's regions under `id`, until the fence is freed.
enum kvf_status kvf_admit_writes(const struct kvf_fabric *fabric, struct kvf_id id, struct kvf_fence **out);

// Once it returns, which never depends on a peer, no batch under its id writes another byte.
void kvf_fence_free(struct kvf_fence *fence);

// Starts to write up to 65,536 ranges, of less than 4 GiB together, to one peer that admits writes under `id`.
//
// Success means that every byte lies in the peer's memory. Leave the sources alone until it has ended or been freed.
enum kvf_status kvf_write(const struct kvf_fabric *fabric,
                          const struct kvf_peers *to,
                          struct kvf_id id,
                          const struct kvf_range *ranges,
                          size_t count,
                          double timeout_s,
                          struct kvf_operation **out);

// Why this thread's latest failed call failed, in UTF-8. It is never null, and is valid until its next one fails.
const char *kvf_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVFABRIC_H */
