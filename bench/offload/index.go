package offload

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/kvcache"
)

// promptsFor returns how many prompts it takes to have at least this many chunks.
func promptsFor(chunks int) int { return (chunks + promptChunks - 1) / promptChunks }

// lookup measures lookups through the socket, of a different prompt each time, so that the index is not in the CPU's cache.
func (s *suite) lookup() error {
	for _, chunks := range []int{s.pick(10_000, 1_000), s.pick(1_000_000, 10_000)} {
		prompts := make([]prompt, promptsFor(chunks))
		for n := range prompts {
			prompts[n], _ = tinyPrompt(n)
		}
		var full, empty bench.Samples
		err := s.withServer(int64(len(prompts))*promptChunks*proto.PageBytes, nil, func(socket string) error {
			t, err := openTiny(s.ctx, kvcache.Options{Server: socket})
			if err != nil {
				return err
			}
			defer t.close()
			err = t.fill(len(prompts))
			keys := make(prompt, promptChunks)
			for i := 0; i < s.pick(5000, 200) && err == nil; i++ {
				// A caller has just computed its keys, so they are in its cache.
				copy(keys, prompts[rand.IntN(len(prompts))])
				err = full.Time(func() error { return t.find(keys) })
			}
			for i := 0; i < len(full) && err == nil; i++ {
				err = empty.Time(func() error { return t.find(nil) })
			}
			return err
		})
		if err != nil {
			return err
		}
		s.compare(fmt.Sprintf("lookup of %d keys among %s", promptChunks, humanize.Comma(int64(chunks))),
			full.Times(time.Microsecond), "µs", "a lookup of no keys", empty.Times(time.Microsecond))
	}
	return nil
}

// reopen measures opening a large directory that has just been written, so the system's caches are warm.
func (s *suite) reopen() error {
	chunks := s.pick(1_000_000, 2_000)
	dir := filepath.Join(s.Dir, "reopen")
	defer removeFiles(dir, 0) //nolint:errcheck // Run removes what is left.
	opts := kvcache.Options{RAMBytes: 64 << 20, Dirs: []string{dir}, CapacityBytes: int64(chunks) * 4 * proto.PageBytes}
	t, err := openTiny(s.ctx, opts)
	if err != nil {
		return err
	}
	err = t.fill(promptsFor(chunks))
	if t.close(); err != nil {
		return err
	}

	began := time.Now()
	if t, err = openTiny(s.ctx, opts); err != nil {
		return err
	}
	defer t.close()
	var served, indexed time.Duration
	var walk bench.Samples
	err = steps(
		func() error { return t.load(promptsFor(chunks) / 2) },
		func() error { served = time.Since(began); return t.awaitIndex(promptsFor(chunks) * promptChunks) },
		func() error { indexed = time.Since(began); return nil },
		timed(&walk, func() error { return statAll(dir) }))
	if err != nil {
		return err
	}
	const baseline = "listing and stat of every file, one thread"
	count := humanize.Comma(int64(chunks))
	s.add(fmt.Sprintf("first %d hits after opening %s chunks", promptChunks, count), served.Seconds(), "s", baseline, walk.In(time.Second))
	s.add(fmt.Sprintf("whole index after opening %s chunks", count), indexed.Seconds(), "s", baseline, walk.In(time.Second))
	return nil
}

func (t *tiny) awaitIndex(chunks int) error {
	for t.ctx.Err() == nil {
		stats, err := t.cache.Stats(t.ctx)
		if err == nil && stats.DirsIndexing == 0 && stats.Chunks != int64(chunks) {
			err = fmt.Errorf("%d of %d chunks were indexed", stats.Chunks, chunks)
		}
		if err != nil || stats.DirsIndexing == 0 {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
	return t.ctx.Err()
}

func statAll(dir string) error {
	return filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			_, err = entry.Info()
		}
		return err
	})
}
