// A batch write under a fence, heard of through a queue, and a cache that is added to a running fabric.
#include <kvfabric.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, kvf_last_error()), exit(1)))
#define OK(call) CHECK((call) == KVF_OK)

static kvf_config *configure(void) {
    kvf_config *config = kvf_config_new();
    OK(kvf_config_set(config, "model", "m"));
    OK(kvf_config_set(config, "listen", "127.0.0.1:0"));
    return config;
}

static kvf_peers *meet(kvf_fabric *from, kvf_fabric *to) {
    const char *address = kvf_fabric_address(to);
    kvf_operation *meeting;
    kvf_peers *peers;
    OK(kvf_connect(from, &address, 1, &meeting));
    OK(kvf_wait(meeting, 60));
    OK(kvf_peers_of(meeting, &peers));
    kvf_operation_free(meeting);
    return peers;
}

static void write_batches(void) {
    static char source[] = "layer by layer", place[16];
    kvf_config *config = configure();
    kvf_fabric *writer, *target;
    OK(kvf_fabric_for_regions(config, KVF_HOST, &writer));
    OK(kvf_fabric_for_regions(config, KVF_HOST, &target));
    kvf_peers *peer = meet(writer, target);
    kvf_region *ours, *theirs;
    OK(kvf_register(writer, KVF_HOST, &(kvf_segment){source, sizeof source}, 1, &ours));
    CHECK(kvf_register(target, KVF_HOST, &(kvf_segment){NULL, 4}, 1, &theirs) == KVF_TENSOR);
    OK(kvf_register(target, KVF_HOST, &(kvf_segment){place, 4}, 1, &theirs));
    OK(kvf_region_grow(theirs, KVF_HOST, &(kvf_segment){place, sizeof place}, 1));

    kvf_id id = {0, 7}, ended;
    kvf_range ranges[] = {{source + 6, (uintptr_t)place, 3}, {source, (uintptr_t)place + 3, 5}};
    kvf_fence *fence;
    kvf_queue *queue;
    kvf_operation *writing;
    OK(kvf_admit_writes(target, id, &fence));
    OK(kvf_queue_new(&queue));
    CHECK(kvf_queue_next(queue, 0, &ended) == KVF_PENDING);
    OK(kvf_write(writer, peer, id, ranges, 2, 60, &writing));
    OK(kvf_queue_add(queue, writing, (kvf_id){1, 2}));
    CHECK(poll(&(struct pollfd){.fd = kvf_queue_descriptor(queue), .events = POLLIN}, 1, 60000) == 1);
    OK(kvf_queue_next(queue, 60, &ended));
    OK(kvf_wait(writing, 0));
    CHECK(ended.high == 1 && ended.low == 2 && !strcmp(place, "by layer"));
    kvf_operation_free(writing);

    kvf_fence_free(fence);
    memset(place, 0, sizeof place);
    OK(kvf_write(writer, peer, id, ranges, 2, 60, &writing));
    CHECK(kvf_spin(writing, 60) == KVF_CANCELLED && !place[0]);
    kvf_operation_free(writing);
    kvf_queue_free(queue);
    kvf_region_free(ours);
    kvf_fabric_free(writer);
    kvf_fabric_free(target);
    kvf_region_free(theirs);
    kvf_peers_free(peer);
    kvf_config_free(config);
}

static kvf_config *pool(float *data, int64_t pages) {
    kvf_config *config = configure();
    OK(kvf_config_set(config, "axes", "B2NHD"));
    OK(kvf_config_set(config, "dtype", "f32"));
    OK(kvf_config_add_tensor(config, data, KVF_HOST, 5, (int64_t[]){pages, 2, 1, 1, 1}, NULL));
    return config;
}

static void add_a_cache(void) {
    static float source[4] = {3, 4}, first[4], larger[8];
    kvf_config *configs[] = {pool(source, 2), pool(first, 2), pool(larger, 4)};
    kvf_fabric *sender, *receiver, *added;
    OK(kvf_fabric_new(configs[0], &sender));
    OK(kvf_fabric_new(configs[1], &receiver));
    kvf_peers *peer = meet(receiver, sender);
    OK(kvf_fabric_add_cache(receiver, configs[2], &added));
    kvf_operation *send, *receive;
    OK(kvf_send(sender, NULL, (kvf_id){0, 1}, (kvf_sequence){(uint32_t[]){0}, 1, 1}, 60, &send));
    OK(kvf_commit(send, NULL, 0, NULL));
    OK(kvf_receive(added, peer, (kvf_id){0, 1}, (kvf_sequence){(uint32_t[]){3}, 1, 1}, 0, 60, &receive));
    OK(kvf_wait(receive, 60));
    CHECK(larger[6] == 3 && larger[7] == 4);
    kvf_fabric_free(added);
    OK(kvf_estimate(peer, 1, &(double){0}));
    kvf_operation_free(send);
    kvf_operation_free(receive);
    kvf_fabric_free(sender);
    kvf_fabric_free(receiver);
    kvf_peers_free(peer);
    for (int at = 0; at < 3; at++) kvf_config_free(configs[at]);
}

int main(void) {
    write_batches();
    add_a_cache();
    puts("Batches, fences, queues and added caches work from C.");
}
