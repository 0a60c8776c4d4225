package offload

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	plainThreads    = 16
	plainPieceBytes = 1 << 20
	// A plain pass writes this many prompts, and then reads them.
	plainPrompts = 3
	// Any smaller file is the cache's own, and no chunk.
	leastChunkBytes = 1 << 20
)

// fileSamples is what the cache's passes over one kind of data have measured.
type fileSamples struct {
	pair
	oneChunk bench.Samples
	ratio    float64
}

// plainSamples is what the plain passes have measured.
type plainSamples struct {
	pair
	alone    pair
	oneChunk bench.Samples
}

func (s *suite) bufferedFiles() error {
	warm := s.Quick
	return s.inFiles(s.workloads, "buffered", kvcache.Options{}, func(r *rig, dir string) error {
		if err := r.warmUp(&warm, dir); err != nil {
			return err
		}
		ours, plain, err := s.passes(s.rounds(4, 1), dir, 0)
		if err != nil {
			return err
		}
		size, ms := r.bytes(), time.Millisecond
		for i, d := range s.data {
			name := r.title(d)
			s.compare("files store "+name, ours[i].store.Rates(size), "GB/s", "plain writes from the arena, 16 threads", plain.store.Rates(size))
			s.compare("files load "+name, ours[i].load.Rates(size), "GB/s", "plain reads into the arena, 16 threads", plain.load.Rates(size))
			s.compare("one chunk from files "+name, ours[i].oneChunk.Times(ms), "ms", "plain read, one thread", plain.oneChunk.Times(ms))
			s.add("ratio on disk "+name, ours[i].ratio, "times", plainBytes, 1)
		}
		return nil
	})
}

// warmUp has the system find its page cache, with one pass that is not counted.
func (r *rig) warmUp(warm *bool, dir string) error {
	if *warm {
		return nil
	}
	*warm = true
	return steps(r.reset, func() error { return r.cachePass(new(fileSamples), dir, false) })
}

func (s *suite) directFiles() error {
	// A quarter of the prompt keeps a disk busy for long enough.
	var quarters []workload
	for _, w := range s.workloads {
		quarters = append(quarters, w.share(4))
	}
	err := s.inFiles(quarters, "direct", kvcache.Options{DirectIO: true}, func(r *rig, dir string) error {
		ours, plain, err := s.passes(s.rounds(1, 1), dir, unix.O_DIRECT)
		if err != nil {
			return err
		}
		const disk = "plain direct I/O, the faster of 1 and 16 threads"
		size := r.bytes()
		faster := func(a, b bench.Samples) bench.Figure {
			if b.Median() < a.Median() {
				a = b
			}
			return a.Rates(size)
		}
		for i, d := range s.data {
			s.compare("direct store "+r.title(d), ours[i].store.Rates(size), "GB/s", disk, faster(plain.store, plain.alone.store))
			s.compare("direct load "+r.title(d), ours[i].load.Rates(size), "GB/s", disk, faster(plain.load, plain.alone.load))
		}
		return nil
	})
	if errors.Is(err, unix.EINVAL) {
		s.report("direct: not measured, since %s refuses direct I/O", s.Dir)
		return nil
	}
	return err
}

// inFiles runs each workload on a cache with a directory, behind an arena for two of the largest prompt.
func (s *suite) inFiles(list []workload, name string, opts kvcache.Options, run func(r *rig, dir string) error) error {
	dir, size := filepath.Join(s.Dir, "files-"+name), largest(list).bytes()
	if err := needSpace(s.Dir, 4*size); err != nil {
		return err
	}
	// The cache still counts the files that are removed after each pass, and is not to spend time evicting them.
	opts.RAMBytes, opts.Dirs, opts.CapacityBytes = 2*size, []string{dir}, 1<<50
	return s.eachWorkload(list, opts, func(r *rig) error { return run(r, dir) })
}

func (s *suite) passes(rounds int, dir string, flags int) (ours []fileSamples, plain *plainSamples, err error) {
	ours, plain = make([]fileSamples, len(s.data)), new(plainSamples)
	return ours, plain, s.takeTurns(rounds,
		func() error { return s.rig.plainPass(plain, dir, flags) },
		func(i int) error { return s.rig.cachePass(&ours[i], dir, flags == 0) })
}

