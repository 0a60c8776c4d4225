// emulator encode|decode THREADS JOBS PLAIN STORED runs kernels.cu, and changes those three files as the kernel would its memory.
// Built with -fsanitize=address, it stops at any access outside the slab at hand.

#include "emulator.h"
#include "kernels.cu"

int main(int count, char **args) {
  if (count != 6) return 2;
  const bool encoding = strcmp(args[1], "encode") == 0;
  const File table(args[3]), plain(args[4]), stored(args[5]);
  Job *jobs = reinterpret_cast<Job *>(table.bytes);
  const auto enter = [&](unsigned block) {
    const Job &job = jobs[block];
    plain.forbid(), plain.allow(job.plainOffset, job.size);
    stored.forbid(), stored.allow(job.storedOffset, encoding ? job.size : job.storedSize);
  };
  launch(table.size / sizeof(Job), atoi(args[2]), enter, [&] { (encoding ? encode : decode)(jobs, plain.bytes, stored.bytes); });
}
