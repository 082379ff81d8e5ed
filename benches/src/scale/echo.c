// The least that a function can be, so that a thousand are quick to deploy. It answers with its name.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *api;
static char request_id[64];

// Reads a reply, and keeps any request id in it.
static void read_reply(void) {
    char line[1024];
    long length = 0;
    do {
        if (!fgets(line, sizeof line, api)) exit(1);
        if (!strncasecmp(line, "Content-Length:", 15)) length = atol(line + 15);
        if (!strncasecmp(line, "Lambda-Runtime-Aws-Request-Id:", 30)) sscanf(line + 30, "%63s", request_id);
    } while (*line != '\r');
    while (length--) fgetc(api);
}

int main(void) {
    const char *name = getenv("AWS_LAMBDA_FUNCTION_NAME"), *path = "/2018-06-01/runtime/invocation";
    char *host = strdup(getenv("AWS_LAMBDA_RUNTIME_API")), *port = strchr(host, ':');
    *port++ = 0;
    struct sockaddr_in address = {AF_INET, htons(atoi(port)), {inet_addr(host)}, {0}};
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, (struct sockaddr *)&address, sizeof address)) return 1;
    api = fdopen(connection, "r");
    for (;;) {
        dprintf(connection, "GET %s/next HTTP/1.1\r\n\r\n", path);
        read_reply();
        dprintf(connection, "POST %s/%s/response HTTP/1.1\r\nContent-Length: %zu\r\n\r\n%s", path, request_id,
                strlen(name), name);
        read_reply();
    }
}
