package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/s3"
)

// answerTimeout bounds the calls that ask a server one question.
const answerTimeout = C.int64_t(2 * time.Second)

// A cache owns the devices that its workers use.
type cache struct {
	*kvcache.Cache
	devices devices
}

func (*cache) kind() string { return "cache" }

//export telpherOpen
func telpherOpen(options *C.telpher_options, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		opts, err := readOptions(options)
		if err != nil {
			return nil, err
		}
		adoptEnvironment()
		opened, err := kvcache.Open(context.Background(), opts)
		return &cache{Cache: opened, devices: devices{owner: "cache"}}, err
	})
}

func readOptions(o *C.telpher_options) (kvcache.Options, error) {
	if o == nil {
		return kvcache.Options{}, nil
	}
	err := checkSize("options", o)
	if err != nil {
		return kvcache.Options{}, err
	}
	dirs, err := texts("dirs", o.dirs, o.dir_count)
	quotas, fallback, quotasErr := readQuotas(o)
	var backends []kvcache.Backend
	if url := C.GoString(o.s3_url); url != "" {
		backends = append(backends, s3.New(s3.Options{URL: url}))
	}
	return kvcache.Options{
		RAMBytes: int64(o.ram_bytes), Dirs: dirs, CapacityBytes: int64(o.capacity_bytes),
		MinFreeBytes: int64(o.min_free_bytes), WriteBytesPerDay: int64(o.write_bytes_per_day),
		DirectIO: o.direct_io != 0, Threads: int(o.threads), Policy: C.GoString(o.policy), KeyFile: C.GoString(o.key_file),
		Server: C.GoString(o.server), ServerMayBeDown: o.server_may_be_down != 0, Timeout: time.Duration(o.timeout_ns),
		SharedDir: C.GoString(o.shared_dir), SharedCapacityBytes: int64(o.shared_capacity_bytes), Backends: backends,
		NoCompression: o.no_compression != 0, MaxServerRAMBytes: int64(o.max_server_ram_bytes),
		Quotas: quotas, DefaultQuota: fallback, TTL: time.Duration(o.ttl_ns),
	}, cmp.Or(err, quotasErr)
}

func (c *cache) close(ctx context.Context) error { return errors.Join(c.Close(ctx), c.devices.close()) }

func (c *cache) flush() *job { return startTask(0, c.Flush) }
