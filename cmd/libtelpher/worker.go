package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

type worker struct {
	*kvcache.Worker
	device  *device.Device
	wrapped []device.Memory
	// open is read-locked by each submit and locked for good by close, so a submit never queues behind a close.
	open   sync.RWMutex
	marker marker
}

func (*worker) kind() string { return "worker" }

//export telpherAttach
func telpherAttach(handle C.telpher_handle, layout *C.telpher_layout, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		n, err := find[*namespace](handle, "namespace")
		layoutErr := checkSize("layout", layout)
		if err := cmp.Or(err, layoutErr); err != nil {
			return nil, err
		}
		w := &worker{}
		if w.device, err = n.cache.devices.open("the layout", layout.device); err != nil {
			return nil, err
		}
		if err := w.attach(n, layout); err != nil {
			return nil, errors.Join(err, w.unwrap())
		}
		return w, nil
	})
}

func (w *worker) attach(n *namespace, layout *C.telpher_layout) error {
	counts, err := n.tensorCounts(layout)
	if err != nil {
		return err
	}
	tensors, err := convert("tensors", layout.tensors, layout.tensor_count, w.wrap)
	if err != nil {
		return err
	}
	bound := kvcache.Layout{Rank: int(layout.rank), Stage: int(layout.stage), Groups: byGroup(counts, tensors)}
	if layout.layers != nil {
		layers, err := integers[int]("layers", layout.layers, layout.tensor_count)
		if err != nil {
			return err
		}
		bound.Layers = byGroup(counts, layers)
	}
	w.Worker, err = n.Attach(bound)
	return err
}

// tensorCounts returns how many of a layout's tensors each group has.
func (n *namespace) tensorCounts(layout *C.telpher_layout) (counts []int, err error) {
	stated := "the identity"
	for _, g := range n.groups {
		counts = append(counts, len(g.PageBytes)+len(g.Layers))
	}
	if layout.group_tensors != nil {
		stated = "its group_tensors"
		if counts, err = integers[int]("group_tensors", layout.group_tensors, C.size_t(len(counts))); err != nil {
			return nil, err
		}
	}
	wanted := 0
	for i, count := range counts {
		if wanted += count; count < 0 {
			return nil, invalidf("group_tensors[%d] is %d", i, count)
		}
	}
	if layout.tensor_count != C.size_t(wanted) {
		return nil, invalidf("the layout has %d tensors, and %s %d", layout.tensor_count, stated, wanted)
	}
	return counts, nil
}

// byGroup cuts a list that has an element for each of a layout's tensors.
func byGroup[T any](counts []int, all []T) [][]T {
	groups := make([][]T, len(counts))
	for i, count := range counts {
		groups[i], all = all[:count], all[count:]
	}
	return groups
}

func (w *worker) wrap(i int, t *C.telpher_tensor) (kvcache.Tensor, error) {
	memory, err := w.device.WrapMemory(uintptr(t.address), int64(t.bytes))
	if err != nil {
		return kvcache.Tensor{}, fmt.Errorf("tensor %d: %w", i, err)
	}
	w.wrapped = append(w.wrapped, memory)
	return kvcache.Tensor{
		Memory: memory, Stride: int64(t.stride), BlockRows: int(t.block_rows), HeadStride: int64(t.head_stride), RowStride: int64(t.row_stride),
	}, nil
}

func (w *worker) unwrap() (err error) {
	for _, memory := range w.wrapped {
		err = cmp.Or(err, unwrap(memory))
	}
	return err
}

func (w *worker) close(context.Context) error {
	w.open.Lock()
	return errors.Join(w.Close(), w.marker.close(), w.unwrap())
}

//export telpherReady
func telpherReady(handle C.telpher_handle, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		w, err := find[*worker](handle, "worker")
		if err != nil {
			return nil, err
		}
		return startTask(0, w.WaitReady), nil
	})
}

type move func(*kvcache.Worker, context.Context, []kvcache.Chunk, kvcache.JobOptions) (*kvcache.Job, error)

//export telpherStore
func telpherStore(handle C.telpher_handle, request *C.telpher_request, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) { return submit(handle, request, (*kvcache.Worker).Store) })
}

//export telpherLoad
func telpherLoad(handle C.telpher_handle, request *C.telpher_request, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) { return submit(handle, request, (*kvcache.Worker).Load) })
}

func submit(handle C.telpher_handle, request *C.telpher_request, start move) (*job, error) {
	w, handleErr := find[*worker](handle, "worker")
	requestErr := checkSize("request", request)
	if err := cmp.Or(handleErr, requestErr); err != nil {
		return nil, err
	}
	chunks, err := readChunks(request)
	if err != nil {
		return nil, err
	}
	tenant := tenantAt(request.tenant)
	if !w.open.TryRLock() {
		return nil, gone("worker")
	}
	defer w.open.RUnlock()
	after, err := w.marker.mark(w.device, uintptr(request.stream), request.unordered != 0)
	if err != nil {
		return nil, err
	}
	options := kvcache.JobOptions{After: after, Wait: request.wait != 0, ByLayer: request.by_layer != 0}
	options.Tenant, options.TTL, options.Saves = tenant, time.Duration(request.ttl_ns), time.Duration(request.saves_ns)
	started, err := start(w.Worker, context.Background(), chunks, options)
	if err != nil {
		return nil, errors.Join(err, after.Close())
	}
	if after != nil {
		go func() {
			<-started.Done()
			after.Close()
		}()
	}
	return &job{done: started.Done(), cancel: started.Cancel, outcome: started.Wait, chunks: started, device: w.device}, nil
}

func readChunks(request *C.telpher_request) ([]kvcache.Chunk, error) {
	blocks, err := integers[int]("blocks", request.blocks, request.block_count)
	if err != nil {
		return nil, err
	}
	chunks, err := convert("chunks", request.chunks, request.chunk_count, func(i int, c *C.telpher_chunk) (kvcache.Chunk, error) {
		if c.block_count > C.size_t(len(blocks)) {
			return kvcache.Chunk{}, invalidf("chunk %d has %d blocks, but only %d of the request's are left", i, c.block_count, len(blocks))
		}
		own := blocks[:c.block_count]
		blocks = blocks[c.block_count:]
		return kvcache.Chunk{Key: keyOf(&c.key), Parent: keyOf(&c.parent), Group: int(c.group), Blocks: own, FirstBlock: int(c.first_block), Rows: int(c.rows)}, nil
	})
	if err == nil && len(blocks) > 0 {
		return nil, invalidf("%d of the request's blocks belong to no chunk", len(blocks))
	}
	return chunks, err
}
