package partmover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestWaves(t *testing.T) {
	r := newRig(t, devicetest.Open(t, "host"), tiny, 1<<20)
	for _, c := range []struct {
		pageBytes int64
		layers    []int
		want      string
	}{
		{10_000, []int{0, 1, 2}, "[{0 [0]} {1 [1]} {2 [2]}]"},
		{4000, []int{0, 1, 2, 3, 4}, "[{0 [0]} {1 [1 2 3]} {4 [4]}]"},
		{4000, []int{9, 7, 5, 3}, "[{3 [3]} {5 [0 1 2]}]"},
		{5000, []int{0, 0, 1, 1, 2, 2}, "[{0 [0 1]} {1 [2 3]} {2 [4 5]}]"},
		{5000, []int{0, 1, 2, 3, 0, 1, 2, 3}, "[{0 [0 4]} {1 [1 2 5 6]} {3 [3 7]}]"},
	} {
		g := r.group(codec.Bytes, 1, 1, 16, slices.Repeat([]int64{c.pageBytes}, len(c.layers)), c.layers...)
		if got := fmt.Sprint(g.byLayer); got != c.want {
			t.Errorf("layers %v of %d bytes: got %s, want %s", c.layers, c.pageBytes, got, c.want)
		}
	}
}

// layeredChunks is coded and plain chunks of two groups, whose layers from 0 to 5 are interleaved and out of order.
func (r *rig) layeredChunks() []*chunk {
	chunks := slices.Concat(
		r.chunks(r.group(codec.BFloat16, 2, 2, 16, []int64{6000, 6000, 6000}, 4, 0, 2), 0),
		r.chunks(r.group(codec.Bytes, 1, 2, 16, []int64{12_000, 46_000, 12_000, 500}, 1, 5, 3, 3), 0))
	encode(chunks...)
	r.wipe()
	return chunks
}

// roomy lets a whole test's load be queued at once, a batch for each layer.
func roomy() tuning {
	tune := tiny
	tune.waveBytes, tune.aheadBatches, tune.aheadCopies, tune.batchCopies, tune.loadBytes = 0, 16, 1000, 100, 200_000
	return tune
}

// arrived returns how many of the chunks' leading layers an image holds, and whether it holds nothing of the others.
func (r *rig) arrived(image []byte, chunks []*chunk) (layers int, exactly bool) {
	layers, touched := maxTestLayers, -1
	for _, c := range chunks {
		r.pages(image, c, func(t Tensor, page, plain []byte) {
			if !bytes.Equal(page, plain) {
				layers = min(layers, t.Layer)
			}
			if bytes.Count(page, []byte{poison}) < len(page) {
				touched = max(touched, t.Layer)
			}
		})
	}
	return layers, touched < layers
}

// The limit on batches lets the test put a hold between any two layers.
func TestAQueueRunsAfterItsLayerAndBeforeLaterOnes(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		for layer := range 5 {
			tune := roomy()
			tune.aheadBatches, tune.slots, tune.depth = layer+1, 1, 1
			r := newRig(t, dev, tune, 1<<20)
			chunks, snapshot := r.layeredChunks(), testutil.Must(dev.Alloc(device.Pinned, r.local.Size()))(t)
			// On a GPU, making a hold while another runs would wait for that one.
			gate := testutil.Must(dev.NewQueue(device.QueueOptions{}))(t)
			holdLater := devicetest.PrepareHold(t, gate)
			release := devicetest.Hold(t, r.loads.bus.next())
			loading, progress := r.load(t.Context(), true, chunks...)

			testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, layer))
			testutil.Check(t, r.queue.Copy(snapshot, r.local))
			copied := testutil.Must(r.queue.Record())(t)
			if time.Sleep(10 * time.Millisecond); testutil.Must(copied.Done())(t) {
				t.Fatalf("the queue did not wait for layer %d", layer)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
			if err := progress.WaitLayer(ctx, r.queue, layer+1); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("waiting for layer %d, which is not queued: %v", layer+1, err)
			}
			cancel()
			releaseRest := holdLater()
			testutil.Check(t, r.loads.bus.next().WaitFor(testutil.Must(gate.Record())(t)))
			release()
			testutil.Check(t, copied.Wait(t.Context()))
			if layers, exactly := r.arrived(snapshot.Bytes(), chunks); layers != layer+1 || !exactly {
				t.Errorf("after layer %d the queue saw %d layers; nothing more: %t", layer, layers, exactly)
			}
			releaseRest()
			loading.succeed(t)
			testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, 1000))
			r.expect(chunks...)
			r.verify()
		}
	})
}

