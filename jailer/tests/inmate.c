/* A program to put in jails. It does what its last argument says, prints what came of that, and
 * then waits to be killed.
 */

#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { KEY = 42, MIB = 1 << 20 };

static const struct sockaddr_un NAME = {AF_UNIX, "\0litter"};

static void note(const char *what, int happened)
{
    if (happened)
        printf("%s ", what);
}

static int binds_port(void)
{
    struct sockaddr_in port = {.sin_family = AF_INET, .sin_port = htons(4242)};
    return bind(socket(AF_INET, SOCK_STREAM, 0), (void *)&port, sizeof port) == 0;
}

static int connects(void)
{
    return connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&NAME, sizeof NAME) == 0;
}

static void look(void)
{
    int descriptors = 0;
    for (int fd = 3; fd < 4096; fd++)
        descriptors += fcntl(fd, F_GETFD) >= 0;
    note("descriptor", descriptors);
    DIR *root = opendir("/..");
    for (struct dirent *entry; (entry = readdir(root));)
        note("file", strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."));
    note("connection", connects());
    note("port", !binds_port());
    note("memory", shmget(KEY, 0, 0) >= 0);
    note("process", getpid() != 1 || kill(-1, 0) == 0);
    note("variable", environ[0] != NULL);
}

/* Leaves all that it can, with a process in a session of its own to keep it alive. */
static void litter(void)
{
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    int listens = bind(listener, (void *)&NAME, sizeof NAME) == 0 && listen(listener, 8) == 0;
    note("file", creat("/litter", 0666) >= 0);
    note("connection", listens && connects());
    note("port", binds_port());
    note("memory", shmget(KEY, 4096, IPC_CREAT | 0666) >= 0);
    pid_t child = fork();
    if (child == 0) {
        setsid();
        pause();
    }
    note("process", child > 0);
    /* This shows that looking would find them. */
    printf("| ");
    look();
}

static void multiply(void)
{
    int processes = 1;
    for (pid_t child; processes < 20 && (child = fork()) >= 0; processes++)
        if (child == 0)
            pause();
    printf("%d", processes);
}

/* Fills 64 MiB of its own memory, and writes half as much to standard error. */
static void eat(void)
{
    char *memory = memset(malloc(64 * MIB), 1, 64 * MIB);
    note("full", write(STDERR_FILENO, memory, 32 * MIB) == 32 * MIB);
}

int main(int argc, char **argv)
{
    const char *task = argv[argc - 1];
    if (!strcmp(task, "litter"))
        litter();
    if (!strcmp(task, "look"))
        look();
    if (!strcmp(task, "multiply"))
        multiply();
    if (!strcmp(task, "eat"))
        eat();
    puts("done");
    fflush(stdout);
    pause();
}
