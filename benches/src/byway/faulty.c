/* A network function that gets ready, and at its first packet does as its argument says: spin or crash. */
#include <stdlib.h>

#include "quickmatch_byway.h"

static int fail(struct qmb_byway *byway, struct qmb_packet *packet, void *fault) {
    (void)byway, (void)packet;
    if (strcmp(fault, "crash") == 0) abort();
    for (;;) {}
}

int main(int count, char **arguments) {
    struct qmb_byway byway;
    return count < 2 || qmb_open(&byway) || qmb_run(&byway, fail, NULL, arguments[count - 1]);
}
