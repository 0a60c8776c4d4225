// Package buffer gives a program buffers that follow their use across the devices of a context, whatever their drivers.
//
// A buffer gets memory on a device when it is first used there, and only the byte ranges that are stale there move.
// Such a migration waits for the range's last writer, and not for unrelated kernels. Between two devices of cuda, or of
// host, it is one copy. Between others it passes through 32 MiB of pinned memory, which each queue takes for each such device.
// An allocation that finds no memory waits for the frees that are under way, and tries again.
//
// Everything is safe for concurrent use.
//
// # Order
//
// Operations on the same bytes take effect in the order of the calls, on whichever queues, unless both only read.
// So a wait list is needed only for other reasons. Operations on other bytes run side by side, and for this a
// rectangle counts from its first byte to its last.
//
// A call only checks and records. Its cost grows with the buffer's open mappings, and with the operations that other
// queues have pending on that buffer.
//
// # Failure
//
// An operation that fails before it reaches the device changes no byte, and later ones run. Its wait list, an
// allocation or a migration has failed then, or the device has refused a launch.
//
// If a kernel, fill or copy fails on the device, its bytes are as before where another copy held them, and otherwise
// [ErrLost]. All later operations of that queue fail, so make another. On cuda the whole device is lost.
//
// Old bytes never pass for new ones unnoticed. Until [Event.Wait], [Event.Done], [Queue.Sync] or a blocking call has
// returned a failure, whatever is queued to read the bytes that should have been written fails too. Once you have been
// told, the old bytes can be read. An operation whose wait list has a failure that you were told of counts as told.
// Closing reports no failed operation, so Sync first.
package buffer