func TestEveryLayerIsThereInTime(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, tiny, 1<<20)
		chunks := r.layeredChunks()
		for round := range 40 {
			r.wipe()
			parts, loading := partsOf(chunks)
			progress := r.NewProgress(len(parts)+1, 6, round%4 > 0)
			go func() {
				for _, part := range parts {
					r.Load(t.Context(), progress, part)
				}
				progress.Skip()
			}()
			layer := round % 6
			testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, layer))
			for _, c := range chunks {
				for i, tensor := range c.Group.strips {
					if tensor.Layer > layer {
						continue // It may be changing.
					}
					got, offset := make([]byte, tensor.PageBytes), c.Group.cut.Slab(i, 0).Offset
					testutil.Check(t, r.queue.Read(t.Context(), got, testutil.Must(tensor.Memory.Slice(int64(c.Blocks[0])*tensor.Stride, tensor.PageBytes))(t)))
					testutil.WantBytes(t, got, c.plain[offset:][:len(got)])
				}
			}
			loading.succeed(t)
		}
	})
}

func TestALoadByLayerOvertakesOthers(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		r := newRig(t, dev, roomy(), 4<<20)
		ordinary := r.chunks(r.group(codec.BFloat16, 8, 16, 16, []int64{16_000}), 0)
		encode(ordinary...)
		urgent := r.layeredChunks()
		release := devicetest.Hold(t, r.loads.bus.next())
		before, _ := r.load(t.Context(), false, ordinary...)
		if batches := awaitIssued(t, r.loads.lane, tiny.depth); batches != tiny.depth {
			t.Errorf("%d batches of an ordinary load are queued", batches)
		}
		after, progress := r.load(t.Context(), true, urgent...)
		// All of it is queued, though nothing has run.
		testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, 5))
		if batches := awaitIssued(t, r.loads.lane, tiny.depth+6); batches != tiny.depth+6 {
			t.Errorf("%d batches are queued: want one more for each layer", batches)
		}
		release()
		append(before, after...).succeed(t)
		r.expect(append(ordinary, urgent...)...)
		r.verify()
	})
}

func TestLoadsByLayerTakeTurnsUntilTheyAreAwaited(t *testing.T) {
	for _, c := range []struct {
		awaited []int
		want    string
	}{{nil, "0:1 0:2 1:0 1:1 1:2"}, {[]int{1}, "1:0 1:1 1:2 0:1 0:2"}, {[]int{0, 1}, "1:0 0:1 1:1 0:2 1:2"}} {
		tune := roomy()
		tune.aheadBatches, tune.slots, tune.depth = 1, 1, 1
		r := newMemory(t, devicetest.Open(t, "host"), 1<<20)
		var chunks []*chunk
		var order []string
		kernels := maps.Clone(hostKernels)
		kernels[decodeKernel] = hostKernel(func(b *hostBlock) {
			for number, c := range chunks {
				for _, s := range c.Group.strips {
					if b.firstPage == uint64(s.Memory.Address())+uint64(int64(c.Blocks[0])*s.Stride) {
						order = append(order, fmt.Sprintf("%d:%d", number, s.Layer))
					}
				}
			}
			b.decode()
		})
		// Each batch is one slab, so the kernel never runs twice at once.
		tune.batchSlabs = 1
		r.start(tune, kernels)
		chunks = r.chunks(r.group(codec.BFloat16, 1, 2, 16, []int64{12_000, 12_000, 12_000}), 0)
		encode(chunks...)

		release := devicetest.Hold(t, r.loads.bus.next())
		first, firstProgress := r.load(t.Context(), true, chunks[0])
		awaitIssued(t, r.loads.lane, 1)
		second, secondProgress := r.load(t.Context(), true, chunks[1])
		over, cancel := context.WithCancel(t.Context())
		cancel()
		for _, number := range c.awaited {
			if err := []*Progress{firstProgress, secondProgress}[number].WaitLayer(over, r.queue, 2); !errors.Is(err, context.Canceled) {
				t.Fatalf("waiting for a layer that is not queued: %v", err)
			}
		}
		release()
		append(first, second...).succeed(t)
		if got := strings.Join(order[1:], " "); got != c.want {
			t.Errorf("with loads %v awaited, load:layer came as %s: want %s", c.awaited, got, c.want)
		}
	}
}

func TestQueueingAheadStopsAtItsLimitOfCopies(t *testing.T) {
	tune := roomy()
	tune.aheadCopies = 1
	r := newRig(t, devicetest.Open(t, "host"), tune, 1<<20)
	chunks, release := r.layeredChunks(), devicetest.Hold(t, r.loads.bus.next())
	ctx, cancel := context.WithCancel(t.Context())
	loading, progress := r.load(ctx, true, chunks...)
	testutil.Check(t, progress.WaitLayer(ctx, r.queue, 0))
	if batches := awaitIssued(t, r.loads.lane, tune.depth); batches != tune.depth {
		t.Errorf("%d batches are queued", batches)
	}
	// Layers that will never come hold nobody up.
	cancel()
	release()
	testutil.Check(t, progress.WaitLayer(t.Context(), r.queue, 5))
	if layers, exactly := r.arrived(r.download(), chunks); layers != tune.depth || !exactly {
		t.Errorf("%d layers arrived; nothing more: %t", layers, exactly)
	}
	for _, result := range loading {
		if err := (<-result).Err; !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled part got %v", err)
		}
	}
}
