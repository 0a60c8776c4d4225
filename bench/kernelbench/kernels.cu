// kernels.go has the same kernels for the host device.
#include "../../include/telpher_device.cuh"

using namespace telpher;

constexpr u64 patience = 10'000'000'000;

// Tells the host of a failure, and returns whether there was none.
__device__ static bool ok(Status status, u32 *failure) {
  if (status != Status::Ok) *failure = u32(status);
  return status == Status::Ok;
}

// A message has two words for each thread. The first of all is when it was ready.
__device__ static u64 content(u32 step, u32 word) { return u64(step + 1) << 32 | word; }

// Each step waits until the last message has been checked, works for a while, and makes the next. With no handle the host sends it.
extern "C" __global__ void send(Handle handle, u32 first, u32 steps, u64 work, const u64 *checked, u64 *message, u32 *failure) {
  const Channel c{handle, 0};
  for (u32 step = first; step < first + steps; step++) {
    if (!ok(wait_signal<Level::Block>(checked, step, patience), failure)) return;
    for (const u64 began = detail::nanoseconds(); detail::nanoseconds() - began < work;) {
    }
    message[blockDim.x + threadIdx.x] = content(step, blockDim.x + threadIdx.x);
    message[threadIdx.x] = threadIdx.x == 0 ? detail::nanoseconds() : content(step, threadIdx.x);
    if (!handle) continue;
    put<Level::Block>(c, 0);
    if (!ok(signal<Level::Block>(c, 0), failure)) return;
  }
}

// Notes how old each message is when its signal is seen, or 0 if it is wrong.
extern "C" __global__ void receive(u32 steps, const u64 *arrived, const u64 *message, volatile u64 *checked, u64 *ages, u32 *failure) {
  for (u32 step = 0; step < steps; step++) {
    if (!ok(wait_signal<Level::Block>(arrived, step + 1, patience), failure)) return;
    const u64 now = detail::nanoseconds(), first = message[threadIdx.x], second = message[blockDim.x + threadIdx.x];
    const bool wrong = detail::any<Level::Block>((threadIdx.x > 0 && first != content(step, threadIdx.x)) ||
                                                 second != content(step, blockDim.x + threadIdx.x));
    if (threadIdx.x == 0) ages[step] = wrong ? 0 : now - first + 1, *checked = step + 1;
  }
}

// Each block puts its part of one descriptor.
extern "C" __global__ void spread(Handle handle, u64 part, u32 *failure) {
  ok(put_part<Level::Block>(Channel{handle, 0}, 0, blockIdx.x * part, part), failure);
}

// The threads put one descriptor after another, and after each raise the next of a number of signals, if there are any.
extern "C" __global__ void flood(Handle handle, u32 descriptors, u32 signals, u32 *failure) {
  const Channel c{handle, 0};
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < descriptors; i += gridDim.x * blockDim.x)
    if (!ok(put(c, i), failure) || (signals && !ok(signal(c, 0, i % signals * 8), failure))) return;
}
