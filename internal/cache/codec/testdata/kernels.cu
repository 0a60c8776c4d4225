// Kernels for contiguous slabs, one to a block.

#include "../decode.cuh"
#include "../encode.cuh"

#ifndef SHARED
#define SHARED __attribute__((shared))
#endif

using namespace codec;

// Job is the Go type job.
struct Job {
  u32 plainOffset, size, storedOffset, storedSize;
  u32 type, rowElements, sound;
};

template <class Plain>
CODEC_FUNCTION u32 encodeSlab(Encoder &shared, u8 *stored, Plain plain, u32 size, u32 type, u32 rowElements) {
  const u32 storedSize = measureSlab(shared, plain, size, type, rowElements);
  if (storedSize == size)
    copySlab(Aligned{stored}, plain, size);
  else
    writeSlab(shared, stored, plain, size, type, rowElements);
  return storedSize;
}

extern "C" __global__ void __launch_bounds__(maxWarps * warpThreads, 4) encode(Job *jobs, u8 *plain, u8 *stored) {
  SHARED Encoder shared;
  const Job job = jobs[blockIdx.x];
  plain += job.plainOffset, stored += job.storedOffset;
  const u32 storedSize = u64(plain) % sizeof(Vector) == 0
                             ? encodeSlab(shared, stored, Aligned{plain}, job.size, job.type, job.rowElements)
                             : encodeSlab(shared, stored, Unaligned{plain}, job.size, job.type, job.rowElements);
  if (threadIdx.x == 0) jobs[blockIdx.x].storedSize = storedSize;
}

extern "C" __global__ void __launch_bounds__(maxWarps * warpThreads, 4) decode(Job *jobs, u8 *plain, u8 *stored) {
  SHARED Decoder shared;
  const Job &job = jobs[blockIdx.x];
  plain += job.plainOffset, stored += job.storedOffset;
  const bool sound = u64(plain) % sizeof(Vector) == 0
                         ? decodeSlab(shared, Aligned{plain}, job.size, stored, job.storedSize)
                         : decodeSlab(shared, Unaligned{plain}, job.size, stored, job.storedSize);
  if (threadIdx.x == 0) jobs[blockIdx.x].sound = sound;
}
