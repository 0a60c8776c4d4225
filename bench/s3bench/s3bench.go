// Package s3bench measures the S3 tier through the whole cache, beside plain use of the same client.
package s3bench

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/s3client"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/s3"
)

const (
	chunkBlocks = 16
	// Prompts take turns in an arena that holds one less, so each is cold when its turn comes.
	prompts = 3
)

// A workload is the KV cache of one long prompt.
type workload struct {
	name      string
	tensors   int
	pageBytes int64
	chunks    int
}

var workloads = []workload{{"8b-tp1", 64, 32 << 10, 64}, {"70b-tp8", 160, 4 << 10, 128}}

func (w workload) chunkBytes() int64 { return int64(w.tensors) * w.pageBytes * chunkBlocks }
func (w workload) bytes() int64      { return int64(w.chunks) * w.chunkBytes() }

// Options configure a run.
type Options struct {
	Device *device.Device
	// Objects go in a new folder under Bucket's URL, and are removed afterwards.
	Bucket s3.Options
	// PromptBytes, if set, replaces each workload's size.
	PromptBytes int64
	Quick       bool
	Progress    io.Writer
}

// Run measures each workload.
func Run(ctx context.Context, opts Options) (rows []bench.Row, err error) {
	for _, w := range workloads {
		passes := 3
		if opts.Quick {
			w.chunks, passes = w.chunks/32, 1
		}
		if opts.PromptBytes > 0 {
			w.chunks = int(max(1, opts.PromptBytes/w.chunkBytes()))
		}
		size := int64(w.chunks) * w.chunkBytes()
		if err := bench.NeedMemory(4*size+bench.OnHost(opts.Device, size), opts.Quick); err != nil {
			return nil, err
		}
		fmt.Fprintf(opts.Progress, "s3 %s\n", w.name)
		more, err := measure(ctx, opts, w, passes)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", w.name, err)
		}
		rows = append(rows, more...)
	}
	return rows, nil
}

func measure(ctx context.Context, opts Options, w workload, passes int) (rows []bench.Row, err error) {
	bucket := opts.Bucket
	bucket.URL = strings.TrimRight(bucket.URL, "/") + "/bench-" + rand.Text()
	client, err := s3client.New(s3client.Config{URL: bucket.URL, Endpoint: bucket.Endpoint, Region: bucket.Region})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", kvcache.ErrInvalid, err)
	}
	defer client.Close()
	r := &rig{ctx: ctx, workload: w}
	if err := r.open(opts.Device, bucket); err != nil {
		r.close()
		return nil, err
	}
	p := &plain{ctx: ctx, client: client, connections: cmp.Or(bucket.Connections, s3client.Connections), known: map[string]bool{}}
	defer func() {
		r.close()
		err = errors.Join(err, p.removeAll())
	}()

	var objects [prompts][]object
	for prompt := range prompts {
		if err := r.store(prompt); err != nil {
			return nil, err
		}
		if objects[prompt], err = p.newObjects(); err != nil {
			return nil, err
		}
	}
	var ours, theirs, lookups, serial bench.Samples
	// The first turn makes the connections and is not counted.
	for turn := range 1 + passes*prompts {
		if turn == 1 {
			ours, theirs, lookups, serial = nil, nil, nil, nil
		}
		prompt := turn % prompts
		sides := []func() error{
			func() error { return r.load(prompt, &lookups, &ours) },
			func() error { return p.download(objects[prompt], &theirs) },
		}
		// Whichever goes second may find the server's caches warm, so they take turns.
		if err := errors.Join(sides[turn%2](), sides[1-turn%2](), p.statEach(objects[prompt], &serial)); err != nil {
			return nil, err
		}
	}
	return []bench.Row{{
		Name: "s3 load " + w.name, Value: ours.Rate(w.bytes()), Unit: "GB/s", Baseline: theirs.Rate(w.bytes()),
		BaselineName: fmt.Sprintf("plain download into memory, %d ranges of %d MiB at once", p.connections, s3client.RangeBytes>>20),
	}, {
		Name: fmt.Sprintf("s3 lookup %s, %d keys", w.name, w.chunks), Value: lookups.In(time.Millisecond), Unit: "ms",
		BaselineName: "one HEAD after another", Baseline: serial.In(time.Millisecond),
	}}, nil
}
