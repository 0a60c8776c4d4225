// Package kvcache keeps an LLM server's KV cache off the GPU, in RAM and in
// files, and brings it back fast. A chunk is loaded with
// exactly the bytes that were stored, or its load reports an error.
//
// The steps are:
//
//  1. [Open] a [Cache], which either runs inside this process or connects to `telpher serve`.
//  2. Describe the model with an [Identity], and get its [Namespace].
//  3. [Namespace.Attach] the engine's paged tensors, to get a [Worker].
//  4. For each request, [Namespace.Lookup] its keys, [Worker.Load] the hits, and [Worker.Store] the rest.
//
// A block is the engine's unit: one page in each tensor of a group. A chunk is
// a run of blocks under one [Key]. It has a part for each rank and group.
//
// Everything here is safe for concurrent use.
//
// # Engines of different shapes
//
// A [Group] that gives only the sizes of its pages is opaque: its chunks hit only with the same ranks, page sizes
// and layout. One that names its layers, heads and rows is described. What one engine has stored of it loads into
// any other, whatever their tensor ranks, pipeline stages, hosts, block sizes and layouts, as the example "shapes" shows.
//
// The way in which an engine is divided into ranks, stages and hosts is its split. Each key of a lookup may hit in
// another split, and a load finds its parts by itself. Only the layers and heads that a worker needs cross its bus,
// but the arena holds each part whole meanwhile. A store always writes the worker's own part, so skip the chunks that
// the lookup found.
//
// The bytes are exactly those that were stored. They may differ by rounding from what the loading engine would have
// computed. If that matters, put the parallel sizes into [Identity.Extra].
//
// Opaque groups can serve stages and hosts too, but in one shape only. Give each stage and host a group of its own,
// leave the others empty in the [Layout], and name the local ones in [LookupOptions.Groups].
//
// # Compression
//
// Chunks of the types that [Identity.DataType] lists are compressed without loss, in every tier and on the bus of a
// CUDA GPU. A part that does not shrink is stored plain. On the host and opencl devices the CPU does that work, which
// is slow: set [Options.NoCompression] there if speed matters more than room.
//
// # Where the time goes
//
// With TELPHER_LOG=debug in the environment, each job and each file's write logs its time by stage. The stage
// "queued" lasts until the first byte moves. The others are summed over parts and threads, and overlap, so together
// they can exceed "total".
//
// # Limits
//
//   - A group has up to 65,536 tensors, and a chunk as many blocks or rows. A described group has up to 262,144 layers
//     times heads and 16 GiB in a chunk, of which one host keeps up to 64 parts.
//   - A part has up to 16 GiB, and has to fit the arena. All ranks' parts together have to fit the last tier.
//   - A split has up to 512 stages times ranks, and an identity 32 splits. A lookup leaves the older splits out if its
//     keys times all their shares would exceed 262,144.
//   - A job has up to 1,048,576 chunks. A Cache has up to 65,536 unfinished jobs, 4,194,304 held chunks, and
//     256 erasures, pins and prefetches under way. Beside other clients of a server it moves up to half of the arena at a time.
//   - A Cache may have any number of namespaces. But those before its latest 256 no longer hear of other hosts' splits,
//     and other shapes miss them once the cache has lost all their chunks.
package kvcache
