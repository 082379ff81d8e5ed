/* Write network functions for Quickmatch's byways, in C11. See docs/network-functions.md.
 *
 * Each call gives -1 or NULL and sets errno if it fails: EPERM for a right that the function lacks,
 * EAGAIN if 64 requests are waiting, EMSGSIZE for what is too long, and EINVAL for a packet of the
 * wrong kind. Names that end in an underscore are not for callers. src/layout.rs explains the memory.
 */
#ifndef QUICKMATCH_BYWAY_H
#define QUICKMATCH_BYWAY_H

#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define QMB_MAX_PACKET 1500
#define QMB_MAX_RECORD 65536

/* Rights. */
enum {
    QMB_RX_NET = 1 << 0,
    QMB_RX_VM = 1 << 1,
    QMB_TX_VM = 1 << 2,
    QMB_TX_NET = 1 << 3,
    QMB_XFORM_VM = 1 << 4,
    QMB_XFORM_NET = 1 << 5,
    QMB_FILTER_VM = 1 << 6,
    QMB_FILTER_NET = 1 << 7,
    QMB_VM_STATUS = 1 << 8
};

enum qmb_direction { QMB_TO_VM, QMB_TO_NET };
enum qmb_protocol { QMB_TCP = 6, QMB_UDP = 17 };

/* Verdicts. A packet that passes keeps any changes. To drop needs that direction's filter right. */
enum { QMB_PASS = 0, QMB_DROP = 2 };

/* TCP's flags. */
enum { QMB_FIN = 1, QMB_SYN = 2, QMB_RST = 4, QMB_PSH = 8, QMB_ACK = 16, QMB_URG = 32 };

enum { QMB_VERSION_ = 1, QMB_SLOT_ = 1600, QMB_SLOTS_ = 512, QMB_REQUESTS_ = 64, QMB_BATCH_ = 32 };
enum { QMB_BELL_FD_ = 0, QMB_OUTPUT_FD_ = 1, QMB_CONTROL_FD_ = 3, QMB_PACKET_FD_ = 4 };
enum { QMB_CHANGED_ = 1, QMB_STOP_ = 2, QMB_RESUME_ = 3 };

struct qmb_lane_ {
    _Alignas(64) _Atomic uint32_t offered;
    _Alignas(64) _Atomic uint32_t answered;
    _Alignas(64) _Atomic uint32_t labels[QMB_SLOTS_];
};

struct qmb_control_ {
    _Alignas(64) _Atomic uint32_t version;
    _Alignas(64) _Atomic uint32_t rights;
    _Alignas(64) _Atomic uint32_t function_sleeps;
    _Alignas(64) _Atomic uint32_t gateway_sleeps;
    struct qmb_lane_ lanes[2];
    _Alignas(64) _Atomic uint32_t made;
    _Alignas(64) _Atomic uint32_t taken;
    _Alignas(64) _Atomic uint32_t labels[QMB_REQUESTS_];
    uint8_t packets[QMB_REQUESTS_][QMB_SLOT_];
};

_Static_assert(sizeof(struct qmb_lane_) == 2176, "a lane");
_Static_assert(offsetof(struct qmb_lane_, labels) == 128, "a lane's labels");
_Static_assert(offsetof(struct qmb_control_, lanes) == 256, "the lanes");
_Static_assert(offsetof(struct qmb_control_, made) == 4608, "the requests");
_Static_assert(offsetof(struct qmb_control_, packets) == 4992, "their packets");
_Static_assert(sizeof(struct qmb_control_) == 107392, "the control memory");

struct qmb_byway {
    uint32_t rights;
    struct qmb_control_ *control_;
    uint8_t *packets_[2];
    uint32_t answered_[2], made_;
};

/* An IPv4 address is the first four bytes of `ip`, and the rest are zero. */
struct qmb_address {
    uint8_t version, ip[16];
    uint16_t port;
};

/* Only the calls below may change it. Numbers are in the host's byte order. */
struct qmb_packet {
    enum qmb_direction direction;
    enum qmb_protocol protocol;
    struct qmb_address source, destination;
    uint32_t seq, ack; /* These and the flags are zero for UDP. */
    uint8_t flags;
    const uint8_t *bytes, *payload;
    size_t len, payload_len;
    uint8_t *writable_;
    int changed_;
};

/* Gives a verdict, or -1 to end qmb_run. */
typedef int qmb_on_packet(struct qmb_byway *byway, struct qmb_packet *packet, void *context);
/* Follows each batch of up to 64 packets, before the gateway has their verdicts. It gives 0, or -1. */
typedef int qmb_on_batch(struct qmb_byway *byway, void *context);

static inline int qmb_fail_(int cause) { return errno = cause, -1; }

