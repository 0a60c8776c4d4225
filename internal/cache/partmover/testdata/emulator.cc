// emulator KERNEL BLOCKS THREADS ADDRESS LAUNCH MEMORY ARGUMENT... runs kernels.cu on files. MEMORY holds the pages, and was at ADDRESS.
// Built with -fsanitize=address, it stops at any access outside the slab at hand.

#include "../../codec/testdata/emulator.h"
#include "../kernels.cu"

int main(int count, char **args) {
  if (count != 12) return 2;
  const auto is = [&](const char *name) { return strcmp(args[1], name) == 0; };
  const auto kernel = is("encode") ? codec::encode : is("pack") ? codec::pack : is("decode") ? codec::decode : codec::scatter;
  const u64 address = strtoull(args[4], nullptr, 10), number = strtoull(args[5], nullptr, 10);
  const File memory(args[6]), taskFile(args[7], MAP_PRIVATE), pageFile(args[8], MAP_PRIVATE);
  const File resultFile(args[9]), scratch(args[10]), sizes(args[11]);
  codec::Task *tasks = reinterpret_cast<codec::Task *>(taskFile.bytes);
  u64 *pages = reinterpret_cast<u64 *>(pageFile.bytes);
  u32 *results = reinterpret_cast<u32 *>(resultFile.bytes);

  const auto enter = [&](unsigned block) {
    codec::Task &t = tasks[block];
    memory.forbid(), scratch.forbid();
    if (t.firstPage != 0) t.firstPage += u64(memory.bytes) - address;
    for (u32 at = 0; at < t.size; at += t.rowBytes)
      if (const u64 page = pages[t.pagesAt + at / t.pageBytes])
        memory.allow(page - address + at % t.pageBytes / t.rowBytes * (t.rowBytes + t.rowGap), t.rowBytes);
    for (u32 i = 0; i * t.pageBytes < t.size; i++)
      if (pages[t.pagesAt + i] != 0) pages[t.pagesAt + i] += u64(memory.bytes) - address;
    if (!is("encode") || t.type == 0) return scratch.allow(t.offset, is("pack") ? t.size : t.storedSize);
    u32 offset = t.runOffset;
    for (u32 i = t.runFirst; i < block; i++) offset += codec::padded(results[i]);
    scratch.allow(offset, codec::padded(t.size));
  };
  launch(atoi(args[2]), atoi(args[3]), enter,
         [&] { kernel(tasks, pages, results, scratch.bytes, reinterpret_cast<u64 *>(sizes.bytes), number); });
}