// needSpace asks for half as much again, since a cache keeps some of its file system free.
func needSpace(dir string, size int64) error {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return err
	}
	if free, need := fs.Bavail*uint64(fs.Bsize), 3*uint64(size)/2; free < need {
		return fmt.Errorf("%s has %s free, and this needs %s: name another with --dir", filepath.Dir(dir), humanize.IBytes(free), humanize.IBytes(need))
	}
	return nil
}

// cachePass stores prompts through Flush, and then loads each from its files.
// Any one's fellows are enough to fill the arena, so it is cold when its turn comes.
func (r *rig) cachePass(m *fileSamples, dir string, singly bool) error {
	var prompts []prompt
	for stored := int64(0); int64(len(prompts)-1)*stored < r.options.RAMBytes; {
		p := newPrompt(r.chunks())
		prompts = append(prompts, p)
		if err := m.store.Time(func() error { return errors.Join(r.store(p), r.cache.Flush(r.ctx)) }); err != nil {
			return err
		}
		var total atomic.Int64
		if err := eachFile(dir, leastChunkBytes, func(_ string, size int64) error { total.Add(size); return nil }); err != nil {
			return err
		}
		if stored = total.Load() / int64(len(prompts)); stored == 0 {
			return errors.New("a store has left no files")
		}
		m.ratio = float64(r.bytes()) / float64(stored)
	}
	var list []func() error
	for _, p := range prompts {
		list = append(list, r.reset, timed(&m.load, func() error { return r.loadAll(p, kvcache.Disk) }), r.checkAll)
	}
	if singly {
		list = append(list, r.reset, func() error { return r.loadSingly(prompts[0][:min(16, r.chunks())], kvcache.Disk, &m.oneChunk) })
	}
	return errors.Join(steps(list...), removeFiles(dir, leastChunkBytes))
}

// plainPass writes and reads files of the chunks' plain size with nothing else: no device, no checksum, no rename.
func (r *rig) plainPass(m *plainSamples, dir string, flags int) error {
	var writes, reads []func() error
	add := func(set, threads int, samples *pair) {
		writes = append(writes, timed(&samples.store, func() error { return r.plainIO(dir, set, r.chunks(), threads, flags|os.O_WRONLY|os.O_CREATE) }))
		reads = append(reads, timed(&samples.load, func() error { return r.plainIO(dir, set, r.chunks(), threads, flags) }))
	}
	for set := range plainPrompts {
		add(set, plainThreads, &m.pair)
	}
	if flags != 0 {
		add(plainPrompts, 1, &m.alone)
	} else {
		reads = append(reads, timed(&m.oneChunk, func() error { return r.plainIO(dir, 0, 1, 1, flags) }))
	}
	return errors.Join(steps(append(writes, reads...)...), removeFiles(dir, leastChunkBytes))
}

// plainIO writes or reads a set of files, each by one thread, from or to its own part of the arena.
func (r *rig) plainIO(dir string, set, files, threads, flags int) error {
	var group errgroup.Group
	group.SetLimit(threads)
	for i := range files {
		group.Go(func() error {
			file, err := os.OpenFile(filepath.Join(dir, fmt.Sprintf("plain-%d-%d", set, i)), flags, 0o600)
			if err != nil {
				return err
			}
			transfer := file.ReadAt
			if flags&os.O_WRONLY != 0 {
				transfer = file.WriteAt
			}
			for at := int64(0); at < r.chunkBytes() && err == nil; at += plainPieceBytes {
				_, err = transfer(r.arena.Slice(arena.Extent{Offset: int64(i)*r.chunkBytes() + at, Size: plainPieceBytes}), at)
			}
			return errors.Join(err, file.Close())
		})
	}
	return group.Wait()
}

// removeFiles removes those of this size or more, so that the system never starts writing old ones back during a later pass.
func removeFiles(dir string, leastBytes int64) error {
	return eachFile(dir, leastBytes, func(path string, _ int64) error { return os.Remove(path) })
}

// eachFile visits the files of this size or more, several at once.
func eachFile(dir string, leastBytes int64, visit func(path string, size int64) error) error {
	var group errgroup.Group
	group.SetLimit(plainThreads)
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			group.Go(func() error {
				// The cache's own files may come and go.
				if info, err := entry.Info(); err == nil && info.Size() >= leastBytes {
					return visit(path, info.Size())
				}
				return nil
			})
		}
		return err
	})
	return errors.Join(err, group.Wait())
}
