/* A service that turns each message into capitals where it lies, and sends the same buffer back.
 *
 *   cc -O2 -I ../../guest/sdk/c shout.c -o bootstrap
 *   quickmatch deploy . --name shout --tag quickmatch:service=7000
 */
#include <ctype.h>
#include <stdio.h>
#include <sys/epoll.h>

#include "quickmatch.h"

/* Gives whether the connection is still good. */
static int answer(int connection) {
    struct qm_message message;
    int kind = qm_recv(connection, &message);
    if (kind == QM_REGION || kind == QM_SHARED_REGION) qm_region_destroy(message);
    if (kind != QM_BUFFER) return 0;
    unsigned char *text = message.data;
    for (size_t at = 0; at < message.len; at++) text[at] = (unsigned char)toupper(text[at]);
    return qm_send(connection, message) == 0;
}

int main(void) {
    int set = epoll_create1(0), listener = qm_listen(7000);
    struct epoll_event event = {EPOLLIN, {.fd = listener}};
    if (listener < 0 || epoll_ctl(set, EPOLL_CTL_ADD, listener, &event)) return perror("listen"), 1;
    while (epoll_wait(set, &event, 1, -1) == 1) {
        if (event.data.fd == listener) {
            event = (struct epoll_event){EPOLLIN, {.fd = qm_accept(listener)}};
            epoll_ctl(set, EPOLL_CTL_ADD, event.data.fd, &event);
        } else if (!answer(event.data.fd)) {
            close(event.data.fd);
        }
    }
    return perror("epoll_wait"), 1;
}
