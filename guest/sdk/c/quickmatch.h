/* Passes buffers and regions between Quickmatch functions, with no copy. See docs/shared-memory.md.
 *
 * A connection is a TCP socket, so close, poll, O_NONBLOCK and SO_RCVTIMEO apply to it. Each function
 * gives -1 and sets errno if it fails. What could not be sent is still the caller's.
 */
#ifndef QUICKMATCH_H
#define QUICKMATCH_H

#include <errno.h>
#include <netinet/in.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define QM_MAX_BUFFER 65536
#define QM_MAX_NAME 255

/* What qm_recv gives. A region that is shared can only be read. */
enum { QM_END, QM_BUFFER, QM_REGION, QM_SHARED_REGION };

/* What qm_invoke gives. */
enum { QM_RESULT, QM_FUNCTION_ERROR, QM_REFUSED };

struct qm_message {
    void *data;
    size_t len;
};

/* Not for callers. It jumps to the gate, which is much quicker than `syscall` on some hosts. */
static inline long qm_call_(long call, long a, long b, long c, long d) {
    static long known;
    long result = 0x514d00, gate = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!gate) {
        __asm__ volatile("syscall" : "=a"(gate) : "a"(result) : "rcx", "r11");
        if (gate < 0) return errno = ENOSYS, -1;
        __atomic_store_n(&known, gate, __ATOMIC_RELAXED);
    }
    register long r10 __asm__("r10") = d;
    result += call;
    /* A call that a signal interrupts starts again at the `syscall`. */
    __asm__ volatile("lea 1f(%%rip), %%rcx; jmp *%[gate]; syscall; 1:"
                     : "+a"(result)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), [gate] "r"(gate)
                     : "rcx", "r11", "memory");
    return result < 0 ? (errno = (int)-result, -1) : result;
}

static inline int qm_abandon_(int fd) {
    int cause = errno;
    close(fd);
    return errno = cause, -1;
}

static inline struct sockaddr_in qm_address_(long ip, unsigned short port) {
    struct sockaddr_in address;
    memset(&address, 0, sizeof address);
    address.sin_family = AF_INET;
    address.sin_port = htons(port);
    address.sin_addr.s_addr = htonl((in_addr_t)ip);
    return address;
}

static inline int qm_listen(unsigned short port) {
    struct sockaddr_in any = qm_address_(INADDR_ANY, port);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    return bind(fd, (struct sockaddr *)&any, sizeof any) || listen(fd, SOMAXCONN) ? qm_abandon_(fd) : fd;
}

static inline int qm_accept(int listener) { return accept(listener, NULL, NULL); }

/* `function` may end in a colon and a version or an alias. An instance is started if need be. */
static inline int qm_connect(const char *function, unsigned short port) {
    long ip = qm_call_(1, (long)function, (long)strlen(function), 0, 0);
    struct sockaddr_in peer = qm_address_(ip, port);
    int fd = ip < 0 ? -1 : socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return -1;
    return connect(fd, (struct sockaddr *)&peer, sizeof peer) ? qm_abandon_(fd) : fd;
}

/* Names the function at the other end. */
static inline int qm_peer(int fd, char name[QM_MAX_NAME + 1]) {
    long len = qm_call_(2, fd, (long)name, QM_MAX_NAME, 0);
    return len < 0 ? -1 : (name[len] = 0);
}

/* Gives room for 1 to QM_MAX_BUFFER bytes, and waits if the peer has it all. */
static inline int qm_buffer_get(int fd, size_t len, struct qm_message *buffer) {
    long address = qm_call_(3, fd, (long)len, 0, 0);
    if (address < 0) return -1;
    buffer->data = (void *)address;
    buffer->len = len;
    return 0;
}

/* Every buffer that was got or received must be put or sent, on its own connection. */
static inline int qm_buffer_put(int fd, struct qm_message buffer) {
    return (int)qm_call_(4, fd, (long)buffer.data, 0, 0);
}

/* Its `len` may have been lowered. */
static inline int qm_send(int fd, struct qm_message buffer) {
    return (int)qm_call_(5, fd, (long)buffer.data, (long)buffer.len, 0);
}

/* Takes the next message, and says what it is. */
static inline int qm_recv(int fd, struct qm_message *message) {
    return (int)qm_call_(6, fd, (long)message, 0, 0);
}

/* Gives up to 2 GiB of zeros. */
static inline int qm_region_alloc(size_t len, struct qm_message *region) {
    long address = qm_call_(7, (long)len, 0, 0, 0);
    if (address < 0) return -1;
    region->data = (void *)address;
    region->len = len;
    return 0;
}

/* Gives a region away. To touch it afterwards is a fault. */
static inline int qm_region_send(int fd, struct qm_message region) {
    return (int)qm_call_(8, fd, (long)region.data, (long)region.len, 0);
}

/* Lets the peer read a region too. Nobody can write it again, and each must destroy it. */
static inline int qm_region_share(int fd, struct qm_message region) {
    return (int)qm_call_(8, fd, (long)region.data, (long)region.len, 1);
}

static inline int qm_region_destroy(struct qm_message region) {
    return (int)qm_call_(9, (long)region.data, 0, 0, 0);
}

/* Invokes a function with an event in JSON, and says what `answer` holds: the result, Lambda's
 * object for an error, or why it did not run. That ends in a zero, and the caller must free it. */
static inline int qm_invoke(const char *function, const char *event, struct qm_message *answer) {
    unsigned char how;
    char *bytes = NULL, *larger;
    size_t len = 0, room = 0, left = strlen(event);
    ssize_t done = 0;
    int fd = qm_connect(function, 9001);
    if (fd < 0) return -1;
    for (; left; event += done, left -= (size_t)done) {
        while ((done = send(fd, event, left, MSG_NOSIGNAL)) < 0)
            if (errno != EINTR) return qm_abandon_(fd);
    }
    if (shutdown(fd, SHUT_WR)) return qm_abandon_(fd);
    do {
        if (len + 1 >= room) {
            if (!(larger = (char *)realloc(bytes, room = 2 * room + 4096))) return free(bytes), qm_abandon_(fd);
            bytes = larger;
        }
        if ((done = read(fd, bytes + len, room - len - 1)) > 0) len += (size_t)done;
    } while (done > 0 || (done < 0 && errno == EINTR));
    if (done == 0 && len == 0) errno = ECONNRESET;
    if (done < 0 || len == 0) return free(bytes), qm_abandon_(fd);
    close(fd);
    how = (unsigned char)bytes[0];
    bytes[len] = 0;
    answer->data = memmove(bytes, bytes + 1, len);
    answer->len = len - 1;
    return how;
}

#endif
