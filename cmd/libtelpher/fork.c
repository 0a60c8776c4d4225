// A forked child cannot use the library, so it must not keep the library's descriptors open either.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

// Package nofork sets this.
enum { MARK = SIGCONT };

// This runs in the child of a process with threads, where it must not allocate, as opendir would.
static void close_marked(void) {
    int before = errno, folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    _Alignas(struct dirent64) char entries[4096];
    for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
        for (struct dirent64 *entry = (void *)entries; (char *)entry < entries + size; entry = (void *)((char *)entry + entry->d_reclen)) {
            if (entry->d_name[0] == '.') continue;
            int fd = 0;
            for (const char *digit = entry->d_name; *digit; digit++) fd = 10 * fd + (*digit - '0');
            if (fcntl(fd, F_GETSIG) == MARK) close(fd);
        }
    }
    close(folder);
    errno = before;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, close_marked); }
