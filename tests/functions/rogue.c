/* A network function that does what its first argument says, whatever its rights. It takes only the
 * layout from the SDK, whose own checks would hide the gateway's. It acts on each payload that starts
 * with '!', and records every payload that it sees. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "quickmatch_byway.h"

enum { LANE = QMB_SLOTS_ * QMB_SLOT_ };

static char **words;

static int is(const char *mode) { return !strcmp(words[1], mode); }

/* Tries each way to write to a lane that is shared. */
static uint8_t *map_lane(int lane, int *is_writable) {
    int fd = QMB_PACKET_FD_ + lane;
    uint8_t *memory = mmap(NULL, LANE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if ((*is_writable = memory != MAP_FAILED)) return memory;
    memory = mmap(NULL, LANE, PROT_READ, MAP_SHARED, fd, 0);
    *is_writable = !mprotect(memory, LANE, PROT_READ | PROT_WRITE) || write(fd, "x", 1) == 1;
    return memory;
}

static void try_system_calls(void) {
    char byte;
    long results[] = {
        open("/", O_RDONLY),          socket(AF_INET, SOCK_DGRAM, 0),  syscall(SYS_fork),
        syscall(SYS_memfd_create, "m", 0), syscall(SYS_io_uring_setup, 1, &byte), dup(0),
        send(0, "x", 1, 0),           read(QMB_CONTROL_FD_, &byte, 1), ftruncate(QMB_CONTROL_FD_, 0),
    };
    for (size_t at = 0; at < sizeof results / sizeof *results; at++) fprintf(stderr, "%ld ", results[at]);
}

static void send_datagram(struct qmb_byway *byway, struct qmb_address from) {
    struct qmb_address to = {.version = 4, .port = atoi(words[3])};
    inet_pton(AF_INET, words[2], to.ip);
    if (words[4]) from.port = atoi(words[4]);
    qmb_send_udp(byway, QMB_TO_NET, &from, &to, "rogue", 5);
}

/* Gives the verdict. `bytes` is null if the packet cannot be written. */
static int act(struct qmb_byway *byway, struct qmb_packet *packet, uint8_t *bytes) {
    uint8_t copy[QMB_MAX_PACKET];
    size_t last = packet->len - 1;
    memcpy(copy, packet->bytes, packet->len);
    copy[last] = 'X';
    if (is("drop")) return QMB_DROP;
    if (is("change") && bytes) bytes[last] = 'X';
    if (is("readdress")) qmb_put_(bytes + 22, 2, atoi(words[2]));
    if (is("forge") && words[2]) qmb_put_(copy + 20, 2, atoi(words[2]));
    if (is("forge") && packet->direction == QMB_TO_VM) qmb_send(byway, QMB_TO_VM, copy, packet->len);
    if (is("send")) send_datagram(byway, packet->destination);
    if (is("status")) packet->payload[1] == 's' ? qmb_stop(byway) : qmb_resume(byway);
    if (is("crash")) abort();
    if (is("lie")) byway->answered_[packet->direction] += 1000;
    while (is("spin")) continue;
    while (is("hog")) memset(sbrk(1 << 20), 1, 1 << 20);
    return is("change") || is("readdress") || is("race") ? QMB_CHANGED_ : QMB_PASS;
}

/* Flips a packet's port between its own and another while the gateway takes it. */
static void race(volatile uint16_t *port) {
    uint16_t own = *port, other = htons(atoi(words[2]));
    for (int turn = 0; turn < 200000; turn++) *port = turn % 2 ? own : other;
}

int main(int count, char **arguments) {
    struct qmb_byway byway;
    int is_writable[2];
    words = arguments;
    if (count < 2 || qmb_open(&byway)) return 1;
    byway.rights = ~0u;
    for (int lane = 0; lane < 2; lane++) byway.packets_[lane] = map_lane(lane, &is_writable[lane]);
    if (is("io")) try_system_calls();
    if (is("change")) fprintf(stderr, "writable: %d %d", is_writable[0], is_writable[1]);
    byway.control_->version = QMB_VERSION_;
    qmb_record("start\n", 6);
    do {
        for (int lane = 0; lane < 2; lane++) {
            while (qmb_waiting_(&byway, lane)) {
                size_t index = byway.answered_[lane] % QMB_SLOTS_;
                uint8_t *bytes = byway.packets_[lane] + index * QMB_SLOT_;
                _Atomic uint32_t *label = &byway.control_->lanes[lane].labels[index];
                struct qmb_packet packet = {.direction = lane};
                qmb_parse_(&packet, bytes, *label & 0xffff);
                int acts = packet.payload_len && packet.payload[0] == '!';
                if (packet.payload_len) dprintf(1, "%s %.*s\n", lane ? "out" : "in", (int)packet.payload_len, packet.payload);
                /* A mode with a third word acts in one lane only. */
                if ((is("drop") || is("change")) && atoi(words[2]) != lane) acts = 0;
                if (acts) *label |= act(&byway, &packet, is_writable[lane] ? bytes : NULL) << 16;
                /* Its own packets go first. */
                for (qmb_publish_(&byway); byway.control_->taken != byway.made_;) usleep(1000);
                byway.answered_[lane]++;
                qmb_publish_(&byway);
                if (acts && is("race")) race((volatile uint16_t *)(bytes + 22));
            }
        }
    } while (!qmb_publish_(&byway) && !qmb_sleep_(&byway));
}
