// A hybrid model's state between two fabrics, with unlike block sizes and a window that starts late.
#include <assert.h>
#include <kvfabric.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(call) check(call, __LINE__)
enum { TOKENS = 24, SLOTS = 2, STATE = 100000 };

typedef struct {
    float keys[TOKENS][2][4];
    uint8_t state[SLOTS][STATE];
    kvf_fabric *fabric;
} side;

static side sender, receiver;

static void check(kvf_status status, int line) {
    if (status != KVF_OK) {
        fprintf(stderr, "line %d: %s\n", line, kvf_last_error());
        exit(1);
    }
}

static kvf_status start(side *side, int64_t block, const char *format) {
    kvf_config *config = kvf_config_new();
    int64_t keys[] = {TOKENS / block, block, 2, 4}, state[] = {SLOTS, STATE};
    kvf_plane key_plane = {.layer = "0", .name = "k", .axes = "BNHD", .format = "f32", .shape = keys};
    kvf_plane state_plane = {.layer = "1", .name = "state", .axes = "SD", .format = format, .shape = state};
    key_plane.data = side->keys;
    state_plane.data = side->state;
    key_plane.device = state_plane.device = KVF_HOST;
    assert(kvf_config_add_plane(config, &key_plane) == KVF_ARGUMENT && strstr(kvf_last_error(), "no group yet"));
    OK(kvf_config_set(config, "model", "m"));
    OK(kvf_config_set(config, "listen", "127.0.0.1:0"));
    OK(kvf_config_add_group(config, "window", 0));
    OK(kvf_config_add_plane(config, &key_plane));
    OK(kvf_config_add_group(config, "recurrent", 0));
    kvf_status status = kvf_config_add_plane(config, &state_plane);
    status = status == KVF_OK ? kvf_fabric_new(config, &side->fabric) : status;
    kvf_config_free(config);
    return status;
}

static kvf_status meet(kvf_peers **peers) {
    const char *address = kvf_fabric_address(sender.fabric);
    kvf_operation *meeting;
    OK(kvf_connect(receiver.fabric, &address, 1, &meeting));
    kvf_wait(meeting, 60);
    kvf_status status = kvf_peers_of(meeting, peers);
    kvf_operation_free(meeting);
    return status;
}

int main(void) {
    kvf_peers *peers;
    setenv("KVFABRIC_LANE", "tcp", 1);
    assert(start(&sender, 4, "my own") == KVF_TENSOR && strstr(kvf_last_error(), "needs element_bytes"));
    OK(start(&sender, 4, "float8_e4m3fn"));
    OK(start(&receiver, 6, "float8_e5m2"));
    assert(meet(&peers) == KVF_MISMATCH && strstr(kvf_last_error(), "float8_e5m2 here, float8_e4m3fn there"));
    kvf_fabric_free(receiver.fabric);
    OK(start(&receiver, 6, "float8_e4m3fn"));
    OK(meet(&peers));

    for (int token = 0; token < TOKENS; token++) sender.keys[token][1][3] = (float)token;
    memset(sender.state[1], 7, STATE);
    uint32_t pages[] = {0, 1, 2, 3, 4, 5};
    kvf_id id = {.low = 1};
    kvf_table asked[] = {
        {.pages = pages, .page_count = 4, .tokens = 22, .start = 6, .spare_at_start = 4},
        {.pages = pages, .page_count = 1, .tokens = 22},
    };
    kvf_table held[] = {{.pages = pages, .page_count = 6, .tokens = 12, .start = 8}, {0}};
    kvf_operation *send, *receive;
    OK(kvf_send_state(sender.fabric, NULL, id, held, 2, 60, &send));
    OK(kvf_renew(peers, id));
    assert(kvf_receive_state(receiver.fabric, peers, id, asked, 1, 60, &receive) == KVF_ARGUMENT);
    OK(kvf_receive_state(receiver.fabric, peers, id, asked, 2, 60, &receive));
    OK(kvf_release(send, 0, 12, NULL));
    held[0].tokens = 22;
    held[1] = (kvf_table){.pages = pages + 1, .page_count = 1, .tokens = 22};
    OK(kvf_extend_state(send, held, 2));
    OK(kvf_commit(send, NULL, 0, NULL));
    OK(kvf_wait(receive, 60));

    for (int token = 0; token < TOKENS; token++) {
        assert(receiver.keys[token][1][3] == (token >= 8 && token < 22 ? token : 0));
    }
    assert(memcmp(receiver.state[0], sender.state[1], STATE) == 0);
    size_t first, end, count;
    OK(kvf_report_group(receive, 0, &first, &end));
    assert(first == 8 && end == 22);
    kvf_rail rail;
    OK(kvf_report_rails(receive, &rail, 1, &count));
    assert(count == 1 && strcmp(rail.name, "tcp") == 0 && rail.bytes == STATE + 14 * sizeof sender.keys[0]);
    OK(kvf_peers_rails(peers, NULL, 0, &count));
    OK(kvf_peers_rails(peers, &rail, count, &count));
    assert(rail.up && !rail.standby && rail.bytes > STATE && strstr(rail.description, "streams"));

    kvf_operation_free(send);
    kvf_operation_free(receive);
    kvf_peers_free(peers);
    kvf_fabric_free(sender.fabric);
    kvf_fabric_free(receiver.fabric);
    puts("the whole state has landed");
}
