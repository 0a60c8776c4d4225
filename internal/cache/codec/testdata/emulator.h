// Stands in for a GPU, with a host thread for each of a block's, so that a kernel's logic can be tested without one.
#pragma once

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

struct File {
  unsigned char *bytes;
  size_t size;

  explicit File(const char *path, int sharing = MAP_SHARED) {
    const int fd = open(path, O_RDWR);
    size = lseek(fd, 0, SEEK_END);
    bytes = static_cast<unsigned char *>(mmap(nullptr, size, PROT_READ | PROT_WRITE, sharing, fd, 0));
    if (bytes == MAP_FAILED) perror(path), exit(1);
  }

  // After forbid, AddressSanitizer stops at any access to what has not been allowed since.
  void forbid() const { ASAN_POISON_MEMORY_REGION(bytes, size); }
  void allow(size_t offset, size_t length) const { ASAN_UNPOISON_MEMORY_REGION(bytes + offset, length); }
};

// launch runs a grid's blocks one after another, and calls enter(block) before each.
template <class Enter, class Kernel>
static void launch(unsigned blocks, unsigned threads, Enter enter, Kernel kernel) {
  blockDim.x = threads;
  pthread_barrier_init(&blockBarrier, nullptr, threads);
  for (pthread_barrier_t &barrier : warpBarriers) pthread_barrier_init(&barrier, nullptr, 32);
  const auto run = [&] {
    for (unsigned block = 0; block < blocks; block++) {
      if (threadIdx.x == 0) enter(blockIdx.x = block);
      __syncthreads();
      kernel();
      __syncthreads();
    }
  };
  static decltype(&run) eachThread;
  eachThread = &run;
  const auto start = [](void *number) -> void * { return threadIdx.x = size_t(number), (*eachThread)(), nullptr; };
  pthread_t running[1024];
  for (size_t i = 0; i < threads; i++)
    if (pthread_create(&running[i], nullptr, start, reinterpret_cast<void *>(i)) != 0) exit(1);
  for (size_t i = 0; i < threads; i++) pthread_join(running[i], nullptr);
}
