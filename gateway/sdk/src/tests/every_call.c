/* Does what `EveryCall` does in serving.rs. */
#include <stdio.h>

#include "quickmatch_byway.h"

static int on_packet(struct qmb_byway *byway, struct qmb_packet *packet, void *context) {
    (void)context;
    if (packet->protocol == QMB_UDP) return qmb_set_payload_len(packet, packet->payload_len + 1);
    if (qmb_reset(byway, packet) || qmb_send(byway, packet->direction, packet->bytes, packet->len)) return -1;
    return qmb_set_tcp(packet, packet->ack, packet->seq, QMB_FIN);
}

static int on_batch(struct qmb_byway *byway, void *context) {
    (void)context;
    return qmb_stop(byway) ? -1 : qmb_resume(byway);
}

int main(void) {
    struct qmb_byway byway;
    if (qmb_open(&byway) || qmb_run(&byway, on_packet, on_batch, NULL)) return perror("every_call"), 1;
    return 0;
}
