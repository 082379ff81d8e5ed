/* Runs shell commands for the host, one for each vsock connection.
 *
 * The host sends a command and a NUL. The connection is then the command's standard input, output
 * and error, and one last byte gives its exit status.
 *
 * `agent` listens on port 52. `agent PORT` dials that port of the host, and serves it once.
 */

#define _GNU_SOURCE

#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

enum { PORT = 52, MAX_COMMAND = 4096 };

static int serve(int peer)
{
    /* A byte at a time, since what follows the NUL is the command's to read. */
    char command[MAX_COMMAND];
    size_t length = 0;
    do {
        if (length == sizeof command || read(peer, &command[length], 1) != 1)
            return EXIT_FAILURE;
    } while (command[length++]);

    signal(SIGCHLD, SIG_DFL);
    pid_t child = vfork();
    if (child == 0) {
        for (int fd = 0; fd < 3; fd++)
            dup2(peer, fd);
        execl("/bin/sh", "sh", "-ec", command, NULL);
        _exit(127);
    }
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        err(EXIT_FAILURE, "running %s", command);
    unsigned char code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return write(peer, &code, 1) == 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    int own = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_vm address = {.svm_family = AF_VSOCK};

    if (argc > 1) {
        address.svm_cid = VMADDR_CID_HOST;
        address.svm_port = atoi(argv[1]);
        if (connect(own, (struct sockaddr *)&address, sizeof address))
            err(EXIT_FAILURE, "dialling");
        return serve(own);
    }

    address.svm_cid = VMADDR_CID_ANY;
    address.svm_port = PORT;
    if (bind(own, (struct sockaddr *)&address, sizeof address) || listen(own, 64))
        err(EXIT_FAILURE, "listening");
    /* As the first process it inherits every orphan, which the kernel now reaps. */
    signal(SIGCHLD, SIG_IGN);
    puts("The agent is listening");
    fflush(stdout);
    for (;;) {
        int peer = accept4(own, NULL, NULL, SOCK_CLOEXEC);
        if (peer < 0)
            continue;
        if (fork() == 0)
            return serve(peer);
        close(peer);
    }
}
