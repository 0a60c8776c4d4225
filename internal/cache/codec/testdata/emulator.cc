// Runs kernels.cu on the host, with a thread for each of a block's, so that its logic can be tested without a GPU.
//
// emulator encode|decode THREADS JOBS PLAIN STORED changes those three files as the kernel would its memory.
// Built with -fsanitize=address, it stops at any access outside the slab at hand.

#include <fcntl.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define SHARED static

struct Index {
  unsigned x;
};
static thread_local Index threadIdx;
static Index blockIdx, blockDim;
static pthread_barrier_t blockBarrier, warpBarriers[32];
static int offered[1024];

static void __syncthreads() { pthread_barrier_wait(&blockBarrier); }
static void __nvvm_bar_warp_sync(unsigned) { pthread_barrier_wait(&warpBarriers[threadIdx.x / 32]); }

static int __nvvm_shfl_sync_up_i32(unsigned mask, int value, unsigned distance, int) {
  offered[threadIdx.x] = value;
  __nvvm_bar_warp_sync(mask);
  if (threadIdx.x % 32 >= distance) value = offered[threadIdx.x - distance];
  __nvvm_bar_warp_sync(mask);
  return value;
}

static int __nvvm_bar0_and(int value) {
  offered[threadIdx.x] = value;
  __syncthreads();
  for (unsigned i = 0; i < blockDim.x; i++) value = value && offered[i];
  __syncthreads();
  return value;
}

static unsigned __nvvm_prmt(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long both = 1ull * high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; i++) picked |= (both >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

#include "kernels.cu"

struct File {
  u8 *bytes;
  size_t size;
};

static File map(const char *path) {
  const int fd = open(path, O_RDWR);
  const size_t size = lseek(fd, 0, SEEK_END);
  void *bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (bytes == MAP_FAILED) perror(path), exit(1);
  return {static_cast<u8 *>(bytes), size};
}

static bool encoding;
static File table, plain, stored;

static void enterBlock(unsigned block, const Job &job) {
  blockIdx.x = block;
  ASAN_POISON_MEMORY_REGION(plain.bytes, plain.size);
  ASAN_POISON_MEMORY_REGION(stored.bytes, stored.size);
  ASAN_UNPOISON_MEMORY_REGION(plain.bytes + job.plainOffset, job.size);
  ASAN_UNPOISON_MEMORY_REGION(stored.bytes + job.storedOffset, encoding ? job.size : job.storedSize);
}

static void *runThread(void *number) {
  threadIdx.x = reinterpret_cast<size_t>(number);
  Job *jobs = reinterpret_cast<Job *>(table.bytes);
  for (unsigned block = 0; block < table.size / sizeof(Job); block++) {
    if (threadIdx.x == 0) enterBlock(block, jobs[block]);
    __syncthreads();
    (encoding ? encode : decode)(jobs, plain.bytes, stored.bytes);
    __syncthreads();
  }
  return nullptr;
}

int main(int count, char **args) {
  if (count != 6) return 2;
  encoding = strcmp(args[1], "encode") == 0;
  blockDim.x = atoi(args[2]);
  table = map(args[3]), plain = map(args[4]), stored = map(args[5]);
  pthread_barrier_init(&blockBarrier, nullptr, blockDim.x);
  for (pthread_barrier_t &barrier : warpBarriers) pthread_barrier_init(&barrier, nullptr, 32);
  pthread_t threads[1024];
  for (size_t i = 0; i < blockDim.x; i++)
    if (pthread_create(&threads[i], nullptr, runThread, reinterpret_cast<void *>(i)) != 0) return 1;
  for (size_t i = 0; i < blockDim.x; i++) pthread_join(threads[i], nullptr);
}