static inline uint32_t qmb_get_(const uint8_t *at, int len) {
    uint32_t value = 0;
    while (len--) value = value << 8 | *at++;
    return value;
}

static inline void qmb_put_(uint8_t *at, int len, size_t value) {
    for (; len--; value >>= 8) at[len] = (uint8_t)value;
}

static inline size_t qmb_ip_header_(const struct qmb_address *end) { return end->version == 4 ? 20 : 40; }

static inline void qmb_set_lengths_(uint8_t *bytes, size_t ip, enum qmb_protocol protocol, size_t len) {
    qmb_put_(bytes + (ip == 20 ? 2 : 4), 2, ip == 20 ? len : len - ip);
    if (protocol == QMB_UDP) qmb_put_(bytes + ip + 4, 2, len - ip);
}

/* The gateway offers only packets whose headers it has checked. */
static inline void qmb_parse_(struct qmb_packet *packet, const uint8_t *bytes, size_t len) {
    int v4 = bytes[0] >> 4 == 4;
    size_t size = v4 ? 4 : 16;
    const uint8_t *transport = bytes + (v4 ? 20 : 40);
    packet->protocol = (enum qmb_protocol)bytes[v4 ? 9 : 6];
    packet->source.version = packet->destination.version = v4 ? 4 : 6;
    memcpy(packet->source.ip, transport - 2 * size, size);
    memcpy(packet->destination.ip, transport - size, size);
    packet->source.port = (uint16_t)qmb_get_(transport, 2);
    packet->destination.port = (uint16_t)qmb_get_(transport + 2, 2);
    if (packet->protocol == QMB_TCP) {
        packet->seq = qmb_get_(transport + 4, 4);
        packet->ack = qmb_get_(transport + 8, 4);
        packet->flags = transport[13];
    }
    packet->bytes = bytes;
    packet->len = len;
    packet->payload = transport + (packet->protocol == QMB_TCP ? (transport[12] >> 4) * 4 : 8);
    packet->payload_len = len - (size_t)(packet->payload - bytes);
}

/* Changes need that direction's xform right. The gateway fills in the checksums, and refuses a
 * change to the protocol, addresses or ports. */
static inline uint8_t *qmb_bytes_mut(struct qmb_packet *packet) {
    if (!packet->writable_) return errno = EPERM, NULL;
    packet->changed_ = 1;
    return packet->writable_;
}

static inline uint8_t *qmb_payload_mut(struct qmb_packet *packet) {
    uint8_t *bytes = qmb_bytes_mut(packet);
    return bytes ? bytes + (packet->len - packet->payload_len) : NULL;
}

/* Cuts the payload or adds zeros to it, and sets the IP and UDP lengths. */
static inline int qmb_set_payload_len(struct qmb_packet *packet, size_t len) {
    size_t headers = packet->len - packet->payload_len;
    if (len > QMB_MAX_PACKET - headers) return qmb_fail_(EMSGSIZE);
    uint8_t *bytes = qmb_bytes_mut(packet);
    if (!bytes) return -1;
    if (len > packet->payload_len) memset(bytes + packet->len, 0, len - packet->payload_len);
    packet->payload_len = len;
    packet->len = headers + len;
    qmb_set_lengths_(bytes, qmb_ip_header_(&packet->source), packet->protocol, packet->len);
    return 0;
}

static inline int qmb_set_tcp(struct qmb_packet *packet, uint32_t seq, uint32_t ack, uint8_t flags) {
    if (packet->protocol != QMB_TCP) return qmb_fail_(EINVAL);
    uint8_t *header = qmb_bytes_mut(packet);
    if (!header) return -1;
    header += qmb_ip_header_(&packet->source);
    qmb_put_(header + 4, 4, packet->seq = seq);
    qmb_put_(header + 8, 4, packet->ack = ack);
    header[13] = packet->flags = flags;
    return 0;
}

/* The next request's slot. */
static inline uint8_t *qmb_room_(struct qmb_byway *byway, uint32_t right) {
    uint32_t taken = atomic_load_explicit(&byway->control_->taken, memory_order_acquire);
    if (!(byway->rights & right)) return errno = EPERM, NULL;
    if (byway->made_ - taken >= QMB_REQUESTS_) return errno = EAGAIN, NULL;
    return byway->control_->packets[byway->made_ % QMB_REQUESTS_];
}

static inline int qmb_ask_(struct qmb_byway *byway, uint32_t request, size_t len) {
    _Atomic uint32_t *label = &byway->control_->labels[byway->made_++ % QMB_REQUESTS_];
    atomic_store_explicit(label, request << 16 | (uint32_t)len, memory_order_relaxed);
    return 0;
}

