package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

// answerTimeout bounds the calls that ask a server one question.
const answerTimeout = C.int64_t(2 * time.Second)

// A cache owns the devices that its workers use.
type cache struct {
	*kvcache.Cache
	// mu is held while a device opens or closes, so only calls that may wait take it.
	mu      sync.Mutex
	devices map[string]*device.Device // nil once closed
}

func (*cache) kind() string { return "cache" }

//export telpherOpen
func telpherOpen(options *C.telpher_options, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		opts, err := readOptions(options)
		if err != nil {
			return nil, err
		}
		opened, err := kvcache.Open(context.Background(), opts)
		return &cache{Cache: opened, devices: map[string]*device.Device{}}, err
	})
}

func readOptions(o *C.telpher_options) (kvcache.Options, error) {
	if o == nil {
		return kvcache.Options{}, nil
	}
	if err := input("options", o); err != nil {
		return kvcache.Options{}, err
	}
	dirs, err := texts("dirs", o.dirs, o.dir_count)
	return kvcache.Options{
		RAMBytes: int64(o.ram_bytes), Dirs: dirs, CapacityBytes: int64(o.capacity_bytes),
		MinFreeBytes: int64(o.min_free_bytes), WriteBytesPerDay: int64(o.write_bytes_per_day),
		DirectIO: o.direct_io != 0, Threads: int(o.threads), Policy: C.GoString(o.policy),
		Server: C.GoString(o.server), ServerMayBeDown: o.server_may_be_down != 0, Timeout: time.Duration(o.timeout_ns),
	}, err
}

func (c *cache) device(name string) (*device.Device, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.devices == nil {
		return nil, gone("cache")
	}
	if c.devices[name] == nil {
		opened, err := device.Open(name)
		if err != nil {
			return nil, err
		}
		c.devices[name] = opened
	}
	return c.devices[name], nil
}

func (c *cache) close(ctx context.Context) error {
	err := c.Close(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range c.devices {
		err = errors.Join(err, d.Close())
	}
	c.devices = nil
	return err
}

//export telpherFlush
func telpherFlush(handle C.telpher_handle, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		c, err := find[*cache](handle, "cache")
		if err != nil {
			return nil, err
		}
		return startTask(0, c.Flush), nil
	})
}

//export telpherStats
func telpherStats(handle C.telpher_handle, out *C.telpher_stats) C.telpher_status {
	return serve(func() error {
		c, handleErr := find[*cache](handle, "cache")
		stats, outErr := sizedArray("stats", out, 1)
		if err := cmp.Or(handleErr, outErr); err != nil {
			return err
		}
		ctx, cancel := within(answerTimeout)
		defer cancel()
		s, err := c.Stats(ctx)
		stats.write(0, statsFor(s))
		return err
	})
}

func statsFor(s kvcache.Stats) C.telpher_stats {
	type n = C.int64_t
	return C.telpher_stats{
		chunks: n(s.Chunks), ram_bytes: n(s.RAMBytes), ram_capacity_bytes: n(s.RAMCapacityBytes),
		disk_bytes: n(s.DiskBytes), disk_capacity_bytes: n(s.DiskCapacityBytes), unwritten_bytes: n(s.UnwrittenBytes),
		queued_loads: n(s.QueuedLoads), queued_stores: n(s.QueuedStores), queued_writes: n(s.QueuedWrites),
		holds: n(s.Holds), clients: n(s.Clients), dirs: n(s.Dirs), dirs_down: n(s.DirsDown), dirs_indexing: n(s.DirsIndexing),
		ram_hits: n(s.RAMHits), disk_hits: n(s.DiskHits), misses: n(s.Misses),
		loaded_bytes: n(s.LoadedBytes), stored_bytes: n(s.StoredBytes), read_bytes: n(s.ReadBytes), written_bytes: n(s.WrittenBytes),
		ram_evictions: n(s.RAMEvictions), disk_evictions: n(s.DiskEvictions),
		dropped_stores: n(s.DroppedStores), dropped_writes: n(s.DroppedWrites),
		corrupt_parts: n(s.CorruptParts), missing_parts: n(s.MissingParts),
		failed_reads: n(s.FailedReads), failed_writes: n(s.FailedWrites),
	}
}
