/* Stands in for CUDA's driver: two GPUs, of which the second is in use, and transfers that end when told to. */
#include <pthread.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST = 256 };
static struct { char *start, *pages; size_t len; } ranges[MOST];
static struct { char *to, *from; size_t len; } transfers[MOST];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int depth;
static int pending;
volatile int is_busy, refuses, registrations, registered, misuses;

int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = device; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { misuses += !device; *context = ranges; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { depth++; return 0; }
int cuCtxPopCurrent_v2(void **context) { depth--; return 0; }

static int find(char *address) {
    for (int at = 0; at < MOST; at++)
        if (ranges[at].start <= address && address < ranges[at].start + ranges[at].len) return at;
    return -1;
}

/* A second mapping stands for the physical pages, which the device goes on reading whatever the address means. */
int cuMemHostRegister_v2(char *start, size_t len, unsigned flags) {
    if (refuses) return 2;
    pthread_mutex_lock(&lock);
    misuses += !depth || find(start) >= 0 || find(start + len - 1) >= 0;
    int at = 0;
    while (ranges[at].len) at++;
    ranges[at].start = start, ranges[at].len = len, ranges[at].pages = mremap(start, 0, len, MREMAP_MAYMOVE);
    registrations++, registered++;
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuMemHostUnregister(char *start) {
    pthread_mutex_lock(&lock);
    int at = find(start);
    misuses += !depth || at < 0 || msync(start, 1, MS_ASYNC);
    munmap(ranges[at].pages, ranges[at].len);
    ranges[at].start = NULL, ranges[at].len = 0, registered--;
    pthread_mutex_unlock(&lock);
    return 0;
}

int finish(void) {
    pthread_mutex_lock(&lock);
    for (; pending; pending--) memcpy(transfers[pending - 1].to, transfers[pending - 1].from, transfers[pending - 1].len);
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuCtxSynchronize(void) {
    misuses += !depth;
    while (is_busy) usleep(100);
    return finish();
}

/* Like a copy with non_blocking=True. Returns whether the memory is pinned; if not, the copy is done at once. */
int start_transfer(char *to, char *from, size_t len) {
    pthread_mutex_lock(&lock);
    int at = find(from);
    if (at < 0) {
        memcpy(to, from, len);
    } else {
        misuses += find(from + len - 1) != at;
        transfers[pending].to = to, transfers[pending].from = ranges[at].pages + (from - ranges[at].start);
        transfers[pending++].len = len;
    }
    pthread_mutex_unlock(&lock);
    return at >= 0;
}
