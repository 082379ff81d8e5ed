/* A network function that answers the datagram `ping` itself, and puts others in capitals.
 *
 *     cc -O2 -static -I gateway/sdk -o shout examples/byway-c/shout.c
 *     quickmatch vm upload shout shout
 *     quickmatch byway add shout --port 10.0.0.5:30080 \
 *         --rights rx-net,xform-vm,filter-vm,tx-net --upload -- shout
 */
#include <ctype.h>
#include <stdio.h>

#include "quickmatch_byway.h"

static int shout(struct qmb_byway *byway, struct qmb_packet *packet, void *context) {
    (void)context;
    if (packet->direction != QMB_TO_VM || packet->protocol != QMB_UDP) return QMB_PASS;
    if (packet->payload_len == 4 && !memcmp(packet->payload, "ping", 4)) {
        int failed = qmb_send_udp(byway, QMB_TO_NET, &packet->destination, &packet->source, "pong", 4);
        return failed && errno != EAGAIN ? -1 : QMB_DROP;
    }
    uint8_t *payload = qmb_payload_mut(packet);
    if (!payload) return -1;
    for (size_t i = 0; i < packet->payload_len; i++) payload[i] = (uint8_t)toupper(payload[i]);
    return QMB_PASS;
}

int main(void) {
    struct qmb_byway byway;
    if (qmb_open(&byway) || qmb_run(&byway, shout, NULL, NULL)) return perror("shout"), 1;
    return 0;
}