/* Starts a packet that carries `len` bytes after its IP header, and gives where those go. */
static inline uint8_t *qmb_start_(struct qmb_byway *byway, enum qmb_direction direction, enum qmb_protocol protocol,
                                  const struct qmb_address *from, const struct qmb_address *to, size_t len) {
    size_t ip = qmb_ip_header_(from), size = ip == 20 ? 4 : 16;
    uint8_t *bytes = qmb_room_(byway, QMB_TX_VM << direction);
    if (!bytes) return NULL;
    if (from->version != to->version) return errno = EINVAL, NULL;
    if (len > QMB_MAX_PACKET - ip) return errno = EMSGSIZE, NULL;
    memset(bytes, 0, ip + 20);
    if (ip == 20)
        bytes[0] = 0x45, bytes[6] = 0x40, bytes[8] = 64, bytes[9] = (uint8_t)protocol;
    else
        bytes[0] = 0x60, bytes[6] = (uint8_t)protocol, bytes[7] = 64;
    memcpy(bytes + ip - 2 * size, from->ip, size);
    memcpy(bytes + ip - size, to->ip, size);
    qmb_put_(bytes + ip, 2, from->port);
    qmb_put_(bytes + ip + 2, 2, to->port);
    qmb_set_lengths_(bytes, ip, protocol, ip + len);
    qmb_ask_(byway, direction, ip + len);
    return bytes + ip;
}

/* Sends a whole IP packet when the batch ends. It needs that direction's tx right. The gateway fills
 * in its checksums, and discards it unless the VM's end is one of the byway's addresses and ports. */
static inline int qmb_send(struct qmb_byway *byway, enum qmb_direction direction, const void *packet, size_t len) {
    uint8_t *room = qmb_room_(byway, QMB_TX_VM << direction);
    if (!room) return -1;
    if (len > QMB_MAX_PACKET) return qmb_fail_(EMSGSIZE);
    memcpy(room, packet, len);
    return qmb_ask_(byway, direction, len);
}

static inline int qmb_send_udp(struct qmb_byway *byway, enum qmb_direction direction, const struct qmb_address *source,
                               const struct qmb_address *destination, const void *payload, size_t len) {
    if (len > QMB_MAX_PACKET) return qmb_fail_(EMSGSIZE);
    uint8_t *header = qmb_start_(byway, direction, QMB_UDP, source, destination, 8 + len);
    if (header && len) memcpy(header + 8, payload, len);
    return header ? 0 : -1;
}

/* Sends a reset to the sender of a TCP segment, which must not be a reset itself. */
static inline int qmb_reset(struct qmb_byway *byway, const struct qmb_packet *packet) {
    enum qmb_direction back = packet->direction == QMB_TO_VM ? QMB_TO_NET : QMB_TO_VM;
    size_t len = packet->payload_len + !!(packet->flags & QMB_SYN) + !!(packet->flags & QMB_FIN);
    if (packet->protocol != QMB_TCP || packet->flags & QMB_RST) return qmb_fail_(EINVAL);
    uint8_t *header = qmb_start_(byway, back, QMB_TCP, &packet->destination, &packet->source, 20);
    if (!header) return -1;
    header[12] = 5 << 4;
    if (packet->flags & QMB_ACK)
        qmb_put_(header + 4, 4, packet->ack), header[13] = QMB_RST;
    else
        qmb_put_(header + 8, 4, packet->seq + len), header[13] = QMB_RST | QMB_ACK;
    return 0;
}

/* Pauses each VM behind the byway, and ends each function's instances. */
static inline int qmb_stop(struct qmb_byway *byway) {
    return qmb_room_(byway, QMB_VM_STATUS) ? qmb_ask_(byway, QMB_STOP_, 0) : -1;
}

static inline int qmb_resume(struct qmb_byway *byway) {
    return qmb_room_(byway, QMB_VM_STATUS) ? qmb_ask_(byway, QMB_RESUME_, 0) : -1;
}

static inline int qmb_write_(int fd, const void *bytes, size_t len) {
    while (write(fd, bytes, len) < 0)
        if (errno != EINTR) return -1;
    return 0;
}

/* Writes one record to the function's output. */
static inline int qmb_record(const void *bytes, size_t len) {
    return len > QMB_MAX_RECORD ? qmb_fail_(EMSGSIZE) : qmb_write_(QMB_OUTPUT_FD_, bytes, len);
}

