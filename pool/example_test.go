package pool_test

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/pool"
)

func Example() {
	ctx := context.Background()
	dev, _ := device.Open("")
	defer dev.Close()
	queue, _ := dev.NewQueue(device.QueueOptions{})

	p, _ := pool.New(pool.FromDevice(dev, device.Local), pool.Options{LimitBytes: 1 << 30})
	defer p.Close()
	for range 1000 {
		block, _ := p.Alloc(ctx, 64<<10, queue)
		_ = queue.Fill(block.Memory(), []byte{1})
		_ = p.Free(block) // the fill may still be pending
	}
	stats := p.Stats()
	fmt.Println(stats.Hits, "hits and", stats.UpstreamAllocs, "call to the driver")
	// Output: 999 hits and 1 call to the driver
}

func ExampleNewDefault() {
	ctx := context.Background()
	dev, _ := device.Open("")
	defer dev.Close()
	queue, _ := dev.NewQueue(device.QueueOptions{})

	// TELPHER_POOL decides whether this pools.
	memory, _ := pool.NewDefault(dev, pool.DefaultOptions{})
	defer memory.Close()
	staging, _ := memory.Alloc(ctx, device.Pinned, 5, nil) // no queue: the host may write at once
	target, _ := memory.Alloc(ctx, device.Local, 5, queue)
	copy(staging.Memory().Bytes(), "hello")
	_ = queue.Copy(target.Memory(), staging.Memory())
	_ = memory.Free(staging, queue) // the copy is still reading it

	text := make([]byte, 5)
	_ = queue.Read(ctx, text, target.Memory())
	_ = memory.Free(target)
	fmt.Println(string(text))
	// Output: hello
}