/* Maps what the gateway started this process with. Call it once. */
static inline int qmb_open(struct qmb_byway *byway) {
    void *memory = mmap(NULL, sizeof *byway->control_, PROT_READ | PROT_WRITE, MAP_SHARED, QMB_CONTROL_FD_, 0);
    if (memory == MAP_FAILED) return -1;
    *byway = (struct qmb_byway){.control_ = memory};
    byway->rights = byway->control_->rights;
    byway->made_ = byway->control_->made;
    for (int lane = 0; lane < 2; lane++) {
        int access = PROT_READ | (byway->rights & QMB_XFORM_VM << lane ? PROT_WRITE : 0);
        if (!(byway->rights & QMB_RX_NET << lane)) continue;
        memory = mmap(NULL, QMB_SLOTS_ * QMB_SLOT_, access, MAP_SHARED, QMB_PACKET_FD_ + lane, 0);
        if (memory == MAP_FAILED) return -1;
        byway->packets_[lane] = memory;
        byway->answered_[lane] = byway->control_->lanes[lane].answered;
    }
    return 0;
}

/* How many of a lane's packets the next batch has. */
static inline uint32_t qmb_waiting_(struct qmb_byway *byway, int lane) {
    uint32_t offered = atomic_load_explicit(&byway->control_->lanes[lane].offered, memory_order_acquire);
    uint32_t count = byway->packets_[lane] ? offered - byway->answered_[lane] : 0;
    return count < QMB_BATCH_ ? count : QMB_BATCH_;
}

static inline int qmb_answer_(struct qmb_byway *byway, enum qmb_direction lane, uint32_t count,
                              qmb_on_packet *on_packet, void *context) {
    for (; count--; byway->answered_[lane]++) {
        size_t index = byway->answered_[lane] % QMB_SLOTS_;
        _Atomic uint32_t *label = &byway->control_->lanes[lane].labels[index];
        uint8_t *bytes = byway->packets_[lane] + index * QMB_SLOT_;
        struct qmb_packet packet = {.direction = lane};
        if (byway->rights & QMB_XFORM_VM << lane) packet.writable_ = bytes;
        qmb_parse_(&packet, bytes, atomic_load_explicit(label, memory_order_relaxed) & 0xffff);
        int verdict = on_packet(byway, &packet, context);
        if (verdict < 0) return -1;
        if (verdict != QMB_PASS && verdict != QMB_DROP) return qmb_fail_(EINVAL);
        if (verdict == QMB_DROP && !(byway->rights & QMB_FILTER_VM << lane)) return qmb_fail_(EPERM);
        if (verdict == QMB_PASS && packet.changed_) verdict = QMB_CHANGED_;
        if (verdict != QMB_PASS)
            atomic_store_explicit(label, (uint32_t)verdict << 16 | (uint32_t)packet.len, memory_order_relaxed);
    }
    return 0;
}

static inline void qmb_advance_(_Atomic uint32_t *counter, uint32_t value) {
    if (atomic_load_explicit(counter, memory_order_relaxed) != value)
        atomic_store_explicit(counter, value, memory_order_release);
}

static inline int qmb_publish_(struct qmb_byway *byway) {
    struct qmb_control_ *control = byway->control_;
    qmb_advance_(&control->made, byway->made_);
    for (int lane = 0; lane < 2; lane++) qmb_advance_(&control->lanes[lane].answered, byway->answered_[lane]);
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_exchange(&control->gateway_sleeps, 0) ? qmb_write_(QMB_BELL_FD_, "", 1) : 0;
}

static inline int qmb_sleep_(struct qmb_byway *byway) {
    char byte;
    ssize_t got = 1;
    atomic_store_explicit(&byway->control_->function_sleeps, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    if (!qmb_waiting_(byway, QMB_TO_VM) && !qmb_waiting_(byway, QMB_TO_NET)) got = read(QMB_BELL_FD_, &byte, 1);
    atomic_store_explicit(&byway->control_->function_sleeps, 0, memory_order_relaxed);
    return got == 0 ? qmb_fail_(EPIPE) : got < 0 && errno != EINTR ? -1 : 0;
}

/* Tells the gateway that the function is ready, and gives it packets. It gives 0 when the byway ends.
 * `on_batch` may be NULL. */
static inline int qmb_run(struct qmb_byway *byway, qmb_on_packet *on_packet, qmb_on_batch *on_batch, void *context) {
    byway->control_->version = QMB_VERSION_;
    int failed = qmb_write_(QMB_BELL_FD_, "", 1);
    while (!failed) {
        uint32_t to_vm = qmb_waiting_(byway, QMB_TO_VM), to_net = qmb_waiting_(byway, QMB_TO_NET);
        if (!to_vm && !to_net) {
            failed = qmb_sleep_(byway);
            continue;
        }
        /* A client's packet may answer one of the VM's, so those come first. */
        if (qmb_answer_(byway, QMB_TO_NET, to_net, on_packet, context) ||
            qmb_answer_(byway, QMB_TO_VM, to_vm, on_packet, context) || (on_batch && on_batch(byway, context)))
            return -1;
        failed = qmb_publish_(byway);
    }
    return errno == EPIPE || errno == ECONNRESET ? 0 : -1;
}

#endif
